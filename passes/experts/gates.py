"""Factors that are 0 unless the token picked a certain expert. They make a sum over experts one over picks."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from passes.axes import Place, extent, input_of
from passes.experts.choice import Unreadable
from passes.experts.elements import Elements, Hit
from passes.experts.products import Product, has_bias, multiplied_out, reduced, summed_once
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis


class Guard(NamedTuple):
    """The token picked `expert`: in `slot`, or else in any."""

    expert: Dim
    slot: Dim | None = None


class Scattered(NamedTuple):
    """An element that is `update` if the guard holds for one slot, and otherwise `fill`."""

    guard: Guard
    update: Place
    fill: float


def indicated(elements: Elements, place: Place) -> Guard | None:
    """The guard, if an element is 1 where that holds and 0 elsewhere."""
    place = elements.source(place)
    try:
        if place.op in ("Equal", "OneHot"):
            return _compared(elements, place)
    except Unreadable:
        return None
    if place.op == "Cast" or (place.op == "Greater" and elements.number(elements.operand(place, 1)) == 0):
        return indicated(elements, elements.operand(place, 0))
    if place.op == "Not" and (test := elements.source(elements.operand(place, 0))).op == "Equal":
        is_zero_test = elements.number(elements.operand(test, 1)) == 0
        return indicated(elements, elements.operand(test, 0)) if is_zero_test else None
    if place.op in ("ReduceMax", "ReduceSum"):  # a token's picks are distinct, so at most one slot counts
        inner = reduced(elements, place)
        guard = indicated(elements, inner.factors[0])
        return Guard(guard.expert) if guard and runs_over_slots(elements, inner.summed, guard.slot) else None
    found = _scattered(elements, place)
    return Guard(found.guard.expert) if found and (found.fill, elements.number(found.update)) == (0, 1) else None


def runs_over_slots(elements: Elements, summed: list[Dim], slot: Dim | None) -> bool:
    """Whether a sum has one term for each slot, and no other."""
    slots = elements.choice.slots
    return slot is not None and extent(slot) == slots and summed == ([slot] if slots > 1 else [])


def _compared(elements: Elements, place: Place) -> Guard | None:
    if place.op == "Equal":
        left, right = (elements.integer(elements.operand(place, slot)) for slot in (0, 1))
    else:
        op = elements.analysis.op(place.node)
        values = op.fact(2).constant
        if values is None or values.tolist() != [0, 1]:
            return None
        axis = op.axis(op.attr("axis", -1), len(place.at))
        left = elements.integer(Place(input_of(place.node, 0), (*place.at[:axis], *place.at[axis + 1 :])))
        right = place.at[axis]
    for pick, expert in ((left, right), (right, left)):
        if pick in elements.picked and expert not in elements.picked:
            return Guard(expert, elements.picked[pick])
    return None


def _scattered(elements: Elements, place: Place) -> Scattered | None:
    """A ScatterElements of one number for each pick into a constant."""
    if place.op != "ScatterElements":
        return None
    op = elements.analysis.op(place.node)
    axis = op.axis(op.attr("axis", 0))
    fill = elements.number(Place(input_of(place.node, 0), place.at))
    shape = with_axis(op.shape(), axis, elements.choice.slots)
    reduction = op.attr("reduction", "none")
    if fill is None or op.shape(1) != shape or (reduction != "none" and (reduction, fill) != ("add", 0)):
        return None
    slot = elements.variable(elements.choice.slots)
    at = with_axis(place.at, axis, slot)
    try:
        pick = elements.integer(Place(input_of(place.node, 1), at))
    except Unreadable:
        return None
    if elements.picked.get(pick) != slot:
        return None
    return Scattered(Guard(place.at[axis], slot), Place(input_of(place.node, 2), at), fill)


def when_unpicked(elements: Elements, place: Place) -> tuple[Dim, float] | None:
    """An expert, and what the element is unless the token picked that."""
    place = elements.source(place)
    if (guard := indicated(elements, place)) is not None:
        return guard.expert, 0.0
    if (scattered := _scattered(elements, place)) is not None:
        return scattered.guard.expert, scattered.fill
    if place.op == "Where":
        test = elements.source(elements.operand(place, 0))
        guard = indicated(elements, test)
        other = 2
        if guard is None and test.op == "Not":
            guard = indicated(elements, elements.operand(test, 0))
            other = 1
        number = elements.number(elements.operand(place, other))
        return None if guard is None or number is None else (guard.expert, number)
    vanishes_at = {"Div": 0.0, "Exp": -math.inf, "Mul": 0.0, "Sigmoid": -math.inf, "Softmax": -math.inf}
    if place.op in vanishes_at:
        for slot in (0, 1) if place.op == "Mul" else (0,):
            found = when_unpicked(elements, elements.operand(place, slot))
            if found is not None and found[1] == vanishes_at[place.op]:
                return found[0], 0.0
    return None


def without_gates(elements: Elements, factors: list[Place]) -> tuple[Product, list[Guard]]:
    """The product of `factors` where all guards hold. Elsewhere it is 0."""
    product = Product()
    guards = []
    pending = list(factors)
    while pending:
        parts = multiplied_out(elements, pending.pop(0))
        product.scale *= parts.scale
        for factor in parts.factors:
            source = elements.source(factor)
            if (guard := indicated(elements, source)) is not None:
                guards.append(guard)
            elif (found := _scattered(elements, source)) is not None and found.fill == 0:
                guards.append(found.guard)
                product.summed += [found.guard.slot] if found.guard.slot else []
                pending.append(found.update)
            elif (spread := _sum_over_slots(elements, source)) is not None:
                product.summed += spread.summed
                product.scale *= spread.scale
                pending += spread.factors
            else:
                product.factors.append(factor)
                guards += zero_guards(elements, [source])
    return product, guards


def zero_guards(elements: Elements, factors: list[Place]) -> list[Guard]:
    """The guards without which one of `factors` is 0."""
    found = (when_unpicked(elements, factor) for factor in factors)
    return [Guard(each[0]) for each in found if each is not None and each[1] == 0]


def _sum_over_slots(elements: Elements, place: Place) -> Product | None:
    """A sum such as `(one_hot(picks) * weights).sum(slot)`."""
    once = None if has_bias(elements, place) else summed_once(elements, place)
    if once is None:
        return None
    factors = [each for factor in once.factors for each in multiplied_out(elements, factor).factors]
    guards = [indicated(elements, factor) for factor in factors]
    return once if any(guard and runs_over_slots(elements, once.summed, guard.slot) for guard in guards) else None


def length_of_hits(elements: Elements, hit: Hit) -> int | None:
    """If a NonZero lists the experts that any token picked, and a Split takes only one length of it: that length."""
    choice = elements.choice
    expert = elements.variable(choice.experts)
    (listed,) = elements.analysis.op(hit.node).shape()
    if not isinstance(listed, int) or listed < choice.experts:
        return None
    test = elements.source(Place(input_of(hit.node, 0), (expert,)))
    if test.op == "Cast" and elements.analysis.facts[test.value].dtype == ir.DataType.BOOL:
        test = elements.source(elements.operand(test, 0))
    if test.op == "Greater" and elements.number(elements.operand(test, 1)) == 0:
        test = elements.source(elements.operand(test, 0))
    if test.op != "ReduceSum" or elements.analysis.facts[test.value].dtype != ir.DataType.INT64:
        return None
    count = reduced(elements, test)
    for token in [variable for variable in count.summed if extent(variable) == choice.tokens]:
        guard = indicated(elements, count.factors[0].where(token, choice.token))
        others = [variable for variable in count.summed if variable != token]
        if guard and guard.expert == expert and runs_over_slots(elements, others, guard.slot):
            return elements.splits.get(elements.analysis.shape(hit.node.outputs[0])[1])
    return None
