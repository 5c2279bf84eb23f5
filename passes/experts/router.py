"""What is known of the weights that a router gives its picks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.axes import Place, earliest_whole, extent, holds, input_of
from passes.experts.elements import Elements
from passes.experts.gates import runs_over_slots
from passes.experts.lists import Lists
from passes.experts.mixture import Mixture, Scaling
from passes.experts.products import reduced
from passes.padding.routing.lists import fill_of
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS

_NEVER_NEGATIVE = ("Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")
# An op's result is not negative if none of these inputs is. None stands for all.
_KEEPS_SIGN: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys((*VIEWS, "Cast", "GatherElements", "GatherND", "ReduceMax", "ReduceSum", "TopK"), (0,)),
    **dict.fromkeys(("Add", "Concat", "Div", "Min", "Mul", "Sum")),
    "ScatterElements": (0, 2),
    "Where": (1, 2),
}
_MAX_DEPTH = 16


class Softmax(NamedTuple):
    """A router that is the op's own: the picks are the largest logits, and the weights their softmax."""

    logits: Place  # at the choice's token and expert
    normalizes: bool


def softmax_router(lists: Lists, mixture: Mixture) -> Softmax | None:
    """The logits must have the model's type: rounding wider ones would change the picks."""
    choice = mixture.choice
    shared = mixture.shared
    elements = Elements(lists)
    op = lists.analysis.op(choice.node)
    takes_largest = op.attr("largest", 1) and not op.attr("select_last_index", 0)
    if not takes_largest or len(shared.weighting.factors) != 1 or shared.input_scaling != Scaling():
        return None
    found = _softmax_of_picks(elements, shared.weighting.factors[0])
    scores = _scores(elements)
    for logits in (_before_softmax(elements, scores, choice.expert), scores):
        if found is not None and logits is not None and elements.source(logits) == elements.source(found.logits):
            typed = [
                place for place in elements.chain(logits) if lists.analysis.facts[place.value].dtype == shared.dtype
            ]
            whole = earliest_whole(lists.analysis, typed, [choice.token, choice.expert])
            if whole is not None and all(holds(dtype, shared.dtype) for dtype in elements.types):
                return Softmax(whole, found.normalizes)
    return None


def _scores(elements: Elements) -> Place:
    choice = elements.choice
    return Place(choice.scores, (*expr.unravel(choice.token, choice.token_shape), choice.expert))


def _softmax_of_picks(elements: Elements, weight: Place) -> Softmax | None:
    """The logits of which `weight` is the softmax, over all experts or over the picked ones."""
    choice = elements.choice
    if (before := _before_softmax(elements, weight, choice.slot)) is not None:
        logits = _of_pick(elements, before, choice.slot)
        return None if logits is None else Softmax(logits, normalizes=True)
    share = _share_of_sum(elements, weight)
    probability = _of_pick(elements, share or weight, choice.slot)
    logits = None if probability is None else _before_softmax(elements, probability, choice.expert)
    return None if logits is None else Softmax(logits, normalizes=share is not None)


def _of_pick(elements: Elements, place: Place, slot: Dim) -> Place | None:
    """If `place` is the entry, for the pick in `slot`, of a tensor over all experts: that tensor at `choice.expert`."""
    choice = elements.choice
    place = elements.source(place)
    pair = choice.token * choice.slots + slot
    if choice.node.op_type == "TopK" and place.value is choice.node.outputs[0]:
        is_own = expr.ravel(place.at, elements.analysis.shape(place.value)) == pair
        return _scores(elements) if is_own else None
    place = place.where(elements.pick(pair), choice.expert)
    return place if expr.mentions(place.at, choice.expert) else None


def _before_softmax(elements: Elements, place: Place, variable: Dim) -> Place | None:
    """The operand of a Softmax that runs along `variable`, and along nothing else."""
    place = elements.source(place)
    if place.op != "Softmax":
        return None
    op = elements.analysis.op(place.node)
    axis = op.axis(op.attr("axis", -1 if op.opset >= 13 else 1))
    others = (*place.at[:axis], *place.at[axis + 1 :])
    is_one_axis = op.opset >= 13 or axis == len(place.at) - 1
    is_along = place.at[axis] == variable and op.shape()[axis] == extent(variable)
    if not is_one_axis or not is_along or expr.mentions(others, elements.choice.slot, elements.choice.expert):
        return None
    return elements.operand(place, 0)


def _share_of_sum(elements: Elements, place: Place) -> Place | None:
    """The `v` of `v / sum(v)`, where the sum runs over the slots."""
    choice = elements.choice
    place = elements.source(place)
    if place.op != "Div" or (total := elements.source(elements.operand(place, 1))).op != "ReduceSum":
        return None
    inner = reduced(elements, total)
    slot = inner.summed[0] if inner.summed else 0
    if not runs_over_slots(elements, inner.summed, slot) or expr.mentions(total.at, choice.slot, choice.expert):
        return None
    share = elements.operand(place, 0)
    if expr.mentions(share.at, choice.expert):
        return None
    return share if elements.source(inner.factors[0].where(slot, choice.slot)) == elements.source(share) else None


def sums_to_one(lists: Lists, factors: tuple[Place, ...]) -> bool:
    """Whether a token's weights do."""
    elements = Elements(lists)
    if len(factors) != 1:
        return False
    return bool(_share_of_sum(elements, factors[0]) or _before_softmax(elements, factors[0], lists.choice.slot))


def is_never_negative(analysis: Analysis, value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    fact = analysis.facts[value]
    node = value.producer()
    if fact.dtype == ir.DataType.BOOL:
        return True
    if fact.constant is not None:
        return bool((fact.constant.astype(np.float64) >= 0).all())
    if node is None or not depth or fact.dtype is None or not fact.dtype.is_floating_point():
        return False
    name = op_name(node)
    if name in _NEVER_NEGATIVE:
        return True
    if name == "ConstantOfShape":
        return (fill_of(analysis, value) or 0) >= 0

    def holds_for(slot: int) -> bool:
        return analysis.op(node).has(slot) and is_never_negative(analysis, input_of(node, slot), depth - 1)

    if name == "Max":
        return any(map(holds_for, range(len(node.inputs))))
    if name == "Clip":
        return (holds_for(0) or holds_for(1)) and (holds_for(2) or not analysis.op(node).has(2))
    return name in _KEEPS_SIGN and all(map(holds_for, _KEEPS_SIGN[name] or range(len(node.inputs))))
