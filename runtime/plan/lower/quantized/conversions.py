"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear. They are lazy, so a pair of them costs no launch."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.op_table import REDUCTIONS
from runtime.graph.quantization_rules import scale_axis
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.rows import Rows, add_reduce

_UINT8_STEPS = 255


def _parameter(ctx: LoweringContext, tensor: Tensor | None, index: Index) -> Scalar:
    """The scale or the zero point of the element at `index`. One that is absent is 0."""
    if tensor is None:
        return scalar.constant(0)
    axis = scale_axis(ctx.op)
    block = ctx.op.attr("block_size", 0)
    if axis is None:
        value = tensor.reshaped((), ())
    else:
        value = tensor.at(with_axis(index, axis, index[axis] // block) if block else (index[axis],))
    return scalar.convert(value, "f")


def _clamped(value: Scalar, low: float, high: float) -> Scalar:
    return scalar.apply("Saturate", value, scalar.constant(low), scalar.constant(high))


def _level(value: Scalar, scale: Scalar, zero_point: Scalar, dtype: ir.DataType) -> Scalar:
    steps = scalar.apply("Div", scalar.convert(value, "f"), scale)
    if dtype.is_floating_point():
        return scalar.cast(steps + zero_point, dtype)
    return scalar.convert(_clamped(scalar.apply("Round", steps) + zero_point, int(dtype.min), int(dtype.max)), "i")


def _quantize(ctx: LoweringContext) -> Tensor:
    if ctx.dtype == ir.DataType.INT32 or not ctx.op.attr("saturate", 1):
        raise Unsupported("no kernel quantizes to int32, or without saturating")
    source = ctx.input(0)
    scales = ctx.input(1)
    zero_points = ctx.optional(2)

    def element(index: Index) -> Scalar:
        return _level(source.at(index), _parameter(ctx, scales, index), _parameter(ctx, zero_points, index), ctx.dtype)

    return ctx.computed(element, [source, scales, zero_points])


def _dequantize(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    scales = ctx.input(1)
    zero_points = ctx.optional(2)

    def element(index: Index) -> Scalar:
        steps = scalar.convert(source.at(index), "f") - _parameter(ctx, zero_points, index)
        return steps * _parameter(ctx, scales, index)

    return ctx.computed(element, [source, scales, zero_points])


def _extremes(ctx: LoweringContext, source: Tensor) -> Tensor:
    """`[2]`: the greatest element and the greatest of their negations. The last axis is reduced first."""

    def signed(index: Index) -> Scalar:
        return source.at(index[1:]) * scalar.convert(scalar.dim(1 - 2 * index[0]), "f")

    tensor = Tensor((2, *source.shape), ir.DataType.FLOAT, signed)
    while len(tensor.shape) > 1:
        rows = Rows(tensor.shape, [len(tensor.shape) - 1])
        outer = expr.product(tensor.shape[1:-1])
        element = rows.reader(tensor.at)
        tensor, out = ctx.program.result((2,) if outer == 1 else (2, outer), tensor.dtype)
        add_reduce(
            ctx.program, rows, label=ctx.node.op_type, element=element, out=out, reduction=REDUCTIONS["ReduceMax"]
        )
    return tensor


def _quantize_dynamically(ctx: LoweringContext) -> list[Tensor | None]:
    program = ctx.program
    source = program.inline(ctx.input(0), cheap=True)
    extremes = _extremes(ctx, source)
    zero = scalar.constant(0)
    above, below = (scalar.apply("Max", extremes.at((side,)), zero) for side in range(2))
    span = above + below
    step = scalar.apply("Div", span, scalar.constant(_UINT8_STEPS))
    scale = scalar.apply("Where", scalar.apply("Equal", span, zero), scalar.constant(1), step)
    zero_point = _level(below, scale, zero, ctx.dtype)

    def element(index: Index) -> Scalar:
        return _level(source.at(index), scale, scalar.convert(zero_point, "f"), ctx.dtype)

    # The last two count as moved: their readers repeat a few operations, which is cheaper than a launch.
    return [
        ctx.computed(element, [source, extremes]),
        program.lazy((), ir.DataType.FLOAT, lambda _: scale, [extremes], computes=False),
        program.lazy((), ctx.dtype, lambda _: zero_point, [extremes], computes=False),
    ]


def gather_levels(ctx: LoweringContext) -> Tensor:
    """GatherBlockQuantized of data that has a level in each element, along any axes."""
    op = ctx.op
    levels = ctx.input(0)
    indices = ctx.input(1)
    scales = ctx.input(2)
    zero_points = ctx.optional(3)
    axis = op.axis(op.attr("gather_axis", 0))
    block_axis = op.axis(op.attr("quantize_axis", 1))
    block = op.attr("block_size", 128)
    if levels.dtype.is_floating_point() or block < 1:
        raise Unsupported("no kernel gathers quantized floats")
    blocks_shape = with_axis(levels.shape, block_axis, expr.ceil_div(levels.shape[block_axis], block))
    op.require(2, *blocks_shape)
    op.require(3, *blocks_shape)
    end = axis + len(indices.shape)

    def element(index: Index) -> Scalar:
        position = ctx.program.index(indices.at(index[axis:end]), levels.shape[axis], ctx.node)
        at = (*index[:axis], position, *index[end:])
        block_at = with_axis(at, block_axis, at[block_axis] // block)
        steps = levels.at(at) - zero_points.at(block_at) if zero_points else levels.at(at)
        return scalar.convert(steps, "f") * scales.at(block_at)

    return ctx.computed(element, [levels, indices, scales, zero_points])


LOWERINGS: dict[str, Lowering] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
    f"{MICROSOFT}.DequantizeLinear": _dequantize,
    f"{MICROSOFT}.QuantizeLinear": _quantize,
}
