"""Which elements of its inputs an op reads. Most rules are those of the proof of independence.

There, `Tokens` stands for all tokens up to a slot, and here for that one token. The rules that rely on the difference
are replaced.
"""

from __future__ import annotations

from itertools import chain

from passes.padding.marks import slot_of
from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.rules import swapped
from runtime.graph.views import broadcast_index, reshaped, with_axis
from runtime.ops.independence import arithmetic_rules, fused_rules, indexing_rules
from runtime.ops.independence.dependence import Dependences, Tokens
from runtime.ops.independence.flow import Reader, Rule
from runtime.ops.independence.formulas import unreduced_index

_ROUTER_SLOTS = (1, 14)  # of MoE and QMoE: the inputs that have a row for each token


def reads_of(read: Reader, slot: int) -> Dependences:
    """What an element of the output in `slot` reads."""
    view = read.step.analysis.facts[read.op.node.outputs[slot]].view
    if view is not None:
        return read.element(0, view(read.output_index(slot)))
    name = op_name(read.op.node)
    if name not in RULES:
        raise Unknown
    by_output = RULES[name](read)
    return by_output[min(slot, len(by_output) - 1)]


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
    """Also FusedMatMul, which may transpose either matrix."""
    at = read.output_index()
    shape = read.output_shape()
    left = read.op.shape(0)
    right = read.op.shape(1)
    if read.op.attr("transBatchA", 0) or read.op.attr("transBatchB", 0):
        raise Unknown
    flip_left = len(left) > 1 and read.op.attr("transA", 0)
    flip_right = len(right) > 1 and read.op.attr("transB", 0)
    rows = len(left[-2:-1])  # a vector has none
    outer = len(shape) - rows - len(right[-2:-1])
    left_at = (*broadcast_index(at[:outer], shape[:outer], left[:-2]), *at[outer : outer + rows], 0)
    right_at = (*broadcast_index(at[:outer], shape[:outer], right[:-2]), 0, *at[outer + rows :])
    left_axis = len(left) - (2 if flip_left else 1)
    right_axis = max(len(right) - (1 if flip_right else 2), 0)
    of_left = read.across(0, swapped(left_at, flip_left), [left_axis])
    return [of_left + read.across(1, swapped(right_at, flip_right), [right_axis])]


def _scaled_matmul(read: Reader) -> list[Dependences]:
    """The inputs after the matrices are scales, zero points or a bias."""
    return [_matmul(read)[0] + tuple(chain.from_iterable(map(read.whole, read.slots(2))))]


def _einsum(read: Reader) -> list[Dependences]:
    inputs, arrow, output = read.op.required("equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." + "".join(once)
    at = read.output_index()
    shape = read.output_shape()
    kept = {label: axis for axis, label in enumerate(_labels(output, len(at)))}
    found: Dependences = ()
    for slot, term in enumerate(inputs.split(",")):
        source = read.op.shape(slot)
        labels = _labels(term, len(source))
        positions = [at[kept[label]] if label in kept else 0 for label in labels]
        extents = [shape[kept[label]] if label in kept else dim for label, dim in zip(labels, source, strict=True)]
        summed = [axis for axis, label in enumerate(labels) if label not in kept]
        found += read.across(slot, broadcast_index(tuple(positions), tuple(extents), source), summed)
    return [found]


def _labels(term: str, rank: int) -> list[str]:
    """One for each axis. Those of an ellipsis are numbered from its end, as they are broadcast."""
    before, _, after = term.partition("...")
    return [*before, *map(str, reversed(range(rank - len(before) - len(after)))), *after]


def _experts(read: Reader) -> list[Dependences]:
    """Each token goes through the experts that its own row of the router's scores names."""
    at = read.output_index()
    found = read.across(0, at, [len(at) - 1])
    for slot in read.slots(1):
        if slot in _ROUTER_SLOTS:
            row = reshaped(at[:-1], read.output_shape()[:-1], read.op.shape(slot)[:-1])
            found += read.across(slot, (*row, 0), [len(row)])
        else:
            found += read.whole(slot)
    return [found]


def _by_row(read: Reader) -> list[Dependences]:
    """Each row of each output comes from that row of the first input, and from weights."""
    weights = tuple(chain.from_iterable(map(read.whole, read.slots(1))))
    indices = [read.output_index(slot) for slot, value in enumerate(read.op.node.outputs) if value.name]
    if len(indices) != len(read.op.node.outputs):
        raise Unknown
    return [read.across(0, at, [len(at) - 1]) + weights for at in indices]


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
    "Einsum": _einsum,
    "MatMul": _matmul,
    "MatMulInteger": _scaled_matmul,
    f"{MICROSOFT}.BiasAdd": arithmetic_rules.RULES["Add"],
    f"{MICROSOFT}.BiasSplitGelu": _by_row,
    f"{MICROSOFT}.DequantizeLinear": arithmetic_rules.RULES["DequantizeLinear"],
    f"{MICROSOFT}.FusedGemm": arithmetic_rules.RULES["Gemm"],
    f"{MICROSOFT}.FusedMatMul": _matmul,
    f"{MICROSOFT}.GemmFastGelu": _scaled_matmul,
    f"{MICROSOFT}.MatMulBnb4": _by_row,
    f"{MICROSOFT}.MatMulIntegerToFloat": _scaled_matmul,
    f"{MICROSOFT}.MoE": _experts,
    f"{MICROSOFT}.MoEGroupRouter": _by_row,
    f"{MICROSOFT}.QMoE": _experts,
    f"{MICROSOFT}.QuantizeLinear": arithmetic_rules.RULES["QuantizeLinear"],
}
