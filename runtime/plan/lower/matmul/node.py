"""The lowerings of MatMul, Gemm and MatMulNBits, and of the gather that reads a quantized embedding."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Index, op_name
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.matmul.activations import multiply_activations
from runtime.plan.lower.matmul.by_head import multiply_by_head, weight_by_head
from runtime.plan.lower.matmul.projection import find_siblings, in_bindings, packed, project
from runtime.plan.lower.matmul.quantized import WeightSlots, input_at, quantized_weight
from runtime.plan.lower.quantized.conversions import gather_levels

_GEMM_BIAS = 2
_NBITS_WEIGHT = WeightSlots(levels=1, scales=2, zero_points=3)
_NBITS_GROUP_INDEX = 4
_NBITS_BIAS = 5
_GATHER_WEIGHT = WeightSlots(levels=0, scales=2, zero_points=3)


def _matmul(ctx: LoweringContext) -> Tensor:
    if not ctx.dtype.is_floating_point():
        raise Unsupported("no kernel multiplies integer matrices")
    weight = _constant_weight(ctx, ctx.node)
    if weight is None:
        by_head = weight_by_head(ctx)
        result = multiply_activations(ctx) if by_head is None else multiply_by_head(ctx, by_head)
    else:
        if ctx.node not in ctx.values.projections:
            _project_dense(ctx, weight)
        result = Tensor(ctx.shape, ctx.dtype, ctx.values.projections[ctx.node])
    beta = ctx.op.attr("beta", 1.0)
    bias = ctx.optional(_GEMM_BIAS) if beta else None
    return _scale_and_add(ctx, result, bias, alpha=ctx.op.attr("alpha", 1.0), beta=beta)


def _constant_weight(ctx: LoweringContext, node: ir.Node) -> np.ndarray | None:
    """The weight of a MatMul or a Gemm as `[n, k]`, if it is a constant matrix."""
    if op_name(node) not in ("MatMul", "Gemm"):
        return None
    array = ctx.values.graph.array(node.inputs[1])
    if array is None or array.ndim != 2 or array.size == 0 or node.attributes.get_int("transA"):
        return None
    return array if node.attributes.get_int("transB", 0) else array.T


def _project_dense(ctx: LoweringContext, own_weight: np.ndarray) -> None:
    program = ctx.program
    k = own_weight.shape[1]

    def packed_bytes(node: ir.Node) -> int | None:
        array = _constant_weight(ctx, node)
        if array is None or array.shape[1] != k:
            return None
        return array.size * program.target.storage(ctx.dtype).bitwidth // 8

    siblings = {}
    for node in find_siblings(ctx, packed_bytes):
        array = _constant_weight(ctx, node)
        assert array is not None
        siblings[node] = array
    weights = [packed(ctx, list(siblings.values()))] if len(siblings) > 1 else in_bindings(ctx, own_weight)
    project(ctx, weights, {node: len(array) for node, array in siblings.items()})


def _scale_and_add(
    ctx: LoweringContext, result: Tensor, bias: Tensor | None, *, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """`alpha * result + beta * bias`."""
    if bias is None and alpha == 1:
        return result

    def element(index: Index) -> Scalar:
        value = result.at(index) * scalar.constant(alpha)
        if bias is None:
            return value
        return value + bias.broadcast(index, ctx.shape) * scalar.constant(beta)

    return ctx.computed(element, [result, bias])


def _matmul_nbits(ctx: LoweringContext) -> Tensor:
    if ctx.op.has(_NBITS_GROUP_INDEX) or ctx.op.attr("weight_prepacked", 0):
        raise Unsupported("no kernel takes prepacked weights, or a g_idx that is fed or has uneven groups")
    if ctx.node not in ctx.values.projections:
        _project_quantized(ctx)
    result = Tensor(ctx.shape, ctx.dtype, ctx.values.projections[ctx.node])
    return _scale_and_add(ctx, result, ctx.optional(_NBITS_BIAS))


def _project_quantized(ctx: LoweringContext) -> None:
    op = ctx.op
    own_layout = _quantized_layout(ctx, ctx.node)

    def packed_bytes(node: ir.Node) -> int | None:
        if own_layout is None or _quantized_layout(ctx, node) != own_layout:
            return None
        levels = ctx.values.graph.array(input_at(node, _NBITS_WEIGHT.levels))
        return None if levels is None else levels.nbytes

    siblings = find_siblings(ctx, packed_bytes)
    widths = {node: node.attributes.get_int("N") or op.required("N") for node in siblings}
    weight = quantized_weight(
        ctx, siblings, _NBITS_WEIGHT, n=sum(widths.values()), k=op.required("K"), block_size=op.required("block_size")
    )
    project(ctx, [weight], widths)


def _quantized_layout(ctx: LoweringContext, node: ir.Node) -> Hashable:
    """A key that is equal for MatMulNBits nodes whose arrays can be laid end to end, or None if this one's cannot."""
    if op_name(node) != op_name(ctx.node) or input_at(node, _NBITS_GROUP_INDEX) is not None:
        return None
    n = node.attributes.get_int("N", 0)
    if not n:
        return None
    layout: list[Hashable] = []
    for slot in _NBITS_WEIGHT:
        value = input_at(node, slot)
        array = ctx.values.graph.array(value)
        if value is None:
            layout.append(None)
        elif array is None or array.nbytes % 4:
            return None
        else:
            layout.append((array.dtype, array.size / n))
    layout += [node.attributes.get_int(name) for name in ("K", "bits", "block_size", "weight_prepacked")]
    return tuple(layout)


def _gather_quantized(ctx: LoweringContext) -> Tensor:
    op = ctx.op
    if op.dtype() != ir.DataType.UINT8:
        return gather_levels(ctx)
    indices = ctx.input(1)
    rows = op.shape()[0]
    width = ctx.shape[-1]
    gathers_rows = (
        len(op.shape()) == 2 and op.axis(op.attr("gather_axis", 0)) == 0 and op.axis(op.attr("quantize_axis", 1)) == 1
    )
    if not gathers_rows or not isinstance(rows, int) or not isinstance(width, int):
        raise Unsupported("no kernel gathers other than whole rows of a matrix")
    table = quantized_weight(ctx, [ctx.node], _GATHER_WEIGHT, n=rows, k=width, block_size=op.attr("block_size", 128))

    def element(index: Index) -> Scalar:
        row = ctx.program.index(indices.at(index[:-1]), rows, ctx.node)
        return table.element(row, index[-1])

    return ctx.computed(element, [indices])


LOWERINGS: dict[str, Lowering] = {
    "Gemm": _matmul,
    "MatMul": _matmul,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
}
