"""Find which outputs of a model feed which of its inputs at the next step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

import onnx_ir as ir

from runtime.graph.facts import op_name
from runtime.graph.inference import Analysis
from runtime.graph.walk import ancestors, operands, subgraphs
from runtime.ops import dsa, gqa

# For each attention op, the input that holds the past keys. The past values follow.
PAST_SLOTS = {gqa.OP_TYPE: gqa.Slot.PAST_KEY, dsa.OP_TYPE: dsa.Slot.PAST_KEY, "Attention": 4, "MultiHeadAttention": 6}
_QUANTIZED = (ir.DataType.INT8, ir.DataType.UINT8)
_MAX_DISTANCE = 4096  # values between a state's output and its input
_SURE_DISTANCE = 8  # an input this near has no rival
_DISTANCE_STEP = 4  # among inputs that are about as near, the names decide


class _Candidate(NamedTuple):
    """The best one sorts first."""

    distance: int
    name_difference: float
    past: str
    present: str


def pair_state(analysis: Analysis, inputs: Sequence[ir.Value], taken: Collection[str]) -> dict[str, str]:
    """Each output is the next value of the nearest input that it is computed from and whose shape it can have.

    The outputs that are named in `taken` already have an input.
    """
    possible = {value for value in inputs if _may_be_state(analysis, value)}
    outputs = [value for value in analysis.model.graph.outputs if value.name not in taken]
    pairs: dict[str, str] = {}
    for candidate in sorted(each for present in outputs for each in _candidates(analysis, present, possible)):
        if candidate.past not in pairs and candidate.present not in pairs.values():
            pairs[candidate.past] = candidate.present
    return pairs


def _may_be_state(analysis: Analysis, value: ir.Value) -> bool:
    fact = analysis.facts[value]
    if fact.shape in ((), (1,)):  # a counter, such as of the tokens so far
        return True
    return fact.dtype is not None and (fact.dtype.is_floating_point() or fact.dtype in _QUANTIZED)


def _candidates(analysis: Analysis, present: ir.Value, possible: set[ir.Value]) -> Iterator[_Candidate]:
    """The nearest two."""
    nearby = enumerate(islice(ancestors(present, _carried_from), _MAX_DISTANCE))
    fitting = (
        (distance, past) for distance, past in nearby if past in possible and _may_follow(analysis, past, present)
    )
    for distance, past in islice(fitting, 2):
        likeness = SequenceMatcher(None, past.name or "", present.name or "").ratio()
        yield _Candidate(distance // _DISTANCE_STEP, -likeness, past.name or "", present.name or "")
        if distance < _SURE_DISTANCE:
            return


def _carried_from(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    slot = value.index() or 0
    if node is None or node.op_type in ("Shape", "Size"):
        return []
    if op_name(node) == "If":
        return [branch.outputs[slot] for branch in subgraphs(node)]
    if node.op_type in PAST_SLOTS and slot in (1, 2):
        past_slot = PAST_SLOTS[node.op_type] + slot - 1
        return [past for past in node.inputs[past_slot : past_slot + 1] if past is not None]
    return operands(node)


def _may_follow(analysis: Analysis, past: ir.Value, present: ir.Value) -> bool:
    old = analysis.facts[past]
    new = analysis.facts[present]
    if old.dtype != new.dtype or old.shape is None:
        return False
    if new.shape is None:
        return True
    if len(old.shape) != len(new.shape):
        return False
    return all(a == b for a, b in zip(old.shape, new.shape, strict=True) if isinstance(a, int) and isinstance(b, int))
