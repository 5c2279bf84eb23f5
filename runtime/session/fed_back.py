"""Planning a whole graph so that the outputs which a caller feeds back are updated in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from runtime.backends.base import COPY_ALIGNMENT
from runtime.execution.resident_state import StateSlot
from runtime.graph import expr
from runtime.graph.dims import GuardedDims, Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Fact, Facts, Op, Unknown
from runtime.graph.rules import apply_rule
from runtime.graph.views import with_axis
from runtime.ops.routing import ALIGNMENT, Target
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import STORABLE, Buffer
from runtime.plan.ir.tensor import StateBuffer, from_buffer
from runtime.plan.planner import Planner
from runtime.session.signature import Signature

# Each input that is fed what an output was in an earlier run, and that output.
Pairs = tuple[tuple[ir.Value, ir.Value], ...]

_MIN_ROOM = 512  # tokens


@dataclass(frozen=True, kw_only=True)
class FedBack:
    """A pair whose output has the input's type and shape, or is longer along `axis`."""

    input: ir.Value
    output: ir.Value
    dtype: ir.DataType
    shape: Shape
    axis: int | None
    next_length: Dim  # the output's, along `axis`


def find_state(graph: Graph, signature: Signature, pairs: Pairs, target: Target) -> list[FedBack]:
    """The pairs that can stay in place."""
    dims = GuardedDims(signature.sizes)
    facts = dict(signature.facts)
    try:
        for node in graph.nodes:
            known = {each: facts.get(each) or graph.constant_fact(each) for each in node.inputs if each and each.name}
            results = apply_rule(Op(node, known, dims, graph.opset), graph.analysis.rules)
            facts.update(zip(node.outputs, results, strict=False))
    except (Unknown, Mismatch, IndexError, ValueError):  # planning without state will tell why
        return []
    found: dict[ir.Value, FedBack] = {}  # by the output, which can lie in one place only
    for value, output in pairs:
        if value in signature.facts and output in facts and output not in signature.facts:
            state = _as_state(value, output, facts, signature.sizes, target)
            if state is not None:
                found.setdefault(output, state)
    return list(found.values())


def _as_state(
    value: ir.Value, output: ir.Value, facts: Facts, sizes: Mapping[str, int], target: Target
) -> FedBack | None:
    past = facts[value]
    present = facts[output]
    if past.dtype is None or past.dtype not in STORABLE or past.dtype != present.dtype or present.contents is not None:
        return None
    if past.shape is None or present.shape is None or len(past.shape) != len(present.shape):
        return None
    growth = [expr.evaluate(after - before, sizes) for before, after in zip(past.shape, present.shape, strict=True)]
    axes = [axis for axis, change in enumerate(growth) if change]
    if len(axes) > 1 or min(growth, default=0) < 0 or 0 in past.shape:
        return None
    axis = axes[0] if axes else None
    next_length: Dim = 0
    if axis is not None:
        row_bits = expr.product(past.shape[axis + 1 :]) * target.storage(past.dtype).bitwidth
        if not isinstance(row_bits, int) or row_bits % (8 * COPY_ALIGNMENT):
            return None
        next_length = present.shape[axis]
    return FedBack(input=value, output=output, dtype=past.dtype, shape=past.shape, axis=axis, next_length=next_length)


def limits_with_room(signature: Signature, states: list[FedBack]) -> dict[str, int]:
    """Limits under which the state can grow for long, and so can what is as long as it, such as a mask."""
    sizes = signature.sizes
    pasts = [state.shape[state.axis] for state in states if state.axis is not None]
    totals = {expr.evaluate(state.next_length, sizes) for state in states if state.axis is not None}
    batches = [fact.shape[0] for fact in signature.facts.values() if fact.shape and len(fact.shape) > 1]
    growing = {name for name, size in sizes.items() if size in totals}
    growing -= {symbol.name for symbol in expr.symbols(*batches)}
    growing |= {symbol.name for symbol in expr.symbols(*pasts)}
    limits = dict(signature.limits)
    for name in growing:
        limits[name] = max(1 << int(max(totals)).bit_length(), _MIN_ROOM)
    return limits


class StateLowering:
    """Binds state to external buffers before a graph is lowered, and afterwards has them hold the outputs."""

    def __init__(self, planner: Planner, states: list[FedBack]) -> None:
        self._planner = planner
        self._program = planner.program
        self._caches = [(state, self._bind(state)) for state in states]

    def _bind(self, state: FedBack) -> StateBuffer:
        capacity = state.shape
        if state.axis is not None:
            longest = max(self._program.bound(state.next_length), self._program.bound(state.shape[state.axis]) + 1)
            capacity = with_axis(state.shape, state.axis, longest)
        buffer = Buffer(self._program.target.storage(state.dtype), expr.product(capacity), "external", state.input)
        tensor = from_buffer(buffer, state.shape, state.dtype, capacity)
        tensor.cache = StateBuffer(buffer, capacity, state.output, is_observed=True)
        self._planner.bind(state.input, tensor, Fact(state.dtype, state.shape))
        return tensor.cache

    def carry(self) -> list[StateSlot]:
        """Copy back what no kernel has updated in place. Call it last, when nothing reads the old state any more."""
        program = self._program
        copies = []
        for state, cache in self._caches:
            present = self._planner.tensor(state.output)
            for axis, (before, after) in enumerate(zip(state.shape, present.shape, strict=True)):
                if axis != state.axis:
                    program.dims.equal(before, after)
            if present.cache is cache or cache.buffer in program.updated | program.appended:
                continue
            if state.axis is None and program.existing_buffer(present) is cache.buffer:  # it is handed through
                program.appended.add(cache.buffer)
            else:
                fresh, buffer = program.result(present.shape, present.dtype)
                program.copy(program.inline(present), buffer)
                copies.append((fresh, cache))
        for fresh, cache in copies:
            program.copy(fresh, cache.buffer, cache.capacity)
        return [self._slot(state, cache) for state, cache in self._caches]

    def _slot(self, state: FedBack, cache: StateBuffer) -> StateSlot:
        return StateSlot(
            input=state.input,
            output=state.output,
            dtype=state.dtype.numpy(),
            stored=cache.buffer.dtype.numpy(),
            nbytes=-(-self._program.max_bytes(cache.buffer) // ALIGNMENT) * ALIGNMENT,
            axis=state.axis,
            capacity=0 if state.axis is None else self._program.bound(cache.capacity[state.axis]),
            only_appends=cache.buffer in self._program.appended,
        )
