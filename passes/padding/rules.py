"""Which elements of its inputs an op reads. Most rules are those of the proof of independence.

There, `Tokens` stands for all tokens up to a slot, and here for that one token. The rules that rely on the difference
are replaced.
"""

from __future__ import annotations

from runtime.graph.expr import Dim
from runtime.graph.views import broadcast_index, with_axis
from runtime.ops.independence import arithmetic_rules, fused_rules, indexing_rules
from runtime.ops.independence.dependence import Dependences, Tokens
from runtime.ops.independence.flow import Reader, Rule
from runtime.ops.independence.formulas import unreduced_index


def slot_of(token: Tokens) -> Dim:
    assert token.slot is not None
    return token.slot


def _reduce(read: Reader) -> list[Dependences]:
    axes = read.op.reduced_axes()
    return [read.across(0, unreduced_index(read, axes), axes)]


def _along_axis(read: Reader) -> list[Dependences]:
    """Before opset 13, the Softmax family takes all axes from `axis` on as one."""
    at = read.output_index()
    if read.op.opset >= 13 or read.op.node.op_type == "LpNormalization":
        return [read.across(0, at, [read.op.axis(read.op.attr("axis", -1))])]
    return [read.across(0, at, range(read.op.axis(read.op.attr("axis", 1)), len(at)))]


def _cumulative_sum(read: Reader) -> list[Dependences]:
    return [read.across(0, read.output_index(), [read.op.axis(read.op.values(1)[0])])]


def _matmul(read: Reader) -> list[Dependences]:
    at = read.output_index()
    shape = read.output_shape()
    left = read.op.shape(0)
    right = read.op.shape(1)
    rows = len(left[-2:-1])  # a vector has none
    outer = len(shape) - rows - len(right[-2:-1])
    left_at = (*broadcast_index(at[:outer], shape[:outer], left[:-2]), *at[outer : outer + rows], 0)
    right_at = (*broadcast_index(at[:outer], shape[:outer], right[:-2]), 0, *at[outer + rows :])
    return [read.across(0, left_at, [len(left) - 1]) + read.across(1, right_at, [max(len(right) - 2, 0)])]


def _concat(read: Reader) -> list[Dependences]:
    """A part of length 1 has no index of its own. Where it continues the tokens before it, theirs covers it."""
    at = read.output_index()
    axis = read.op.axis(read.op.required("axis"), len(at))
    found: Dependences = ()
    position = at[axis]
    for slot in read.slots():
        shape = read.op.shape(slot)
        for each in () if 0 in shape else read.element(slot, with_axis(at, axis, position)):
            if isinstance(each, Tokens) and (
                shape[axis] != 1 or Tokens(each.row, slot_of(each) + position) not in found
            ):
                found += (each,)
        position = position - shape[axis]
    return [found]


def _convolution(read: Reader) -> list[Dependences]:
    at = read.output_index()
    weights = [each for slot in read.slots(1) for each in read.whole(slot)]
    return [(*read.across(0, at, range(1, len(at))), *weights)]


RULES: dict[str, Rule] = {
    **arithmetic_rules.RULES,
    **indexing_rules.RULES,
    **{name: rule for name, rule in fused_rules.RULES.items() if name.endswith("RotaryEmbedding")},
    **{name: _reduce for name in arithmetic_rules.RULES if name.startswith("Reduce")},
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax"), _along_axis),
    "Concat": _concat,
    "Conv": _convolution,
    "CumSum": _cumulative_sum,
    "MatMul": _matmul,
}
