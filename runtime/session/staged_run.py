"""Run a graph on a device as a series of stages.

Nearly always there is one. A stage ends early at a node that has no kernel, which then runs on the host; at one whose
shapes depend on data, which the next stage is planned for; and at control flow and sequence ops, which the host drives.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import FeedError
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, on_host
from runtime.execution.run_stats import RunStats
from runtime.graph.facts import op_name
from runtime.graph.walk import operands
from runtime.ops.host import HostError, HostRegion, host_type
from runtime.plan.ir.graph import Graph
from runtime.session.concatenate import Concatenator
from runtime.session.control_flow import DRIVERS
from runtime.session.driver import Driver, DriverContext
from runtime.session.fed_back import Pairs
from runtime.session.feed_pattern import FeedRules
from runtime.session.sequences import SEQUENCE_OPS, run_sequence_op
from runtime.session.stage import Stage
from runtime.session.stage_planner import SizedStage, StagePlanner
from runtime.session.workspace import Values, Workspace


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The outputs that a caller asks for."""

    in_order: Sequence[ir.Value]
    all: Collection[ir.Value]
    on_device: Collection[ir.Value]  # which come as `DeviceArray`s, if a kernel computes them

    @classmethod
    def of(cls, values: Sequence[ir.Value], on_device: Iterable[ir.Value]) -> Wanted:
        return cls(in_order=values, all=set(values), on_device=set(on_device))


@dataclass(slots=True)
class Call:
    """What one run of a graph is given."""

    feeds: Values
    pairs: Pairs = ()
    stage: SizedStage | None = None  # the whole graph, if `recognise` found it
    donated: Collection[ir.Value] = ()  # inputs that the caller will never look at again


class StagedRun:
    """Runs the main graph or the body of a control flow node, any number of times."""

    def __init__(
        self, graph: Graph, workspace: Workspace, concatenator: Concatenator, rules: FeedRules | None = None
    ) -> None:
        """`rules` are given for a graph that takes a caller's feeds."""
        self._is_body = rules is None
        self._graph = graph
        self._workspace = workspace
        self._concatenator = concatenator
        self._host_driven = {node for node in graph.nodes if _is_host_driven(node, graph.opset)}
        self._last_use = {value: index for index, node in enumerate(graph.nodes) for value in operands(node)}
        self._last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self._planner = StagePlanner(
            graph, workspace, host_driven=self._host_driven, last_use=self._last_use, rules=rules
        )
        self.recognise = self._planner.recognise
        self._drivers: dict[ir.Node, Driver] = {}
        self._host_regions: dict[ir.Node, HostRegion] = {}

    @property
    def executables(self) -> list[Executable]:
        """The loaded plans of this graph, without those of its bodies. The one that ran last comes last."""
        return self._planner.executables

    def run(self, call: Call, wanted: Wanted, stats: RunStats) -> list[Any]:
        """Run the main graph, and give the caller results that it owns. The feeds are no longer read on return."""
        workspace = self._workspace
        try:
            workspace.begin_run(stats)
            feeds_are_read: Callable[[], object] | None = None  # waits for that
            if call.stage:
                stage, sizes = call.stage
                feeds_are_read = stage.start(
                    workspace, sizes, call.feeds, donated=call.donated, is_awaited=not wanted.on_device
                )
                values = stage.read_outputs(workspace, sizes, pooled=wanted.on_device, copied=wanted.all)
                owned = set(values)
            else:
                values = self._run_nodes(call, wanted, horizon=0)
                owned = {value for value in values.keys() - call.feeds if value.producer() not in self._host_driven}
            results = []
            for value in wanted.in_order:
                on_device = value in wanted.on_device
                if value in owned:
                    owned.remove(value)  # as it may be wanted twice
                    result = values[value]
                    results.append(result if on_device else _for_caller(result, on_device=False, copy=False))
                else:
                    result = call.feeds[value] if value in call.feeds else self._lookup(values, value)
                    results.append(_for_caller(result, on_device=on_device, copy=True))
                    feeds_are_read = None
            (feeds_are_read or workspace.device.fence())()
            return results
        finally:
            workspace.end_run()

    def evaluate(self, feeds: Values, horizon: int) -> list[Any]:
        """Run a body once. Its results stay where they are computed."""
        outputs = self._graph.outputs
        values = self._run_nodes(Call(feeds), Wanted.of(outputs, outputs), horizon=horizon)
        return [self._lookup(values, value) for value in outputs]

    def _lookup(self, values: Values, value: ir.Value | None) -> Any:
        """What has been fed or computed, or else a constant of the graph."""
        return values[value] if value in values else self._graph.array(value)

    def _run_nodes(self, call: Call, wanted: Wanted, *, horizon: int) -> Values:
        values = call.feeds
        nodes = self._graph.nodes
        start = 0
        while start < len(nodes):
            # Dropping a value that no later node reads returns its memory to the pool.
            values = {value: array for value, array in values.items() if self._last_use.get(value, -1) >= start}
            if self._drive(nodes[start], values, horizon):
                start += 1
                continue
            stage, sizes = self._planner.stage_at(start, values, horizon, call.pairs)
            stage.check_inputs(sizes, values)
            stage.write_inputs(self._workspace, values, remember=self._is_body, donated=call.donated)
            self._workspace.launch(stage.executable, sizes)
            values.update(self._read_outputs(stage, sizes, wanted))
            start = stage.end
            if stage.host_reason is not None:
                self._run_on_host(nodes[start], stage.host_reason, values)
                start += 1
        return values

    def _read_outputs(self, stage: Stage, sizes: dict[str, int], wanted: Wanted) -> Values:
        is_last = stage.end == len(self._graph.nodes)
        needed = wanted.all if is_last else stage.outputs
        stays_on_device = self._is_body or (bool(self._host_driven) and not is_last) or bool(wanted.on_device)
        pooled = needed if stays_on_device else ()
        return stage.read_outputs(self._workspace, sizes, pooled=pooled, copied=needed)

    def _drive(self, node: ir.Node, values: Values, horizon: int) -> bool:
        """Run `node` if it is control flow or works on a sequence, and say whether it was."""
        if op_name(node) == "Identity":
            source = self._lookup(values, node.inputs[0])
            if isinstance(source, list):
                values[node.outputs[0]] = source
                return True
        if node not in self._host_driven:
            return False
        inputs = [self._lookup(values, value) for value in node.inputs]
        if node.op_type in SEQUENCE_OPS:
            values[node.outputs[0]] = run_sequence_op(self._concatenator, self._graph, node, inputs)
            return True
        results = self._driver(node).run(inputs, values, horizon)
        values.update(zip(node.outputs, results, strict=True))
        if not self._is_body:
            self._workspace.forget_inputs()
        return True

    def _driver(self, node: ir.Node) -> Driver:
        if node not in self._drivers:
            # The driver gets no reference to `self`, as a cycle would delay the freeing of device memory.
            prepare_body = partial(StagedRun, workspace=self._workspace, concatenator=self._concatenator)
            context = DriverContext(self._graph, self._concatenator, prepare_body)
            self._drivers[node] = DRIVERS[node.op_type](node, context)
        return self._drivers[node]

    def _run_on_host(self, node: ir.Node, reason: str, values: Values) -> None:
        self._workspace.leave_to_host(node, reason)
        outputs = [value for value in node.outputs if value.name]
        feeds = {value: on_host(values[value]) for value in operands(node) if value in values}
        try:
            if node not in self._host_regions:
                types = {value: host_type(array) for value, array in feeds.items()}
                self._host_regions[node] = HostRegion(self._graph.model, types, outputs)
            values.update(zip(outputs, self._host_regions[node].run(feeds), strict=True))
        except HostError as error:
            raise FeedError(f"{node.op_type} node {node.name!r} fails on the host: {error}") from error


def _is_host_driven(node: ir.Node, opset: int) -> bool:
    name = op_name(node)
    if name == "Scan" and opset < 9:  # a different op, with a batch axis and its own lengths
        return False
    return name in SEQUENCE_OPS or name in DRIVERS


def _for_caller(result: Any, *, on_device: bool, copy: bool) -> Any:
    """`copy` is for an array that may be a weight, a feed or another result."""
    if isinstance(result, DeviceArray):
        if not on_device:
            return result.read()
        return result.copy() if copy else result
    if isinstance(result, list):
        return [_for_caller(item, on_device=on_device, copy=True) for item in result]
    if copy and isinstance(result, np.ndarray):
        return np.array(result)
    return result
