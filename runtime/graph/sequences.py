"""Shape rules of the sequence ops. What is known of a sequence is a list of runs of items of equal shape."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from runtime.graph.dims import is_resolved
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Op, Rules, Run, Unknown, tidy
from runtime.graph.views import with_axis


def sequence_fact(dtype: ir.DataType | None, runs: Iterable[Run]) -> Fact:
    """Their order is not kept, so equal shapes share a run."""
    counts: dict[object, Run] = {}
    for run in runs:
        earlier = counts[run.shape].count if run.shape in counts else 0
        counts[run.shape] = Run(run.shape, earlier + run.count)
    return Fact(dtype, None, items=tuple(counts.values()))


def stacked(fact: Fact, axis: int, count: Dim | None) -> Fact:
    """`count` such tensors, along a new axis."""
    if count is None or fact.shape is None or not is_resolved(fact.shape):
        return Fact(fact.dtype, None)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], count, *fact.shape[axis:]))


def _runs(op: Op) -> tuple[Run, ...]:
    runs = op.fact(0).items
    if runs is None:
        raise Unknown
    return runs


def _only_run(op: Op) -> Run:
    if len(_runs(op)) != 1:
        raise Unknown
    return _runs(op)[0]


def _empty(op: Op) -> list[Fact]:
    return [sequence_fact(ir.DataType(op.attr("dtype", ir.DataType.FLOAT)), [])]


def _construct(op: Op) -> list[Fact]:
    return [sequence_fact(op.dtype(), (Run(op.shape(slot), 1) for slot in range(len(op.inputs))))]


def _insert(op: Op) -> list[Fact]:
    return [sequence_fact(op.dtype(1), [*_runs(op), Run(op.shape(1), 1)])]


def _at(op: Op) -> list[Fact]:
    return [Fact(op.dtype(), _only_run(op).shape)]


def _length(op: Op) -> list[Fact]:
    if any(run.shape is None for run in _runs(op)):
        raise Unknown
    count = np.array(sum(run.count for run in _runs(op)), object)
    return [Fact(ir.DataType.INT64, (), tidy(count, ir.DataType.INT64))]


def _split(op: Op) -> list[Fact]:
    """Known where each item is one position of the axis."""
    shape = op.shape()
    axis = op.axis(op.attr("axis", 0))
    if op.has(1) and (op.shape(1) != () or op.values(1) != [1]):
        raise Unknown
    kept = [1] if op.has(1) or op.attr("keepdims", 1) else []
    return [sequence_fact(op.dtype(), [Run((*shape[:axis], *kept, *shape[axis + 1 :]), shape[axis])])]


def _concat(op: Op) -> list[Fact]:
    if op.attr("new_axis", 0):
        run = _only_run(op)
        return [stacked(Fact(op.dtype(), run.shape), op.required("axis"), run.count)]
    shapes = set()
    length: Dim = 0
    for run in _runs(op):
        if run.shape is None or not is_resolved(run.shape):
            raise Unknown
        axis = op.axis(op.required("axis"), len(run.shape))
        shapes.add(with_axis(run.shape, axis, 0))
        length = length + run.shape[axis] * run.count
    if len(shapes) != 1:
        raise Unknown
    return [Fact(op.dtype(), with_axis(shapes.pop(), axis, length))]


def _identity(op: Op) -> list[Fact]:
    return [sequence_fact(op.fact(0).dtype, _runs(op))]


SEQUENCE_RULES: Rules = {
    "ConcatFromSequence": _concat,
    "Identity": _identity,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _empty,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _split,
}
