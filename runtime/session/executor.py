"""What stands behind `InferenceSession`: a loaded graph that runs on a device, or on onnxruntime.

Tuning, generation, the command line and the benchmarks use an executor for what the public class does not offer.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.executable import Executable
from runtime.execution.profiling import Profile, Timing
from runtime.execution.run_stats import RunStats
from runtime.graph.assumptions import requirements_at_load
from runtime.graph.facts import FOLD_LIMIT
from runtime.graph.requirements import conform
from runtime.ops.contracts import CONTRACTS
from runtime.ops.host import HostError, HostRegion
from runtime.ops.routing import Target
from runtime.plan.integers import magnitude, may_be_wide
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.program import RouteChoice
from runtime.session.concatenate import Concatenator
from runtime.session.feeds import blaming_empty_feeds, check_feeds, pick_outputs
from runtime.session.options import RunOptions
from runtime.session.staged_run import StagedRun
from runtime.session.workspace import Values, Workspace

_NO_LAUNCHES = "only the cuda and webgpu backends have launches to profile"


class Executor(ABC):
    _device: Device | None = None

    def __init__(self, graph: Graph) -> None:
        self.onnx_graph = graph.model.graph
        self._requirements = requirements_at_load(graph.analysis)
        self._stats = RunStats()

    @property
    def route_choices(self) -> Mapping[str, RouteChoice]:
        """The route that each node took in the last run, by the node's name."""
        return self._stats.choices

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As `InferenceSession.run`."""
        wanted = pick_outputs(self.onnx_graph, output_names)
        feeds = self._checked(input_feed)
        with blaming_empty_feeds(feeds):
            return self._run(feeds, wanted)

    def _checked(self, input_feed: Mapping[str, Any]) -> Values:
        feeds = check_feeds(self.onnx_graph, input_feed, self._device)
        if not self._requirements:
            return feeds
        conformed = conform(self._requirements, {value.name or "": feed for value, feed in feeds.items()})
        return {value: conformed[value.name or ""] for value in feeds}

    @abstractmethod
    def _run(self, feeds: Values, wanted: list[ir.Value]) -> list[Any]: ...

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """As `InferenceSession.report`."""

    @abstractmethod
    def time_launches(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Time one more run. It gives no results, as later launches may read what the timed repeats overwrote."""

    @abstractmethod
    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Time one more run, and compare each launch with the limit of the hardware."""


class HostExecutor(Executor):
    """The `cpu` backend: onnxruntime runs the whole graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        input_types = {value: graph.analysis.facts[value].dtype for value in self.onnx_graph.inputs}
        try:
            self._region = HostRegion(
                graph.model, input_types, self.onnx_graph.outputs, threaded=True, folded=_folded_weights(graph)
            )
        except HostError as error:
            raise ModelError(f"onnxruntime cannot load the model: {error}") from error
        choices = {}
        for node in self.onnx_graph:
            if node.op_type in CONTRACTS:
                choices[node.name or ""] = RouteChoice(CONTRACTS[node.op_type].on_cpu, {})
        self._stats = RunStats(choices=choices)

    def _run(self, feeds: Values, wanted: list[ir.Value]) -> list[Any]:
        try:
            results = dict(zip(self.onnx_graph.outputs, self._region.run(feeds), strict=True))
        except HostError as error:
            raise FeedError(f"the model cannot take these inputs: {error}") from error
        return [results[value] for value in wanted]

    def report(self) -> dict[str, Any]:
        return self._stats.report(None) | {"device_bytes": 0, "memory": None}

    def time_launches(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        raise BackendError(_NO_LAUNCHES)

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        raise BackendError(_NO_LAUNCHES)


def _folded_weights(graph: Graph) -> dict[ir.Value, np.ndarray]:
    """The large results of work on weights alone, such as the transpose of a tied embedding."""
    arrays = {value: graph.array(value) for value in graph.uses if value.producer() and not value.is_graph_output()}
    return {value: array for value, array in arrays.items() if array is not None and array.size > FOLD_LIMIT}


class DeviceExecutor(Executor):
    """The `cuda` and `webgpu` backends. One run goes on at a time.

    On WebGPU, int64 is computed in 32 bits until feeds arrive that may need all 64.
    """

    def __init__(self, graph: Graph, device: Device, target: Target, *, strict: bool, budget: int | None) -> None:
        super().__init__(graph)
        self._graph = graph
        self._device: Device = device
        self._lock = threading.RLock()
        self._can_widen = target.backend == "webgpu" and target.int64
        self._checked_bit_widths: set[tuple[int, ...]] = set()
        if self._can_widen:
            target = replace(target, int64=False)
        self._workspace = Workspace(device, target, strict=strict, budget=budget)
        self._staged_run = self._new_staged_run()

    @property
    def executables(self) -> list[Executable]:
        """The loaded plans of the main graph. The one that ran last comes last."""
        return self._staged_run.executables

    def _run(self, feeds: Values, wanted: list[ir.Value]) -> list[Any]:
        with self._lock:
            if self._can_widen:
                self._widen_if_needed(feeds)
            self._stats = RunStats()
            return self._staged_run.run(feeds, wanted, self._stats)

    def report(self) -> dict[str, Any]:
        with self._lock:
            memory = self._workspace.footprint().as_dict()
            return self._stats.report(self._device) | {"device_bytes": memory["total"], "memory": memory}

    def time_launches(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        stats = RunStats(timings=[])
        with self._lock:
            self._staged_run.run(self._checked(input_feed), [], stats)
        return stats.timings or []

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        return Profile(self._device, {"run": self.time_launches(input_feed)})

    def _new_staged_run(self) -> StagedRun:
        return StagedRun(self._graph, self._workspace, Concatenator(self._workspace))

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
            self._staged_run = self._new_staged_run()
            self._workspace.enable_int64()
            self._can_widen = False
        self._checked_bit_widths.add(key)


def open_executor(graph: Graph, device: Device | None, options: RunOptions) -> Executor:
    if device is None or options.target is None:
        return HostExecutor(graph)
    return DeviceExecutor(graph, device, options.target, strict=options.strict, budget=options.budget)
