"""How a proof reads the ops that pick elements of a row, or mark the picked ones.

"Some pick is this key" is read at a fresh unknown slot. "No pick is this key" is assumed of the slots in the hints,
which are all but the last: that is a key. Both are deferred, since most claims hold whatever was picked.
"""

from __future__ import annotations

import math
from functools import partial

import onnx_ir as ir

from passes.proof import arithmetic_rules
from passes.proof.cases import Case, Impossible
from passes.proof.elements import Element, Elements, Read, Rule
from passes.proof.indexing_rules import wrapped
from passes.proof.reals import Real
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import with_axis
from runtime.graph.walk import operands

_RANK_COST = 2
_DISTINCT_COST = 4


def fill_of(analysis: Analysis, value: ir.Value) -> float | None:
    """The one number that all of a tensor holds."""
    while analysis.facts[value].view is not None and (view := value.producer()) is not None:
        value = operands(view)[0]
    node = value.producer()
    if node is not None and op_name(node) == "ConstantOfShape":
        fill = analysis.op(node).attr("value")
        return 0.0 if fill is None else float(fill.numpy().item())
    array = analysis.facts[value].constant
    if array is None or array.size == 0 or (array != array.flat[0]).any():
        return None
    return float(array.flat[0])


def repeated(elements: Elements, number: float, times: Dim, dtype: ir.DataType) -> Element:
    """A sum of equal terms. Raises `Unknown` unless they are whole numbers, which add up without rounding."""
    if dtype == ir.DataType.BOOL or not math.isfinite(number) or not number.is_integer():
        raise Unknown
    return arithmetic_rules.converted(elements.case, times * int(number), ir.DataType.INT64, dtype)


def best_slot(analysis: Analysis, top_k: Op) -> Dim:
    """Where a TopK puts its best pick. If it does not sort, this stands for that slot of the first row read at it."""
    if top_k.attr("sorted", 1):
        return 0
    picks = top_k.node.outputs[1]
    return expr.index(f"best of {picks.name}", analysis.shape(picks)[top_k_axis(top_k)])


def top_k_axis(top_k: Op) -> int:
    return top_k.axis(top_k.attr("axis", -1))


def _top_k(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    axis = top_k_axis(op)
    picks = op.node.outputs[1]
    if value is not picks:
        return elements.input(value, 0, with_axis(at, axis, elements.read(picks, at)))
    pick = Read(picks, at, elements.case.unknown_index(op.shape()[axis]))
    earlier = [read for read in elements.reads() if read.value is picks]
    for other in earlier:
        elements.defer(partial(_assume_distinct, elements.case, pick, other, axis), _DISTINCT_COST)
    is_taken = at[axis] != 0 and any(other.at[axis] == at[axis] for other in earlier)
    if (
        at[axis] == best_slot(elements.subject.analysis, op)
        and not is_taken
        and not expr.mentions(with_axis(at, axis, 0), at[axis])
    ):
        elements.defer(partial(_assume_best, elements, pick, axis), _RANK_COST)
    return pick.element


def _assume_distinct(case: Case, first: Read, second: Read, axis: int) -> None:
    """Two picks of one row are equal exactly if their slots are."""
    if with_axis(first.at, axis, 0) != with_axis(second.at, axis, 0):
        return
    if case.are_equal(first.at[axis], second.at[axis]) != case.are_equal(first.element, second.element):
        raise Impossible


def _assume_best(elements: Elements, pick: Read, axis: int) -> None:
    """Neither the element at the last hint nor another pick beats the best one."""
    op = elements.op(pick.value)
    row = with_axis(pick.at, axis, 0)
    picks = [read for read in elements.reads() if read.value is pick.value]
    rivals = [*(read.element for read in picks if with_axis(read.at, axis, 0) == row), *elements.hints[-1:]]
    best = elements.input(pick.value, 0, with_axis(row, axis, pick.element))
    for position in rivals:
        if elements.case.is_index(position, op.shape()[axis]):
            rival = elements.input(pick.value, 0, with_axis(row, axis, position))
            lower, higher = (best, rival) if op.attr("largest", 1) else (rival, best)
            if _is_known_less(elements.case, lower, higher):
                raise Impossible


def _is_known_less(case: Case, a: Element, b: Element) -> bool:
    """Makes no first guess about two floats, after which the case could give no counterexample."""
    if isinstance(a, Real) and not case.has_guessed:
        return a.high < b.low and not (a.may_be_nan or b.may_be_nan)
    return arithmetic_rules.is_less(case, a, b)


def _one_hot(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    if not op.dtype(0).is_integer():
        raise Unknown
    axis = op.axis(op.attr("axis", -1), len(at))
    index = elements.input(value, 0, (*at[:axis], *at[axis + 1 :]))
    if not elements.case.is_nonnegative(index):
        index = index + elements.shape(value)[axis]
    return elements.input(value, 2, (int(elements.case.are_equal(index, at[axis])),))


def _scatter_elements(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    case = elements.case
    axis = op.axis(op.attr("axis", 0))
    slots = op.shape(1)[axis]
    if not all(map(case.is_index, with_axis(at, axis, 0), op.shape(1))):
        return elements.input(value, 0, at)

    def lands_here(slot: Dim) -> bool:
        index = elements.input(value, 1, with_axis(at, axis, slot))
        return case.are_equal(wrapped(elements, index, op.shape()[axis]), at[axis])

    def assume_landing(slot: Dim) -> None:
        if not lands_here(slot):
            raise Impossible

    def assume_none_lands() -> None:
        if any(case.is_index(hint, slots) and lands_here(hint) for hint in elements.hints[:-1]):
            raise Impossible

    def assume_second_landing() -> None:
        if case.is_nonnegative(count - 2):
            other = case.unknown_index(slots)
            case.assume(other - slot - 1)
            assume_landing(other)

    count = case.unknown(0, slots)
    if not case.is_nonnegative(count - 1):
        elements.defer(assume_none_lands)
        return elements.input(value, 0, at)
    slot = case.unknown_index(slots)
    elements.defer(partial(assume_landing, slot))
    if op.attr("reduction", "none") == "add":
        elements.defer(assume_second_landing)
    return _updated(elements, value, at, with_axis(at, axis, slot), count)


def _updated(elements: Elements, value: ir.Value, at: Index, update_at: Index, count: Dim) -> Element:
    """An element on which `count` updates land. The one at `update_at` is that which prevails."""
    op = elements.op(value)
    dtype = elements.dtype(value)
    reduction = op.attr("reduction", "none")
    if reduction == "none":
        return elements.input(value, 2, update_at)
    before = elements.input(value, 0, at)
    if reduction in ("max", "min") and dtype != ir.DataType.BOOL:
        update = elements.input(value, 2, update_at)
        return arithmetic_rules.combined(elements.case, reduction.capitalize(), [before, update], dtype)
    fill = fill_of(elements.subject.analysis, operands(op.node)[2])
    if reduction != "add" or fill is None or (isinstance(before, Real) and before.integer is None):
        raise Unknown
    return arithmetic_rules.combined(elements.case, "Add", [before, repeated(elements, fill, count, dtype)], dtype)


RULES: dict[str, Rule] = {"OneHot": _one_hot, "ScatterElements": _scatter_elements, "TopK": _top_k}
