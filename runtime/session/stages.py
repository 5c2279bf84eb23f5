"""Run a graph on a device as a series of stages.

Nearly always there is one. A stage ends early at a node that has no kernel, which then runs on the host; at one whose
shapes depend on data, which the next stage is planned for; and at control flow and sequence ops, which the host drives.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.errors import BackendError, FeedError
from runtime.execution.executable import Executable
from runtime.execution.memory import DeviceArray, check_range, on_host
from runtime.execution.run_stats import RunStats
from runtime.graph import expr
from runtime.graph.facts import Fact, Facts, op_name
from runtime.graph.walk import operands
from runtime.ops.host import HostError, HostRegion, host_type
from runtime.ops.routing import Target
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import STORABLE, Buffer, Unsupported
from runtime.plan.ir.tensor import from_buffer
from runtime.plan.planner import Planner
from runtime.session.concatenate import Concatenator
from runtime.session.control_flow import DRIVERS, Driver
from runtime.session.sequences import SEQUENCE_OPS, run_sequence_op
from runtime.session.signature import Signature
from runtime.session.workspace import Values, Workspace

_KEPT_STAGES = 12
_PINNED_ELEMENTS = 64
# The inputs that give lengths and positions. A body is planned for them as symbols, as they change with each iteration.
_LENGTH_INPUTS = {
    "ConstantOfShape": slice(0, 1),
    "Range": slice(0, 2),
    "Slice": slice(1, 3),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile"), slice(1, 2)),
}


@dataclass
class _Stage:
    """Runs the nodes up to `end`. If `refusal` is set, the one node at `end` then runs on the host."""

    executable: Executable
    end: int
    refusal: str | None
    inputs: dict[ir.Value, Buffer]
    outputs: dict[ir.Value, tuple[Fact, Buffer | None]]
    pinned: Values

    def serves(self, sizes: Mapping[str, int], values: Values) -> bool:
        plan = self.executable.plan
        fits = all(size <= plan.limits[name] for name, size in sizes.items()) and plan.dims.allows(sizes)
        return fits and all(np.array_equal(on_host(values[value]), array) for value, array in self.pinned.items())


class StagedRun:
    def __init__(self, graph: Graph, space: Workspace, concatenator: Concatenator) -> None:
        self._concatenator = concatenator
        self._graph, self._space, self._device = graph, space, space.device
        self._stages: list[tuple[Hashable, _Stage]] = []
        self._host: dict[ir.Node, HostRegion] = {}
        self._drivers: dict[ir.Node, Driver] = {}
        self._driven = {node for node in graph.nodes if self._is_driven(node)}
        self._reaches: dict[int, tuple[int, list[ir.Value]]] = {}
        self._last_use = {value: index for index, node in enumerate(graph.nodes) for value in operands(node)}
        self._last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))

    @property
    def executables(self) -> list[Executable]:
        return [stage.executable for _, stage in self._stages]

    def _is_driven(self, node: ir.Node) -> bool:
        name = op_name(node)
        batched = name == "Scan" and self._graph.opset < 9  # a different op, with a batch axis and its own lengths
        return name in SEQUENCE_OPS or (name in DRIVERS and not batched)

    def run(self, feeds: Values, wanted: list[ir.Value], stats: RunStats) -> list[Any]:
        """Run the main graph, and hand its results over to the caller."""
        to_host = not any(hasattr(feed, "__cuda_array_interface__") for feed in feeds.values())
        with self._space.running(stats):
            values = self._advance(feeds, wanted, 0, to_host=to_host)
            planned = {value for value in wanted if value in values and value.producer() not in self._driven}
            return [_hand_over(self._get(values, value), to_host, copy=value not in planned) for value in wanted]

    def evaluate(self, feeds: Values, horizon: int) -> list[Any]:
        """Run a body once. Its results stay where they are computed."""
        values = self._advance(feeds, self._graph.outputs, horizon, to_host=False)
        return [self._get(values, value) for value in self._graph.outputs]

    def _get(self, values: Values, value: ir.Value | None) -> Any:
        return values[value] if value in values else self._graph.array(value)

    def _advance(self, values: Values, wanted: list[ir.Value], horizon: int, *, to_host: bool) -> Values:
        nodes, start = self._graph.nodes, 0
        while start < len(nodes):
            values = {value: array for value, array in values.items() if self._last_use.get(value, -1) >= start}
            if self._drive(nodes[start], values, horizon):
                start += 1
                continue
            stage, sizes = self._stage(start, values, horizon)
            self._fill(stage, sizes, values)
            self._space.launch(stage.executable, sizes)
            self._collect(stage, sizes, values, wanted, to_host)
            start = stage.end
            if stage.refusal is not None:
                self._run_on_host(nodes[start], stage.refusal, values)
                start += 1
        return values

    def _drive(self, node: ir.Node, values: Values, horizon: int) -> bool:
        """Run `node` if it is one that the host drives."""
        if op_name(node) == "Identity" and isinstance(items := self._get(values, node.inputs[0]), list):
            values[node.outputs[0]] = items
            return True
        if node not in self._driven:
            return False
        graph, space, joins = self._graph, self._space, self._concatenator
        inputs = [self._get(values, value) for value in node.inputs]
        if node.op_type in SEQUENCE_OPS:
            values[node.outputs[0]] = run_sequence_op(joins, graph, node, inputs)
            return True
        if node not in self._drivers:
            self._drivers[node] = DRIVERS[node.op_type](node, graph, joins, lambda body: StagedRun(body, space, joins))
        values.update(zip(node.outputs, self._drivers[node].run(inputs, values, horizon), strict=True))
        if not graph.is_body:
            space.forget_inputs()
        return True

    def _reach(self, start: int) -> tuple[int, list[ir.Value]]:
        """Where a stage from `start` ends at the latest, and the values that it may read."""
        if start not in self._reaches:
            nodes = self._graph.nodes
            end = next((index for index in range(start, len(nodes)) if nodes[index] in self._driven), len(nodes))
            self._reaches[start] = end, list(dict.fromkeys(v for node in nodes[start:end] for v in operands(node)))
        return self._reaches[start]

    def _stage(self, start: int, values: Values, horizon: int) -> tuple[_Stage, dict[str, int]]:
        first = self._graph.nodes[start]
        read = {value: values[value] for value in self._reach(start)[1] if value in values}
        given = first.inputs[_LENGTH_INPUTS.get(op_name(first), slice(0))] if self._graph.is_body else ()
        room = horizon if first.op_type == "Slice" else 0  # a slice is no larger than its source, so room is free
        lengths = {v: room for v in given if v in read and _is_pinnable(read[v]) and read[v].dtype.kind == "i"}
        signature = Signature(self._graph.analysis.facts, read, lengths, horizon)
        key, sizes = (start, signature.key), signature.sizes
        serving = (n for n, (known, stage) in enumerate(self._stages) if known == key and stage.serves(sizes, values))
        if (index := next(serving, None)) is not None:
            self._stages.append(self._stages.pop(index))
            return self._stages[-1][1], sizes
        del self._stages[: -_KEPT_STAGES - 3 * (len(self._reaches) - 1)]
        self._stages.append((key, made := self._fitted(start, values, signature)))
        return made, sizes

    def _fitted(self, start: int, values: Values, signature: Signature) -> _Stage:
        """Where a stage does not fit, give up the other stages and its room to grow, and then the hungry routes."""
        target, sizes = self._space.target, signature.sizes
        with suppress(BackendError):
            return self._plan(start, values, signature.facts, target, signature.limits, sizes)
        self._stages.clear()
        with suppress(BackendError):
            return self._plan(start, values, signature.facts, target, sizes, sizes)
        return self._plan(start, values, signature.facts, replace(target, low_memory=True), sizes, sizes)

    def _plan(
        self, start: int, values: Values, facts: Facts, target: Target, limits: dict[str, int], sizes: dict[str, int]
    ) -> _Stage:
        nodes, end, refusal = self._graph.nodes, self._reach(start)[0], None
        pinned: Values = {}
        small = [value for value in operands(nodes[start]) if value in values and _is_pinnable(values[value])]
        while True:
            planner = Planner(self._graph, target, limits, sizes)
            inputs = dict(self._bind(planner, facts | {v: Fact(facts[v].dtype, a.shape, a) for v, a in pinned.items()}))
            reached = start
            try:
                for node in nodes[start:end]:
                    planner.lower(node)
                    reached += 1
                outputs = dict(self._outputs(planner, start, end))
                kept = [buffer for _, buffer in outputs.values() if buffer]
                if self._graph.is_body:  # its inputs outlive a run, so one that stays the same is copied in once
                    read = {buffer for step in planner.program.steps for buffer in step.reads()}
                    kept += [buffer for buffer in inputs.values() if buffer in read]
                plan = planner.finish(inputs.values(), kept)
                return _Stage(self._space.load(plan), end, refusal, inputs, outputs, pinned)
            except Unsupported as reason:
                # Where the failure shows only after lowering, halve the stage until its node stands first.
                end = reached if reached < end else (start + end) // 2
                if end == start and small and not pinned:
                    pinned, end = {value: on_host(values[value]).copy() for value in small}, self._reach(start)[0]
                elif end == start:
                    pinned, refusal = {}, str(reason)

    def _bind(self, planner: Planner, facts: Mapping[ir.Value, Fact]) -> Iterator[tuple[ir.Value, Buffer]]:
        planner.facts.update(facts)
        for value, fact in facts.items():
            if fact.dtype is not None and fact.dtype in STORABLE and fact.shape is not None and fact.contents is None:
                buffer = planner.program.scratch(fact.dtype, expr.product(fact.shape))
                planner.bind(value, from_buffer(buffer, fact.shape, fact.dtype))
                yield value, buffer

    def _outputs(self, planner: Planner, start: int, end: int) -> Iterator[tuple[ir.Value, tuple[Fact, Buffer | None]]]:
        for value in (value for node in self._graph.nodes[start:end] for value in node.outputs):
            if self._last_use.get(value, -1) >= end:
                fact = planner.facts[value]
                known = fact.contents is not None or 0 in (fact.shape or ())
                yield value, (fact, None if known else planner.program.dense(planner.tensor(value)))

    def _fill(self, stage: _Stage, sizes: dict[str, int], values: Values) -> None:
        executable = stage.executable
        executable.check_lengths(sizes)
        fed = {buffer: value for value, buffer in stage.inputs.items() if buffer in executable.spans}
        for check in executable.plan.checks:
            value = fed.get(check.indices) if isinstance(check.indices, Buffer) else None
            if value is not None and not isinstance(values[value], DeviceArray):
                extent = expr.evaluate(check.extent, sizes)
                if check.offsets:
                    _check_offsets(value, values[value].tolist(), extent - 1)
                check_range(
                    value.name,
                    values[value],
                    start=-extent,
                    stop=extent,
                    rule=f"node {check.node!r} takes 0 to {extent - 1}",
                )
        for buffer, value in fed.items():
            self._space.write_input(executable, buffer, values[value], name=value.name, remember=self._graph.is_body)

    def _collect(
        self, stage: _Stage, sizes: dict[str, int], values: Values, wanted: list[ir.Value], to_host: bool
    ) -> None:
        last = stage.end == len(self._graph.nodes)
        stays = self._graph.is_body or (bool(self._driven) and not last)
        for value, (fact, source) in stage.outputs.items():
            assert fact.shape is not None and fact.dtype is not None
            if last and value not in wanted:
                continue
            shape, dtype = tuple(int(expr.evaluate(dim, sizes)) for dim in fact.shape), fact.dtype.numpy()
            if fact.constant is not None:
                values[value] = np.array(fact.constant, dtype).reshape(shape)
            elif source is None or (stays and 0 in shape):
                items = [] if fact.contents is None else [expr.evaluate(item, sizes) for item in fact.contents.flat]
                values[value] = np.array(items, dtype).reshape(shape)
            elif stays:
                values[value] = self._space.copy_of(stage.executable.spans[source], shape, fact.dtype)
            else:
                array = self._device.read(stage.executable.spans[source], source.dtype.numpy(), shape, to_host=to_host)
                values[value] = array.astype(dtype, copy=False)

    def _run_on_host(self, node: ir.Node, reason: str, values: Values) -> None:
        self._space.leave_to_host(node, reason)
        outputs = [value for value in node.outputs if value.name]
        feeds = {value: on_host(values[value]) for value in operands(node) if value in values}
        try:
            if node not in self._host:
                types = {value: host_type(array) for value, array in feeds.items()}
                self._host[node] = HostRegion(self._graph.model, types, outputs)
            values.update(zip(outputs, self._host[node].run(feeds), strict=True))
        except HostError as error:
            raise FeedError(f"{node.op_type} node {node.name!r} fails on the host: {error}") from error


def _is_pinnable(array: Any) -> bool:
    return hasattr(array, "size") and array.size <= _PINNED_ELEMENTS and array.ndim < 2 and array.dtype.kind in "if"


def _hand_over(result: Any, to_host: bool, *, copy: bool) -> Any:
    """`copy` is for what may be a weight or a feed."""
    if isinstance(result, list):
        return [_hand_over(item, to_host, copy=True) for item in result]
    if isinstance(result, DeviceArray):
        return result.read(to_host=to_host)
    return np.array(result) if copy and isinstance(result, np.ndarray) else result


def _check_offsets(value: ir.Value, offsets: list[int], total: int) -> None:
    if (offsets[0], offsets[-1]) != (0, total) or offsets != sorted(offsets):
        raise FeedError(f"the offsets in {value.name!r} must rise from 0 to the {total} tokens, not {offsets[:9]}")
