"""A past that GroupQueryAttention gets in parts: state inputs side by side in each head, perhaps followed by zeros.

Such a past is as good as the op's own cache if it holds, for each earlier token, the row that the op was given then.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, op_name
from runtime.graph.rules import pad_amounts
from runtime.graph.views import with_axis
from runtime.graph.walk import operands
from runtime.ops import gqa
from runtime.ops.independence.dependence import Carried, Dependences
from runtime.ops.independence.flow import Reader
from runtime.ops.independence.indexing_rules import appended_cache
from runtime.ops.independence.step import Step

_CHANNEL_AXIS = 3


class _Element(NamedTuple):
    value: ir.Value
    at: Index


def cache_parts(read: Reader, new_slot: int, past_slot: int) -> Dependences:
    """The state inputs that the past is made of, if it is known to hold the op's earlier rows."""
    if not read.op.has(past_slot) or not read.op.has(new_slot):
        return ()
    step = read.step
    batch, heads, length, size = read.op.shape(past_slot)
    if read.op.shape(new_slot) != (batch, step.sequence, heads * size):
        return ()
    row = expr.index("row", batch)
    head = expr.index("head", heads)
    key = expr.index("key", length)
    token = expr.index("token", step.sequence)
    found = []
    for channel in _channels(step, read.value(past_slot)):
        at = (row, head, key, channel)
        past = _origin(step, read.value(past_slot), at)
        new = _origin(step, read.value(new_slot), (row, token, head * size + channel))
        if past is None and new is None:
            continue
        if past is None or past.value not in step.successors:
            return ()
        if not _is_appended(read, past, key, token, new) and not _is_written(read, past_slot, past, at):
            return ()
        found.append(Carried(past.value))
    return tuple(found)


def _channels(step: Step, past: ir.Value) -> Iterator[Dim]:
    """For each run of a head's channels that comes from one tensor, an index that goes over it."""
    start: Dim = 0
    for size in _sizes(step, past):
        yield start + expr.index("channel", size)
        start = start + size


def _sizes(step: Step, past: ir.Value) -> list[Dim]:
    node = past.producer()
    size = step.analysis.shape(past)[_CHANNEL_AXIS]
    if node is None or op_name(node) not in ("Concat", "Pad"):
        return [size]
    inputs = operands(node) if node.op_type == "Concat" else operands(node)[:1]
    sizes = [each for value in inputs for each in _sizes(step, value)]
    spare = size - sum(sizes)
    if not expr.nonnegative(spare):
        return [size]
    return sizes if spare == 0 else [*sizes, spare]


def _origin(step: Step, value: ir.Value, at: Index) -> _Element | None:
    """The earliest element that is known to be this one. None for a zero of a Pad."""
    value, at = step.source(value, at)
    node = value.producer()
    if node is None or op_name(node) not in ("Concat", "Pad"):
        return _Element(value, at)
    op = step.analysis.op(node)
    if node.op_type == "Concat":
        axis = op.axis(op.required("axis"), len(at))
        for part in operands(node):
            size = step.analysis.shape(part)[axis]
            if expr.nonnegative(at[axis]) and expr.nonnegative(size - 1 - at[axis]):
                return _origin(step, part, at)
            at = with_axis(at, axis, at[axis] - size)
        return _Element(value, with_axis(at, axis, at[axis] + step.analysis.shape(value)[axis]))
    if op.attr("mode", "constant") == "constant" and not op.has(2) and all(pad.before == 0 for pad in pad_amounts(op)):
        beyond = [position - size for position, size in zip(at, op.shape(), strict=True)]
        if any(map(expr.nonnegative, beyond)):
            return None
        if all(expr.nonnegative(-1 - each) for each in beyond):
            return _origin(step, operands(node)[0], at)
    return _Element(value, at)


def _is_appended(read: Reader, past: _Element, key: Dim, token: Dim, new: _Element | None) -> bool:
    """Whether a Concat of the graph makes the next state from this one and `new`, in the rows that the op reads."""
    step = read.step
    joined, at = step.source(step.successors[past.value], past.at)
    node = joined.producer()
    if node is None or op_name(node) != "Concat":
        return False
    join = Reader(read.flow, step.analysis.op(node))
    axis = join.op.axis(join.op.required("axis"), len(at))
    if at[axis] != key or appended_cache(join, axis) != Carried(past.value):
        return False
    return step.source(join.value(0), at) == past and _origin(step, join.value(1), with_axis(at, axis, token)) == new


def _is_written(read: Reader, past_slot: int, past: _Element, at: Index) -> bool:
    """Whether the next state is that part of the op's own present. Keys that are also the values have two."""
    node = read.op.node
    source, source_at = read.step.source(read.step.successors[past.value], past.at)
    if source.producer() is not node or source.index() not in (1, 2) or source_at != at:
        return False
    side = int(source is node.outputs[2])
    own = past_slot - gqa.Slot.PAST_KEY
    return all(node.inputs[slot + side] is node.inputs[slot + own] for slot in (gqa.Slot.KEY, gqa.Slot.PAST_KEY))
