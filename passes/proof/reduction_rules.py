"""How a proof reads the ops that combine the elements along an axis, whose length may be unknown."""

from __future__ import annotations

import onnx_ir as ir

from passes.proof.arithmetic_rules import held
from passes.proof.cases import Impossible
from passes.proof.elements import Element, Elements, Read, Rule
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op, Unknown
from runtime.graph.views import with_axis


def source_index(op: Op, at: Index, positions: dict[int, Dim]) -> Index:
    """`at` in a reduction's input, with these positions on the reduced axes."""
    kept = iter(at)
    index = []
    for axis in range(len(op.shape())):
        own = next(kept) if axis not in positions or op.attr("keepdims", 1) else 0
        index.append(positions.get(axis, own))
    return tuple(index)


def _extreme(elements: Elements, value: ir.Value, at: Index) -> Element:
    """A minimum is some element of its row, and none of the elements at the hints is smaller. So too a maximum."""
    op = elements.op(value)
    case = elements.case
    extents = {axis: op.shape()[axis] for axis in op.reduced_axes()}
    if not all(case.is_nonnegative(extent - 1) for extent in extents.values()):
        raise Unknown
    elements.approximated.append(value)
    somewhere = {axis: case.unknown_index(extent) for axis, extent in extents.items()}
    extreme = elements.input(value, 0, source_index(op, at, somewhere))
    for axis, extent in extents.items():
        for hint in elements.hints:
            if case.is_index(hint, extent):
                rival = elements.input(value, 0, source_index(op, at, somewhere | {axis: hint}))
                smaller, larger = (extreme, rival) if op.node.op_type == "ReduceMin" else (rival, extreme)
                _assume_ordered(elements, smaller, larger)
    return extreme


def _assume_ordered(elements: Elements, smaller: Element, larger: Element) -> None:
    if not isinstance(smaller, Real):
        elements.case.assume(larger - smaller)
    elif smaller.low > larger.high and not (smaller.may_be_nan or larger.may_be_nan):
        raise Impossible


def _sum(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    count = expr.product(op.shape()[axis] for axis in op.reduced_axes())
    return _total(elements, value, at, count)


def _cumulative_sum(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    axis = op.axis(op.values(1)[0])
    count = op.shape()[axis] - at[axis] if op.attr("reverse", 0) else at[axis] + 1
    total = _total(elements, value, at, count - op.attr("exclusive", 0))
    if op.attr("reverse", 0):
        return total
    for other in [each for each in elements.unknowns if each.value is value and each.at != at]:
        if with_axis(other.at, axis, 0) == with_axis(at, axis, 0):
            _relate_sums(elements, axis, other, Read(value, at, total))
    return total


def _relate_sums(elements: Elements, axis: int, first: Read, second: Read) -> None:
    """Two running sums of one row differ by the terms between them. The last of those is read when it is needed."""
    case = elements.case
    if not case.is_nonnegative(second.at[axis] - first.at[axis]):
        _relate_sums(elements, axis, second, first)
        return
    low, high = integer_limits(elements, first.value)
    terms = second.at[axis] - first.at[axis]
    rise = second.element - first.element
    case.assume(rise - terms * low)
    case.assume(terms * high - rise)

    def assume_last_term() -> None:
        if case.is_nonnegative(terms - 1):
            position = second.at[axis] - elements.op(first.value).attr("exclusive", 0)
            rest = rise - elements.input(first.value, 0, with_axis(second.at, axis, position))
            case.assume(rest - (terms - 1) * low)
            case.assume((terms - 1) * high - rest)

    elements.defer(assume_last_term)


def _total(elements: Elements, value: ir.Value, at: Index, count: Dim) -> Dim:
    """A sum of `count` small integers."""
    low, high = integer_limits(elements, value)
    for limit in (low, high):
        held(elements.case, count * limit, elements.dtype(value))
    if low == high:
        return count * low
    return elements.unknown(value, at, lambda: elements.case.unknown(count * low, count * high))


def integer_limits(elements: Elements, value: ir.Value) -> tuple[int, int]:
    """Limits on all elements of a sum's input. Raises `Unknown` unless they are small integers."""
    op = elements.op(value)
    dtype = elements.dtype(value)
    if not dtype.is_integer():
        raise Unknown
    at = tuple(expr.index(f"any{axis}", extent) for axis, extent in enumerate(op.shape()))
    found = elements.lemma(("limits", value), lambda inner: inner.case.bounds(inner.input(value, 0, at)))
    low = min((low for low, _ in found), default=0)
    high = max((high for _, high in found), default=0)
    if max(-low, high) * elements.premises.max_length > dtype.max:
        raise Unknown
    return int(low), int(high)


RULES: dict[str, Rule] = {
    "CumSum": _cumulative_sum,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceSum": _sum,
}
