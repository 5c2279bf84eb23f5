"""How a proof reads the ops that combine the elements along an axis, whose length may be unknown."""

from __future__ import annotations

import math

import onnx_ir as ir

from passes.proof import reals
from passes.proof.arithmetic_rules import held
from passes.proof.cases import Impossible
from passes.proof.elements import Element, Elements, Read, Rule
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op, Unknown, op_name
from runtime.graph.views import with_axis
from runtime.graph.walk import operands

_LARGEST_TERM = 1 << 32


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
    if len(extents) == 1 and _is_cast_of_truths(elements, value):  # then one element at a hint may decide it
        ((axis, extent),) = extents.items()
        for hint in (each for each in elements.hints if case.is_index(each, extent)):
            flag = elements.input(value, 0, source_index(op, at, {axis: hint}))
            if _whole(flag) == (op.node.op_type == "ReduceMax"):
                return flag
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


def _is_cast_of_truths(elements: Elements, value: ir.Value) -> bool:
    """Whether a reduction's input holds only 0 and 1, as that of `any` and `all` does."""
    source = operands(elements.op(value).node)[0]
    cast = source.producer()
    if cast is not None and op_name(cast) == "Cast":
        source = operands(cast)[0]
    return elements.dtype(source) == ir.DataType.BOOL


def _assume_ordered(elements: Elements, smaller: Element, larger: Element) -> None:
    if not isinstance(smaller, Real):
        elements.case.assume(larger - smaller)
    elif smaller.low > larger.high and not (smaller.may_be_nan or larger.may_be_nan):
        raise Impossible


def _sum(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    count = expr.product(op.shape()[axis] for axis in op.reduced_axes())
    dtype = elements.dtype(value)
    if dtype.is_floating_point() and not reals.is_exact(elements.case, count, dtype):
        return _rounded_sum(elements, value, at, count)
    total = _total(elements, value, at, count)
    if len(op.reduced_axes()) == 1:
        (axis,) = op.reduced_axes()
        for hint in elements.hints:
            if elements.case.is_index(hint, count):
                _assume_term(elements, value, _whole(total), count, source_index(op, at, {axis: hint}))
    return total


def _rounded_sum(elements: Elements, value: ir.Value, at: Index, count: Dim) -> Real:
    """However it is rounded, a sum of terms that are not negative is no less than any of them."""
    op = elements.op(value)
    if len(op.reduced_axes()) != 1 or _whole_limits(elements, value)[0] < 0:
        raise Unknown
    (axis,) = op.reduced_axes()
    hints = [hint for hint in elements.hints if elements.case.is_index(hint, count)]
    terms = [elements.input(value, 0, source_index(op, at, {axis: hint})) for hint in hints]
    elements.approximated.append(value)
    return Real((value, at), max((term.low for term in terms), default=0), math.inf, may_be_nan=False)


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
    low, high = _whole_limits(elements, first.value)
    terms = second.at[axis] - first.at[axis]
    rise = _whole(second.element) - _whole(first.element)
    case.assume(rise - terms * low)
    case.assume(terms * high - rise)

    def assume_last_term() -> None:
        if case.is_nonnegative(terms - 1):
            position = second.at[axis] - elements.op(first.value).attr("exclusive", 0)
            _assume_term(elements, first.value, rise, terms, with_axis(second.at, axis, position))

    elements.defer(assume_last_term)


def _assume_term(elements: Elements, value: ir.Value, total: Dim, count: Dim, at: Index) -> None:
    """`total` is a sum of `count` elements of the input, and the one at `at` is among them."""
    low, high = _whole_limits(elements, value)
    rest = total - _whole(elements.input(value, 0, at))
    elements.case.assume(rest - (count - 1) * low)
    elements.case.assume((count - 1) * high - rest)


def _whole(element: Element) -> Dim:
    """An integer, or a float that is known to be one."""
    number = element.integer if isinstance(element, Real) else element
    if number is None:
        raise Unknown
    return number


def _total(elements: Elements, value: ir.Value, at: Index, count: Dim) -> Element:
    """A sum of `count` small integers, if no part of it can overflow or round."""
    case = elements.case
    dtype = elements.dtype(value)
    low, high = _whole_limits(elements, value)
    for limit in (count * low, count * high):
        if not dtype.is_floating_point():
            held(case, limit, dtype)
        elif not reals.is_exact(case, limit, dtype):
            raise Unknown

    def some_total() -> Element:
        total = count * low if low == high else case.unknown(count * low, count * high)
        return reals.from_integer(case, total, dtype) if dtype.is_floating_point() else total

    return some_total() if low == high else elements.unknown(value, at, some_total)


def integer_limits(elements: Elements, value: ir.Value) -> tuple[int, int]:
    """Limits on all elements of a sum's input. Raises `Unknown` unless they are small integers."""
    dtype = elements.dtype(value)
    if not dtype.is_integer():
        raise Unknown
    low, high = _whole_limits(elements, value)
    if max(-low, high) * elements.premises.max_length > dtype.max:
        raise Unknown
    return low, high


def _whole_limits(elements: Elements, value: ir.Value) -> tuple[int, int]:
    """The same for a sum of any type, whose terms must be whole numbers."""
    op = elements.op(value)
    at = tuple(expr.index(f"any{axis}", extent) for axis, extent in enumerate(op.shape()))

    def limits(inner: Elements) -> tuple[float, float]:
        element = inner.input(value, 0, at)
        number = element.integer if isinstance(element, Real) else element
        return (-math.inf, math.inf) if number is None else inner.case.bounds(number)

    found = elements.lemma(("limits", value), limits)
    low = min((low for low, _ in found), default=0)
    high = max((high for _, high in found), default=0)
    if max(-low, high) > _LARGEST_TERM:
        raise Unknown
    return int(low), int(high)


RULES: dict[str, Rule] = {
    "CumSum": _cumulative_sum,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ReduceSum": _sum,
}
