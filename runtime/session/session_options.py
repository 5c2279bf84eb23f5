"""onnxruntime's options. Its own objects are taken too, though the calls that were made on them cannot be seen."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from runtime.errors import FeedError
from runtime.ops.ort_region import Threads

_FORBIDS_HOST = "session.disable_cpu_ep_fallback"
_WARNING = 2  # a log severity. Nothing less severe is ever logged
_THREAD_OPTIONS = ("intra_op_num_threads", "inter_op_num_threads", "execution_mode")
_ALWAYS_MET = ("graph_optimization_level", "use_deterministic_compute", "terminate", "only_execute_path_to_fetches")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True, eq=False)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    config_entries: dict[str, str] = field(default_factory=dict, init=False)
    ignored_calls: list[str] = field(default_factory=list, init=False)

    def _entry(self, key: str) -> str:
        if key not in self.config_entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self.config_entries[key]


@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions(_Options):
    """Setting `graph_optimization_level` to `ORT_ENABLE_EXTENDED` or above has the model fused as it loads."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    chosen_level: GraphOptimizationLevel | None = field(default=None, init=False)
    initializers: dict[str, Any] = field(default_factory=dict, init=False)  # in place of the model's

    @property
    def graph_optimization_level(self) -> GraphOptimizationLevel:
        return GraphOptimizationLevel.ORT_ENABLE_ALL if self.chosen_level is None else self.chosen_level

    @graph_optimization_level.setter
    def graph_optimization_level(self, level: GraphOptimizationLevel) -> None:
        self.chosen_level = GraphOptimizationLevel(int(level))

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_initializer(self, name: str, value: Any) -> None:
        self.initializers[name] = value

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        self.initializers.update(zip(names, values, strict=True))

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.ignored_calls.append(f"the override of dimension {name!r}")

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.ignored_calls.append(f"the override of dimension {denotation!r}")

    def register_custom_ops_library(self, path: str) -> None:
        self.ignored_calls.append(f"the custom ops in {path}")

    def has_providers(self) -> bool:
        return False


@dataclass(slots=True, kw_only=True, eq=False)
class RunOptions(_Options):
    """With `terminate` set, a run does not start."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.config_entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def check_kind(options: object, kind: type[_Options], argument: str) -> None:
    if kind.__name__ not in (each.__name__ for each in type(options).__mro__):
        raise FeedError(f"{argument} is a {kind.__name__} or None, not {type(options).__name__}")


def ignored_options(options: Any, kind: type[_Options], *, on_cpu: bool) -> list[str]:
    """What was set and has no effect."""
    met = {*_ALWAYS_MET, *(_THREAD_OPTIONS if on_cpu else ())}
    if options.log_severity_level >= _WARNING:
        met.add("log_severity_level")
    ignored = []
    for each in fields(kind):
        if each.init and each.name not in met:
            value = getattr(options, each.name)
            if (int(value) if isinstance(each.default, IntEnum) else value) != each.default:
                ignored.append(each.name)
    ignored += [key for key in getattr(options, "config_entries", ()) if key != _FORBIDS_HOST]
    return ignored + getattr(options, "ignored_calls", [])


def threads_of(options: SessionOptions) -> Threads:
    for name in ("intra_op_num_threads", "inter_op_num_threads"):
        count = getattr(options, name)
        if not hasattr(count, "__index__") or not 0 <= count < 2**31:
            raise FeedError(f"{name} is a number of threads, or 0 for all, not {count!r}")
    return Threads(
        within_ops=options.intra_op_num_threads,
        across_ops=options.inter_op_num_threads,
        parallel=int(options.execution_mode) == ExecutionMode.ORT_PARALLEL,
    )


def forbids_host(options: SessionOptions) -> bool:
    with suppress(RuntimeError):
        return options.get_session_config_entry(_FORBIDS_HOST) == "1"
    return False


def asks_for_fusion(options: SessionOptions) -> bool:
    """The level at which onnxruntime fuses attention, if it was chosen and is not merely the default."""
    level = getattr(options, "chosen_level", None)
    return level is not None and level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED
