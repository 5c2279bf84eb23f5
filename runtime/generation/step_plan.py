"""Plan one step of generation: inputs made on the device, state updated in place, the last logits, and sampling."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from runtime.generation.tail import tail_of
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.interface import PAST, SEQUENCE, TOTAL, Interface, Port, lengths, port_shape
from runtime.graph.walk import operands
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import STORABLE, Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import StateBuffer, Tensor, from_buffer
from runtime.plan.lower.sampling import SETTINGS, SamplingCall, add_sampling
from runtime.plan.plan import Plan
from runtime.plan.planner import Planner

RING_STEPS = 4  # the host reads a token while at most one more step is queued
_INT32, _FLOAT = ir.DataType.INT32, ir.DataType.FLOAT


@dataclass(frozen=True)
class StateKey:
    """The key of the external buffer that holds a state input. Other external buffers have a string for a key."""

    name: str
    grows: bool  # with the sequence, as a KV cache does and a recurrent state does not


@dataclass(frozen=True)
class StepKind:
    batch: int
    decode: bool
    padded: bool
    filtered: bool


@dataclass(frozen=True, eq=False)
class StepPlan:
    plan: Plan
    logits: Buffer


def plan_step(
    graph: Graph,
    interface: Interface,
    target: Target,
    kind: StepKind,
    *,
    context: int,
    chunk: int,
    example: Mapping[str, int],
) -> StepPlan:
    """Raises `Unsupported` if the step cannot stay on the device."""
    planner = Planner(graph, target, {PAST: context - 1, SEQUENCE: chunk}, example)
    return _StepPlanner(planner, interface, kind, context).plan()


def _last_position(tensor: Tensor) -> Tensor:
    *batch, length, width = tensor.shape
    return Tensor((*batch, 1, width), tensor.dtype, lambda at: tensor.at((*at[:-2], length - 1, at[-1])), (tensor,))


class _StepPlanner:
    def __init__(self, planner: Planner, interface: Interface, kind: StepKind, context: int) -> None:
        self._planner, self._program, self._interface, self._kind = planner, planner.program, interface, kind
        self._sizes = lengths(kind.batch, 1 if kind.decode else expr.symbol(SEQUENCE, 1), expr.symbol(PAST))
        self._capacities = lengths(kind.batch, 0, context)
        self._outputs = {value.name: value for value in planner.graph.model.graph.outputs}
        self._externals: dict[Hashable, Buffer] = {}

    def _external(self, key: Hashable, dtype: ir.DataType, count: Dim) -> Buffer:
        return self._externals.setdefault(key, Buffer(self._program.target.storage(dtype), count, "external", key))

    def _pad(self, row: Dim) -> Scalar:
        return (
            scalar.load(self._external("pads", _INT32, self._kind.batch), row) if self._kind.padded else scalar.dim(0)
        )

    def _input(self, value: ir.Value, port: Port) -> Tensor:
        dtype, sizes, shape = value.dtype, self._sizes, port_shape(port, self._sizes)
        if dtype is None or dtype not in STORABLE:
            raise Unsupported(f"no kernel takes the type of input {value.name!r}")
        if port.output is not None:
            capacity = port_shape(port, self._capacities)
            buffer = self._external(StateKey(value.name or "", port.grows), dtype, expr.product(capacity))
            tensor = from_buffer(buffer, shape, dtype, capacity)
            tensor.cache = StateBuffer(buffer, capacity, self._outputs[port.output])
            return tensor
        if port.role == "tokens":
            return from_buffer(
                self._external("next" if self._kind.decode else "prompt", _INT32, expr.product(shape)), shape, dtype
            )

        def element(at: Index) -> Scalar:
            if port.role == "mask":
                real = scalar.apply("LessOrEqual", self._pad(at[0]), scalar.dim(at[1]))
                return scalar.apply("And", real, scalar.less(at[1], sizes[TOTAL]))
            if port.role == "positions":
                position = scalar.dim(sizes[PAST] + at[-1]) - self._pad(at[-2] if len(at) > 1 else 0)
                return scalar.apply("Max", position, scalar.dim(0))
            return scalar.dim(sizes[PAST] if port.role == "past_length" else 0)

        return Tensor(shape, dtype, lambda at: scalar.convert(element(at), scalar.kind_of(dtype)))

    def _lower(self, nodes: list[ir.Node]) -> None:
        self._planner.together = set(nodes)
        for node in nodes:
            try:
                self._planner.lower(node)
            except Unsupported as reason:
                raise Unsupported(f"{node.op_type} node {node.name!r}: {reason}") from None

    def _keep_last_position(self, tail: list[ir.Node]) -> None:
        planner, inside = self._planner, {value for node in tail for value in node.outputs}
        read = (value for node in tail for value in operands(node) if value not in inside)
        shapes = {value: planner.fact(value).shape or () for value in read if not planner.graph.is_constant(value)}
        if max(map(len, shapes.values()), default=0) == 3:
            for value in (value for value, shape in shapes.items() if len(shape) > 1 and shape[-2] != 1):
                planner.bind(value, _last_position(planner.tensor(value)))

    def plan(self) -> StepPlan:
        planner, program = self._planner, self._program
        states = []
        for value in planner.graph.model.graph.inputs:
            port = self._interface.inputs[value.name or ""]
            planner.bind(value, tensor := self._input(value, port))
            states += [(tensor.cache, port)] if tensor.cache else []
        logits = self._outputs[self._interface.logits]
        tail = tail_of(planner.graph, logits, {cache.successor for cache, _ in states})
        late = set(tail)
        self._lower([node for node in planner.graph.nodes if node not in late])
        self._keep_last_position(tail)
        self._lower(tail)
        every = planner.tensor(logits)
        last = _last_position(every) if len(every.shape) == 3 and every.shape[1] != 1 else every
        buffer = program.materialize(last)
        self._carry(states)
        self._sample(buffer, last.shape[-1])
        return StepPlan(planner.finish([], [buffer]), buffer)

    def _carry(self, states: list[tuple[StateBuffer, Port]]) -> None:
        """Copy back the state that was not updated in place, once nothing reads the old state any more."""
        following = self._sizes | {PAST: self._sizes[TOTAL]}
        copies = []
        for cache, port in states:
            tensor = self._planner.tensor(cache.successor)
            if tensor.shape != port_shape(port, following):
                raise Unsupported(f"output {cache.successor.name!r} does not grow as its description says")
            if tensor.cache is not cache and cache.buffer not in self._program.updated:
                fresh, buffer = self._program.result(tensor.shape, tensor.dtype)
                self._program.copy(self._program.inline(tensor), buffer)
                copies.append((fresh, cache))
        for fresh, cache in copies:
            self._program.copy(fresh, cache.buffer, cache.capacity)

    def _sample(self, logits: Buffer, vocabulary: Dim) -> None:
        batch = self._kind.batch
        call = SamplingCall(
            batch=batch,
            vocabulary=vocabulary,
            total_length=self._sizes[TOTAL],
            padding=self._pad,
            filtered=self._kind.filtered,
            ring_steps=RING_STEPS,
            logits=logits,
            settings=self._external("settings", _FLOAT, len(SETTINGS)),
            seeds=self._external("seeds", _INT32, batch),
            cuts=self._external("cuts", _INT32, batch),
            next_tokens=self._external("next", _INT32, batch),
            ring=self._external("ring", _INT32, RING_STEPS * batch),
            lengths=self._planner.lengths,
        )
        add_sampling(self._program, call)
