"""What stands behind `InferenceSession`: a loaded graph that runs on a device, or on onnxruntime.

Tuning, generation, the command line and the benchmarks use an executor for what the public class does not offer.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, on_host
from runtime.execution.profiling import Profile, Timing
from runtime.execution.resident_state import StateView
from runtime.execution.run_stats import RunStats
from runtime.graph.requirements import check_values, inspected_inputs
from runtime.ops.ort_region import Threads
from runtime.ops.routing import Target
from runtime.plan.integers import magnitude, may_be_wide
from runtime.plan.ir.graph import Graph
from runtime.session.base_executor import Executor
from runtime.session.branches import Branch, branch_of, condition_of
from runtime.session.concatenate import Concatenator
from runtime.session.feed_pattern import FeedRules
from runtime.session.feeds import INDEX_TYPES, RUN_ERRORS, blame_empty_feeds, pick_outputs
from runtime.session.host_executor import HostExecutor
from runtime.session.options import RunOptions
from runtime.session.staged_run import Call, StagedRun, Wanted
from runtime.session.workspace import Values, Workspace

__all__ = ["DeviceExecutor", "Executor", "open_executor"]

_ARRAY_TYPES = frozenset({np.ndarray, DeviceArray, StateView})
_HOST_TYPES = frozenset({np.ndarray})

_Prepared = tuple[Branch, StagedRun, Call]  # what runs, and on which feeds


@dataclass
class _Request:
    """The model's outputs that a caller asks for, and those of them that stay on the device."""

    key: object
    outputs: list[ir.Value]
    on_device: list[ir.Value]
    _by_branch: dict[Branch, Wanted] = field(default_factory=dict)

    def of_branch(self, branch: Branch) -> Wanted:
        if branch not in self._by_branch:
            inner = branch.outputs.__getitem__
            self._by_branch[branch] = Wanted.of(list(map(inner, self.outputs)), map(inner, self.on_device))
        return self._by_branch[branch]


class DeviceExecutor(Executor):
    """The `cuda` and `webgpu` backends. One run goes on at a time.

    On WebGPU, int64 is computed in 32 bits until feeds arrive that may need all 64.
    """

    def __init__(self, graph: Graph, device: Device, target: Target, *, strict: bool, budget: int | None) -> None:
        super().__init__(graph)
        self._graph = graph
        self._device = device
        self._can_widen = target.backend == "webgpu" and target.int64
        self._checked_bit_widths: set[tuple[int, ...]] = set()
        if self._can_widen:
            target = replace(target, int64=False)
        self._workspace = Workspace(device, target, strict=strict, budget=budget)
        self._inputs = {value.name or "": value for value in self.onnx_graph.inputs}
        self._last_request: _Request | None = None
        self._value_requirements = [each for each in self._requirements if each.size is None]
        indices = {name for name, value in self._inputs.items() if value.dtype in INDEX_TYPES}
        self._inspected = [name for name in self._inputs if name in indices | inspected_inputs(self._requirements)]
        self._condition = condition_of(graph)
        self._branches: dict[bool | None, tuple[Branch, StagedRun]] = {}  # the one that ran last comes last

    @property
    def executables(self) -> list[Executable]:
        """The loaded plans of the main graph. The one that ran last comes last."""
        return [each for _, staged_run in self._branches.values() for each in staged_run.executables]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: Collection[str] | None = None,
        donated: Collection[str] = (),
    ) -> list[Any]:
        with self._device.lock:
            as_cupy = False
            found = self._recognised(input_feed)
            if found is None:
                input_feed, has_dlpack = self._adopted(input_feed)
                as_cupy = has_dlpack and on_device is None
                found = self._recognised(input_feed)
            request = self._request(output_names, None if as_cupy else tuple(on_device or ()))
            results = self._run(found or self._prepared(input_feed), request, donated, RunStats())
            return list(map(_as_cupy, results)) if as_cupy else results

    def _request(self, names: Sequence[str] | None, on_device: tuple[str, ...] | None) -> _Request:
        """An `on_device` of None stands for all. A loop asks for the same again and again."""
        key = (names if names is None or isinstance(names, str) else tuple(names), on_device)
        if self._last_request is None or self._last_request.key != key:
            outputs = pick_outputs(self.onnx_graph, key[0])
            kept = [value for value in outputs if on_device is None or value.name in on_device]
            self._last_request = _Request(key, outputs, kept)
        return self._last_request

    def _adopted(self, input_feed: Mapping[str, Any]) -> tuple[Mapping[str, Any], bool]:
        """The feeds with DLPack arrays as `DeviceArray`s, and whether there are any. What is checked is on the host."""
        if not isinstance(input_feed, Mapping):
            return input_feed, False
        named = dict(input_feed)
        has_dlpack = False
        if not _ARRAY_TYPES.issuperset(map(type, named.values())):
            for name, feed in input_feed.items():
                if type(feed) not in _ARRAY_TYPES and (borrowed := self._device.adopt(feed)):
                    named[name] = self._workspace.pool.borrow(borrowed)
                    has_dlpack = True
                elif isinstance(feed, list) and feed and hasattr(feed[0], "__dlpack__"):  # a sequence
                    named[name] = list(map(self._adopted_item, feed))
        for name in self._inspected:
            feed = named.get(name)
            if isinstance(feed, DeviceArray):
                named[name] = feed.read(self._device)
        return named, has_dlpack

    def _adopted_item(self, item: Any) -> Any:
        borrowed = self._device.adopt(item)
        return self._workspace.pool.borrow(borrowed) if borrowed else item

    def _run(self, prepared: _Prepared, request: _Request, donated: Collection[str], stats: RunStats) -> list[Any]:
        branch, staged_run, call = prepared
        if stats.timings is None:
            self._stats = stats
        if donated:
            call.donated = {self._inputs[name] for name in donated if name in self._inputs}
        try:
            results = staged_run.run(call, request.of_branch(branch), stats)
        except RUN_ERRORS as error:
            blame_empty_feeds(call.feeds, error)
            raise
        if request.on_device:
            for value, result in zip(request.outputs, results, strict=True):
                if isinstance(result, DeviceArray):
                    result.origin = value
        return results

    def _prepared(self, named: Mapping[str, Any]) -> _Prepared:
        """The long way, which checks each feed."""
        feeds = self._checked(named)
        branch, staged_run = self._branch(feeds)
        return branch, staged_run, Call(feeds, branch.pairs(feeds))

    def _recognised(self, named: Mapping[str, Any]) -> _Prepared | None:
        """The short way, for feeds that a loaded plan serves as they are. The device idles until its launch."""
        if type(named) is not dict or len(named) != len(self._inputs):
            return None
        arrays: list[Any] = list(map(named.get, self._inputs))
        if not _ARRAY_TYPES.issuperset(map(type, arrays)):
            return None
        if not _HOST_TYPES.issuperset(map(type, map(named.get, self._inspected))):
            return None
        feeds = dict(zip(self._inputs.values(), arrays, strict=True))
        if self._can_widen and not all(
            feed.dtype == value.dtype.numpy() for value, feed in feeds.items() if value.dtype
        ):
            return None
        branch, staged_run = self._branch(feeds)
        pairs = branch.pairs(feeds)
        stage = staged_run.recognise(arrays, pairs)
        if stage is None:
            return None
        if self._value_requirements:
            check_values(self._value_requirements, named)
        return branch, staged_run, Call(feeds, pairs, stage)

    def _branch(self, feeds: Values) -> tuple[Branch, StagedRun]:
        """What runs for these feeds."""
        if self._can_widen:
            self._widen_if_needed(feeds)
        choice = None
        if self._condition is not None and getattr(feeds[self._condition], "size", None) == 1:
            choice = bool(on_host(feeds[self._condition]).item())
        found = self._branches.pop(choice, None)
        if found is None:
            branch = branch_of(self._graph, choice)
            other_branch = (self._condition.name, not choice) if self._condition and choice is not None else ()
            requirements = [each for each in self._requirements if each.when != other_branch]
            rules = FeedRules(list(self._inputs.values()), requirements)
            found = (branch, StagedRun(branch.graph, self._workspace, Concatenator(self._workspace), rules))
        self._branches[choice] = found
        return found

    def report(self) -> dict[str, Any]:
        with self._device.lock:
            memory = self._workspace.footprint().as_dict()
            return self._stats.report(self._device) | {"device_bytes": memory["total"], "memory": memory}

    def time_launches(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        stats = RunStats(timings=[])
        with self._device.lock:
            named, _ = self._adopted(input_feed)
            self._run(self._recognised(named) or self._prepared(named), _Request(None, [], []), (), stats)
        return stats.timings or []

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        return Profile(self._device, {"run": self.time_launches(input_feed)})

    def _widen_if_needed(self, feeds: Values) -> None:
        """Change to 64-bit integers, for good, at the first feeds that may need them."""
        bit_widths = {}
        for value, array in feeds.items():
            if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
                # The maximum of an empty array is the smallest int64.
                bit_widths[value] = int(magnitude(array)).bit_length() if array.size else 63
        key = tuple(bit_widths.values())
        if key in self._checked_bit_widths:
            return
        if may_be_wide(self._graph, {value: 2.0**bits - 1 for value, bits in bit_widths.items()}):
            # In this order, an interrupt leaves no plan beside a target that it was not made for.
            self._branches = {}
            self._workspace.enable_int64()
            self._can_widen = False
        self._checked_bit_widths.add(key)


def _as_cupy(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_cupy, result))
    return result.read(to_host=False) if isinstance(result, DeviceArray) else result


def open_executor(graph: Graph, device: Device | None, options: RunOptions, threads: Threads | None = None) -> Executor:
    if device is None or options.target is None:
        return HostExecutor(graph, threads or Threads())
    return DeviceExecutor(graph, device, options.target, strict=options.strict, budget=options.budget)
