"""Finer rules for sums of flags and for running sums, in place of those of `reduction_rules`.

They are enough to follow a search in a sorted row, `sum(cumsum(mask) <= n)`, with which exports turn the number of a
token among the real ones into its row of the cache.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from passes.proof import arithmetic_rules, indexing_rules, reduction_rules
from passes.proof.cases import Case, Impossible
from passes.proof.elements import Element, Elements, Read, Rule
from passes.proof.pick_rules import fill_of
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op, op_name
from runtime.graph.inference import Analysis
from runtime.graph.rules import pad_amounts
from runtime.graph.views import with_axis
from runtime.graph.walk import operands

WITNESS_COST = 1
_BOUND_COST = 3
_ORDER_COST = 5
_EXTREME_COST = 6


def _holds_flags(analysis: Analysis, value: ir.Value) -> bool:
    """Whether a tensor holds only 0 and 1, by the way that it is made."""
    node = value.producer()
    if analysis.facts[value].dtype == ir.DataType.BOOL:
        return True
    if node is None:
        return False
    if op_name(node) == "OneHot":
        numbers = analysis.op(node).fact(2).constant
        return numbers is not None and bool(np.isin(numbers, (0, 1)).all())
    is_copy = op_name(node) == "Cast" or analysis.facts[value].view is not None
    return is_copy and _holds_flags(analysis, operands(node)[0])


def _count(elements: Elements, value: ir.Value, at: Index) -> Element:
    """Of a row with `n` flags set, one at `n - 1` or later is set, and one at `n` or earlier is not."""
    op = elements.op(value)
    case = elements.case
    if len(op.reduced_axes()) != 1 or not _holds_flags(elements.subject.analysis, operands(op.node)[0]):
        return reduction_rules.RULES["ReduceSum"](elements, value, at)
    (axis,) = op.reduced_axes()
    length = op.shape()[axis]
    count = case.unknown(0, length)

    def is_set(position: Dim) -> bool:
        flag = elements.input(value, 0, reduction_rules.source_index(op, at, {axis: position}))
        return bool(arithmetic_rules.converted(case, flag, op.dtype(), ir.DataType.BOOL))

    def assume_hints_are_counted() -> None:
        if case.is_nonnegative(-count) and any(case.is_index(each, length) and is_set(each) for each in elements.hints):
            raise Impossible

    def assume_one_set() -> None:
        if case.is_nonnegative(count - 1):
            position = case.unknown_index(length)
            case.assume(position - count + 1)
            if not is_set(position):
                raise Impossible

    def assume_one_clear() -> None:
        if case.is_nonnegative(length - 1 - count):
            position = case.unknown_index(length)
            case.assume(count - position)
            if is_set(position):
                raise Impossible

    elements.defer(assume_hints_are_counted)
    elements.defer(assume_one_set, WITNESS_COST)
    elements.defer(assume_one_clear, WITNESS_COST)
    return arithmetic_rules.converted(case, count, ir.DataType.INT64, elements.dtype(value))


def _is_plain_running_sum(op: Op) -> bool:
    return op_name(op.node) == "CumSum" and not op.attr("reverse", 0) and not op.attr("exclusive", 0)


def _running_sum(elements: Elements, value: ir.Value, at: Index) -> Element:
    """Also reads position -1, where the sum is 0."""
    op = elements.op(value)
    if not _is_plain_running_sum(op):
        return reduction_rules.RULES["CumSum"](elements, value, at)
    axis = op.axis(op.values(1)[0])
    if at[axis] == -1:
        return elements.literal(0, elements.dtype(value))
    low, high = reduction_rules.integer_limits(elements, value)
    terms = at[axis] + 1
    if low == high:
        return terms * low
    total = Read(value, at, elements.case.unknown(terms * low, terms * high))
    for other in elements.reads():
        if other.value is not value or with_axis(other.at, axis, 0) != with_axis(at, axis, 0):
            continue
        distance = at[axis] - other.at[axis]
        if distance in (1, -1):
            term = elements.input(value, 0, at if distance == 1 else other.at)
            _assume_between(elements.case, (total.element - other.element) * distance, term, term)
        else:
            growth = (elements.case, total.element - other.element, distance, low, high)
            elements.defer(partial(_assume_bounded, *growth), _BOUND_COST)
            elements.defer(partial(_assume_growth, *growth), _ORDER_COST)
    return total.element


def read_step(elements: Elements, value: ir.Value, at: Index) -> None:
    """Read a running sum on both sides of its term at `at`, which ties that term to all other sums of the row."""
    op = elements.op(value)
    if _is_plain_running_sum(op):
        axis = op.axis(op.values(1)[0])
        elements.read(value, with_axis(at, axis, at[axis] - 1))
        elements.read(value, at)


def _assume_bounded(case: Case, growth: Dim, distance: Dim, low: int, high: int) -> None:
    """As much of `_assume_growth` as follows without splitting the case."""
    least, most = case.bounds(distance)
    if least >= 0 or most <= 0:
        _assume_growth(case, growth, distance, low, high)
    elif low >= 0 and math.isfinite(least) and math.isfinite(most):
        _assume_between(case, growth, int(least) * high, int(most) * high)


def _assume_growth(case: Case, growth: Dim, distance: Dim, low: int, high: int) -> None:
    """Over `distance` terms between `low` and `high`, a sum grows by `growth`."""
    if case.is_nonnegative(distance):
        _assume_between(case, growth, distance * low, distance * high)
    else:
        _assume_between(case, growth, distance * high, distance * low)


def _assume_between(case: Case, number: Dim, low: Dim, high: Dim) -> None:
    case.assume(number - low)
    case.assume(high - number)


def deferred_extreme(elements: Elements, value: ir.Value, at: Index) -> Element:
    """An integer minimum or maximum, whose row is read only if a claim needs it."""
    dtype = elements.dtype(value)
    extreme = elements.case.unknown(int(dtype.min), int(dtype.max))

    def assume_row() -> None:
        element = reduction_rules.RULES[op_name(elements.op(value).node)](elements, value, at)
        _assume_between(elements.case, extreme, element, element)

    elements.defer(assume_row, _EXTREME_COST)
    return extreme


def _pad(elements: Elements, value: ir.Value, at: Index) -> Element:
    """A zero before a running sum is its empty sum, which saves a case."""
    op = elements.op(value)
    analysis = elements.subject.analysis
    source = operands(op.node)[0].producer()
    is_zero = op.attr("mode", "constant") == "constant"
    is_zero = is_zero and (not op.has(2) or fill_of(analysis, operands(op.node)[2]) == 0)
    if is_zero and source is not None and _is_plain_running_sum(running := analysis.op(source)):
        axis = running.axis(running.values(1)[0])
        if list(pad_amounts(op)) == [(int(each == axis), 0) for each in range(len(at))]:
            return elements.input(value, 0, with_axis(at, axis, at[axis] - 1))
    return indexing_rules.RULES["Pad"](elements, value, at)


RULES: dict[str, Rule] = {"CumSum": _running_sum, "Pad": _pad, "ReduceSum": _count}
