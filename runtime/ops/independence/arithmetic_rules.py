"""The dependences of elementwise ops, reductions, norms and matmuls."""

from __future__ import annotations

from itertools import chain

from runtime.graph import expr
from runtime.graph.expr import Call, Dim
from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from runtime.graph.rules import swapped
from runtime.graph.views import broadcast_index
from runtime.graph.walk import operands
from runtime.ops.independence.causal import causal_keys
from runtime.ops.independence.dependence import Claim, Dependences, Obstacle, Tokens, own_index, varies_with
from runtime.ops.independence.flow import Reader, Rule
from runtime.ops.independence.formulas import operand_formulas, unreduced_index

_OTHER_ELEMENTWISE = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"),
    *("BitShift", "BitwiseNot"),
    *("Celu", "HardSwish", "Mish", "PRelu", "Selu", "Shrink", "Softsign", "ThresholdedRelu"),
    *("Cast", "Clip", "Mean", "Sum"),
    *(f"{MICROSOFT}.{name}" for name in ("BiasGelu", "FastGelu", "Gelu", "LinearAttentionGate", "QuickGelu")),
)
_OTHER_REDUCTIONS = ("ReduceLogSum", "ReduceLogSumExp")
# For each comparison of `a` with `b`, the offsets `c` such that the signs of `a - b + c` decide it.
_COMPARISONS = {"GreaterOrEqual": (0,), "Less": (0,), "Greater": (-1,), "LessOrEqual": (-1,), "Equal": (0, -1)}


def _operand(read: Reader, slot: int) -> Dependences:
    return read.element(slot, read.broadcast(slot, read.output_index(), read.output_shape()))


def _whole_inputs(read: Reader, start: int) -> Dependences:
    """Those of all inputs from slot `start`, which are usually weights."""
    return tuple(chain.from_iterable(map(read.whole, read.slots(start))))


def _elementwise(read: Reader) -> list[Dependences]:
    return [tuple(chain.from_iterable(_operand(read, slot) for slot in read.slots()))]


def _cast_like(read: Reader) -> list[Dependences]:
    return [_operand(read, 0)]


def _first_elementwise(read: Reader) -> list[Dependences]:
    return [_operand(read, 0) + _whole_inputs(read, 1)]


def _comparison(read: Reader) -> list[Dependences]:
    formulas = operand_formulas(read)
    if formulas is None:
        return _elementwise(read)
    left, right = formulas
    return [read.signs(*(left - right + offset for offset in _COMPARISONS[read.op.node.op_type]))]


def _reduce(read: Reader) -> list[Dependences]:
    axes = read.op.reduced_axes()
    at = unreduced_index(read, axes)
    if len(axes) == 1 and (keys := causal_keys(read, at, axes[0])):
        return [keys.across(0, at, axes[0])]
    if read.op.node.op_type in ("ReduceMax", "ReduceMin"):
        axes = [axis for axis in axes if not _repeats(read, axis)]
    return [read.reduced(0, at, axes)]


def _repeats(read: Reader, axis: int) -> bool:
    """Whether the first input has at least one element along this axis, and all of them are the same."""
    shape = read.op.shape()
    if isinstance(shape[axis], int) or not expr.nonnegative(shape[axis] - 1):
        return False
    at = own_index(shape)
    return not varies_with(read.element(0, at), at[axis])


def _arg_reduce(read: Reader) -> list[Dependences]:
    axes = [read.op.axis(read.op.attr("axis", 0))]
    return [read.reduced(0, unreduced_index(read, axes), axes)]


def _along_axis(read: Reader) -> list[Dependences]:
    axis = read.op.axis(read.op.attr("axis", -1))
    at = read.output_index()
    if keys := causal_keys(read, at, axis):
        return [keys.across(0, at, axis) + read.element(0, at)]
    return [read.reduced(0, at, [axis]) + read.numbers(at[axis])]


def _top_k(read: Reader) -> list[Dependences]:
    axis = read.op.axis(read.op.attr("axis", -1))
    at = read.output_index()
    found = read.across(0, at, [axis]) + read.numbers(at[axis]) + read.whole(1)
    candidates = read.op.shape()[axis]
    count = read.output_shape()[axis]
    over_keys = expr.mentions([candidates], read.step.past) or not expr.mentions([candidates], read.step.sequence)
    if read.op.dtype().is_floating_point() and not (over_keys and _is_fixed_count(count, candidates)):
        found = (Obstacle(Claim.CHUNKS, f"{read.origin} selects by the length of a call", firm=True), *found)
    return [found]


def _is_fixed_count(count: Dim, candidates: Dim) -> bool:
    """Whether a TopK takes a fixed number, or all candidates where there are fewer."""
    limits = [arg for atom in expr.atoms(count) if isinstance(atom, Call) for arg in atom.args if isinstance(arg, int)]
    return isinstance(count, int) or count in (candidates, *(expr.minimum(limit, candidates) for limit in limits))


def _norm(read: Reader) -> list[Dependences]:
    axes = range(read.op.axis(read.op.attr("axis", -1)), len(read.op.shape()))
    scales = chain.from_iterable(_operand(read, slot) for slot in read.slots(1))
    return [(*read.reduced(0, read.output_index(), axes), *scales)]


def _row_norm(read: Reader) -> list[Dependences]:
    """A norm over the last axis of the sum or the product of several inputs."""
    found: Dependences = ()
    for slot in read.slots():
        at = read.broadcast(slot, read.output_index(), read.output_shape())
        found += read.reduced(slot, at, [len(at) - 1])
    return [found]


def _cumulative_sum(read: Reader) -> list[Dependences]:
    """Where the slot rises with the index, the earlier terms bring in no other tokens than the last one does."""
    axis = read.op.axis(read.op.values(1)[0])
    at = read.output_index()
    last = read.element(0, at)
    tokens = [each for each in last if isinstance(each, Tokens)]
    is_causal = not any(expr.mentions([each.row, (each.slot or 0) - at[axis]], at[axis]) for each in tokens)
    if is_causal and not read.op.attr("reverse", 0):
        return [read.numbers(at[axis]) + last]
    return [read.reduced(0, at, [axis]) + read.numbers(at[axis])]


def _matmul(read: Reader) -> list[Dependences]:
    left = read.op.shape(0)
    right = read.op.shape(1)
    at = read.output_index()
    shape = read.output_shape()
    rows = len(left[-2:-1])  # a vector has none
    outer = len(shape) - rows - len(right[-2:-1])
    left_at = (*broadcast_index(at[:outer], shape[:outer], left[:-2]), *at[outer : outer + rows], 0)
    right_at = (*broadcast_index(at[:outer], shape[:outer], right[:-2]), 0, *at[outer + rows :])
    left_axis = len(left) - 1
    right_axis = max(len(right) - 2, 0)
    if keys := causal_keys(read, left_at, left_axis):
        return [keys.across(0, left_at, left_axis) + keys.across(1, right_at, right_axis)]
    return [read.reduced(0, left_at, [left_axis]) + read.reduced(1, right_at, [right_axis])]


def _gemm(read: Reader) -> list[Dependences]:
    row, column = read.output_index()
    flip_left = read.op.attr("transA", 0)
    flip_right = read.op.attr("transB", 0)
    left = read.reduced(0, swapped((row, 0), flip_left), [0 if flip_left else 1])
    right = read.reduced(1, swapped((0, column), flip_right), [1 if flip_right else 0])
    return [left + right + (_operand(read, 2) if read.op.has(2) else ())]


def _einsum(read: Reader) -> list[Dependences]:
    inputs, arrow, output = read.op.required("equation").replace(" ", "").partition("->")
    if not arrow or "." in inputs:
        raise Unknown
    kept: dict[str, Dim] = dict(zip(output, read.output_index(), strict=True))
    found: Dependences = ()
    for slot, letters in enumerate(inputs.split(",")):
        at = [0 if dim == 1 else kept.get(letter, 0) for letter, dim in zip(letters, read.op.shape(slot), strict=True)]
        found += read.reduced(slot, at, [axis for axis, letter in enumerate(letters) if letter not in kept])
    return [found]


def _by_row(read: Reader) -> list[Dependences]:
    """An op that computes each row from that row of its first input, and from weights."""
    at = read.output_index()
    return [read.reduced(0, at, [len(at) - 1]) + _whole_inputs(read, 1)]


def _choice_of_weights(read: Reader) -> list[Dependences]:
    """An If whose branches read nothing that is fed, such as one that picks a rotary table."""
    if any(value in read.flow.dependences for value in operands(read.op.node)[1:]):
        raise Unknown
    return [read.whole(0) + read.numbers(*read.output_index(slot)) for slot in range(len(read.op.node.outputs))]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, *_OTHER_ELEMENTWISE), _elementwise),
    **dict.fromkeys(_COMPARISONS, _comparison),
    **dict.fromkeys((*REDUCTIONS, *_OTHER_REDUCTIONS), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_reduce),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _first_elementwise),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax"), _along_axis),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    "CastLike": _cast_like,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "If": _choice_of_weights,
    "MatMul": _matmul,
    "MatMulInteger": _by_row,
    "TopK": _top_k,
    f"{MICROSOFT}.GatedRMSNorm": _row_norm,
    f"{MICROSOFT}.MatMulNBits": _by_row,
    f"{MICROSOFT}.SkipLayerNormalization": _row_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _row_norm,
}
