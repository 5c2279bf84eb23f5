"""`InferenceSession`, after onnxruntime's."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.backends.base import Device
from runtime.backends.devices import open_device
from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.profiling import Profile, Timing
from runtime.execution.run_stats import RunStats
from runtime.graph.loading import ModelSource, load
from runtime.ops.contracts import CONTRACTS
from runtime.ops.host import HostError, HostRegion
from runtime.plan.integers import magnitude, may_be_wide
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.program import RouteChoice
from runtime.session.feeds import NodeArg, check_feeds, pick_outputs
from runtime.session.options import apply_options
from runtime.session.stages import StagedRun
from runtime.session.workspace import Workspace


class InferenceSession:
    """Runs an ONNX model, optimized or not.

    Args:
        model: A file, a folder that holds one, or the file's bytes.
        backend: `cuda`, `webgpu`, `webgpu:ADAPTER`, `cpu`, or `auto` for the best that is present.
        strict: Raise where a GPU backend would compute a node on the host.
        adapter_limits: Lowers a WebGPU adapter's `bindings`, `binding_bytes`, `float16`, `int64` or `subgroups`.
        routes: Routes to pin, such as `{"gqa": "generic"}`. They override the model's own pins.
        memory_budget: The most device memory to allocate, in bytes or like `"8GiB"`.
    """

    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        strict: bool = False,
        *,
        adapter_limits: Mapping[str, int] | None = None,
        routes: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
    ) -> None:
        device, graph = open_device(backend, adapter_limits), Graph(load(model))
        self._open(graph, device, strict, apply_options(graph, device, routes, memory_budget))

    @classmethod
    def _of(cls, graph: Graph, device: Device | None, strict: bool, budget: int | None) -> InferenceSession:
        session = cls.__new__(cls)
        session._open(graph, device, strict, budget)
        return session

    def _open(self, graph: Graph, device: Device | None, strict: bool, budget: int | None) -> None:
        self._graph, self._device = graph.model.graph, device
        self._lock, self._stats = threading.Lock(), RunStats()
        self._engine: StagedRun | HostRegion
        self._space = Workspace(device, strict=strict, budget=budget) if device else None
        self._planned, self._narrow = graph, None
        if device and device.target.backend == "webgpu" and device.target.int64:
            device.target, self._narrow = replace(device.target, int64=False), set[tuple[int, ...]]()
        if self._space is not None:
            self._engine = StagedRun(graph, self._space)
            return
        inputs = {value: graph.analysis.facts[value].dtype for value in self._graph.inputs}
        try:
            self._engine = HostRegion(graph.model, inputs, self._graph.outputs, tuned=True)
        except HostError as error:
            raise ModelError(f"onnxruntime cannot load the model: {error}") from error
        self._stats.choices = {
            n.name or "": RouteChoice(CONTRACTS[n.op_type].on_cpu, {}) for n in self._graph if n.op_type in CONTRACTS
        }

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._graph.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._graph.outputs]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them. On CUDA, if a feed is a DLPack array on the card, they are cupy arrays."""
        wanted, feeds = pick_outputs(self._graph, output_names), check_feeds(self._graph, input_feed, self._device)
        if isinstance(self._engine, HostRegion):
            try:
                results = dict(zip(self._graph.outputs, self._engine.run(feeds), strict=True))
            except HostError as error:
                raise FeedError(f"the model cannot take these inputs: {error}") from error
            return [results[value] for value in wanted]
        with self._lock:
            self._widen_for(feeds)
            self._stats = RunStats()
            return self._engine.run(feeds, wanted, self._stats)

    def _widen_for(self, feeds: Mapping[Any, Any]) -> None:
        """Change to 64-bit integers, for good, at the first feeds that may need them."""
        if self._narrow is None or self._space is None:
            return
        whole = {v: array for v, array in feeds.items() if isinstance(array, np.ndarray) and array.dtype.kind in "iu"}
        # The greatest element of an empty array is the least int64.
        bits = {value: int(magnitude(array)).bit_length() if array.size else 63 for value, array in whole.items()}
        if tuple(bits.values()) in self._narrow:
            return
        self._narrow.add(tuple(bits.values()))
        if may_be_wide(self._planned, {value: 2.0**count - 1 for value, count in bits.items()}):
            self._space.device.target, self._narrow = replace(self._space.device.target, int64=True), None
            self._engine = StagedRun(self._planned, self._space)

    def _timings(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Of one more run. Its later launches may read what repeated runs have overwritten, so it gives no results."""
        if self._device is None or isinstance(self._engine, HostRegion):
            raise BackendError("only the cuda and webgpu backends have launches to profile")
        with self._lock:
            self._engine.run(check_feeds(self._graph, input_feed, self._device), [], stats := RunStats(timings=[]))
        return stats.timings or []

    def _profile(self, input_feed: Mapping[str, Any]) -> Profile:
        timings = self._timings(input_feed)
        assert self._device is not None
        return Profile(self._device, {"run": timings})

    def report(self) -> dict[str, Any]:
        """How the last run went. `host_nodes` lists what a GPU backend left to the host, each with the reason."""
        memory = self._space.footprint().as_dict() if self._space else None
        return self._stats.report(self._device) | {"device_bytes": memory["total"] if memory else 0, "memory": memory}
