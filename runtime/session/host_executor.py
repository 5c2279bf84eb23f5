"""The executor of the `cpu` backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import BackendError, FeedError, ModelError
from runtime.execution.profiling import Profile, Timing
from runtime.execution.run_stats import RunStats
from runtime.graph.facts import FOLD_LIMIT
from runtime.ops.contracts import CONTRACTS
from runtime.ops.host import HostError, HostRegion
from runtime.ops.ort_region import Threads
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.program import RouteChoice
from runtime.session.base_executor import Executor
from runtime.session.feeds import RUN_ERRORS, blame_empty_feeds, pick_outputs

_NO_LAUNCHES = "only the cuda and webgpu backends have launches to profile"


class HostExecutor(Executor):
    """The `cpu` backend: onnxruntime runs the whole graph."""

    def __init__(self, graph: Graph, threads: Threads) -> None:
        super().__init__(graph)
        input_types = {value: graph.analysis.facts[value].dtype for value in self.onnx_graph.inputs}
        try:
            self._region = HostRegion(
                graph.model, input_types, self.onnx_graph.outputs, threads=threads, folded=_folded_weights(graph)
            )
        except HostError as error:
            raise ModelError(f"onnxruntime cannot load the model: {error}") from error
        choices = {}
        for node in self.onnx_graph:
            if node.op_type in CONTRACTS:
                choices[node.name or ""] = RouteChoice(CONTRACTS[node.op_type].on_cpu, {})
        self._stats = RunStats(choices=choices)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: Collection[str] | None = None,
        donated: Collection[str] = (),
    ) -> list[Any]:
        wanted = pick_outputs(self.onnx_graph, output_names)
        feeds = self._checked(input_feed)
        try:
            results = dict(zip(self.onnx_graph.outputs, self._results(feeds), strict=True))
        except RUN_ERRORS as error:
            blame_empty_feeds(feeds, error)
            raise
        return [results[value] for value in wanted]

    def _results(self, feeds: dict[ir.Value, Any]) -> list[Any]:
        try:
            return self._region.run(feeds)
        except HostError as error:
            raise FeedError(f"the model cannot take these inputs: {error}") from error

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
