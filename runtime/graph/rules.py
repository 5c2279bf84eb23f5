"""Shape rules, from the facts of a node's inputs to those of its outputs: the general ones, and the table of all."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from runtime.graph import attention_rules, hybrid_rules, quantization_rules, value_rules
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Fact, Op, Rules, Unknown, op_name
from runtime.graph.op_table import elementwise_row
from runtime.graph.views import VIEWS, with_axis


def _like_input(op: Op) -> list[Fact]:
    return [Fact(op.dtype(), op.shape())]


def _along_axis(op: Op) -> list[Fact]:
    """Like the input, of which the `axis` attribute must name an axis."""
    op.axis(op.attr("axis", 0))
    return _like_input(op)


def _gather_elements(op: Op) -> list[Fact]:
    op.axis(op.attr("axis", 0))
    return [Fact(op.dtype(), op.shape(1))]


def _gather_nd(op: Op) -> list[Fact]:
    *outer, depth = op.shape(1)
    if not isinstance(depth, int):
        raise Unknown
    indexed_axes = op.attr("batch_dims", 0) + depth
    return [Fact(op.dtype(), (*outer, *op.shape()[indexed_axes:]))]


def _gather_quantized(op: Op) -> list[Fact]:
    source = op.shape()
    axis = op.axis(op.attr("gather_axis", 0))
    if op.dtype() == ir.DataType.UINT8:
        per_byte = 8 // op.attr("bits", 4)
        source = (*source[:-1], source[-1] * per_byte)
    return [Fact(op.dtype(2), (*source[:axis], *op.shape(1), *source[axis + 1 :]))]


def _matmul(op: Op) -> list[Fact]:
    left = op.shape(0)
    right = op.shape(1)
    right_is_matrix = len(right) > 1
    op.dims.equal(left[-1], right[-2] if right_is_matrix else right[0])
    rows = left[-2:-1]  # a vector has none
    columns = right[-1:] if right_is_matrix else ()
    return [Fact(op.dtype(), (*op.dims.broadcast(left[:-2], right[:-2]), *rows, *columns))]


def _matmul_integer(op: Op) -> list[Fact]:
    return [Fact(ir.DataType.INT32, _matmul(op)[0].shape)]


def swapped(shape: Shape, transposed: bool) -> Shape:
    """`shape` with its last two axes exchanged, if `transposed`."""
    return (*shape[:-2], *reversed(shape[-2:])) if transposed else shape


def _gemm(op: Op) -> list[Fact]:
    left = swapped(op.shape(0), op.attr("transA", 0))
    right = swapped(op.shape(1), op.attr("transB", 0))
    *rows, left_k = left
    right_k, columns = right
    op.dims.equal(left_k, right_k)
    shape = (*rows, columns)
    if op.has(2):
        op.dims.broadcast(shape, op.shape(2))
    return [Fact(op.dtype(), shape)]


def _matmul_nbits(op: Op) -> list[Fact]:
    op.dims.equal(op.shape()[-1], op.required("K"))
    return [Fact(op.dtype(), (*op.shape()[:-1], op.required("N")))]


class Padding(NamedTuple):
    before: Dim
    after: Dim


def pad_amounts(op: Op) -> list[Padding]:
    """What a Pad adds to each axis."""
    pads = op.ints(1, "pads") or []
    rank = len(op.shape())
    axes = [op.axis(axis) for axis in op.ints(3) or range(rank)]
    pairs = zip(pads[: len(axes)], pads[len(axes) :], strict=True)
    given = {axis: Padding(*pair) for axis, pair in zip(axes, pairs, strict=True)}
    return [given.get(axis, Padding(0, 0)) for axis in range(rank)]


def _pad(op: Op) -> list[Fact]:
    dtype = op.dtype()
    shape = tuple(dim + pad.before + pad.after for dim, pad in zip(op.shape(), pad_amounts(op), strict=True))
    return [Fact(dtype, shape)]


def _top_k(op: Op) -> list[Fact]:
    axis = op.axis(op.attr("axis", -1))
    k = op.values(1)[0] if op.has(1) else op.required("k")  # an attribute before opset 10
    candidates = op.shape()[axis]
    if op.dims.holds(candidates - k) is False:
        raise Mismatch(f"k = {k} is more than the {candidates} candidates")
    shape = with_axis(op.shape(), axis, k)
    return [Fact(op.dtype(), shape), Fact(ir.DataType.INT64, shape)]


def _one_hot(op: Op) -> list[Fact]:
    shape = op.shape()
    depth = op.values(1)[0]
    axis = op.axis(op.attr("axis", -1), len(shape) + 1)
    if isinstance(depth, float):
        depth = int(depth)
    return [Fact(op.dtype(2), (*shape[:axis], depth, *shape[axis:]))]


def _norm(op: Op) -> list[Fact]:
    """The result, then two statistics of each row."""
    shape = op.shape()
    axis = op.axis(op.attr("axis", -1))
    op.dims.broadcast(shape, op.shape(1))
    reduced = [1] * (len(shape) - axis)
    statistic = Fact(ir.DataType.FLOAT, (*shape[:axis], *reduced))
    return [Fact(op.dtype(1), shape), statistic, statistic]


def _skip_norm(op: Op) -> list[Fact]:
    """The result, two statistics of each row, and the residual sum."""
    shape = op.shape()
    op.dims.broadcast(shape, op.shape(1), op.shape(2))
    statistic = Fact(ir.DataType.FLOAT, (*shape[:-1], 1))
    return [Fact(op.dtype(), shape), statistic, statistic, Fact(op.dtype(), shape)]


# Layout ops and elementwise ops have tables of their own: `VIEWS` and `ELEMENTWISE`.
RULES: Rules = {
    "CumSum": _like_input,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "LayerNormalization": _norm,
    "LogSoftmax": _along_axis,
    "LpNormalization": _along_axis,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
    "OneHot": _one_hot,
    "Pad": _pad,
    "RMSNormalization": _norm,
    "ScatterElements": _along_axis,
    "ScatterND": _like_input,
    "SimplifiedLayerNormalization": _norm,
    "Softmax": _along_axis,
    "TensorScatter": _along_axis,
    "TopK": _top_k,
    "Trilu": _like_input,
    f"{MICROSOFT}.BiasGelu": _like_input,
    f"{MICROSOFT}.FastGelu": _like_input,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
    f"{MICROSOFT}.QuickGelu": _like_input,
    f"{MICROSOFT}.SkipLayerNormalization": _skip_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_norm,
    **attention_rules.RULES,
    **hybrid_rules.RULES,
    **quantization_rules.RULES,
    **value_rules.RULES,
}


def apply_rule(op: Op, rules: Rules) -> list[Fact]:
    """The facts of a node's outputs. Raises `Unknown` if there is no rule, or if it needs what only a run can tell."""
    name = op_name(op.node)
    views = VIEWS[name](op) if name in VIEWS else None
    if views is not None:
        return [value_rules.view_fact(op, view) for view in views]
    if name in rules:
        return rules[name](op)
    row = elementwise_row(name, op.attr)
    if row is None:
        raise Unknown
    return [value_rules.elementwise_fact(op, row)]
