"""The lowering of MultiHeadAttention, on the kernels of GroupQueryAttention. They read its keys where those lie."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Index
from runtime.ops import gqa, mha
from runtime.ops.mha import Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.concat import concatenated
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.node import plan_route
from runtime.plan.lower.gqa.registry import ROUTE_LOWERINGS

# The kernels give no weight to scores near float32's lowest, where a query that sees no key is to average them.
# So biases below this one are drawn toward it, in their order. They still absorb any score.
_LOW_BIAS = -1e25
_LOW_SLOPE = 1e-12


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    geometry = mha.geometry_of(ctx.op)
    _refuse_other_forms(ctx)
    batch, sequence, width = ctx.shape
    query, key, value = _with_projection_bias(ctx)
    key = _with_past(ctx, key, Slot.PAST_KEY, output=1)
    value = _with_past(ctx, value, Slot.PAST_VALUE, output=2)
    keys = (ctx.results[1].shape or ())[2]
    if not ctx.program.dims.holds(keys - 1):
        raise Unsupported("no kernel attends to no keys")
    inputs = {
        gqa.Slot.QUERY: _padded(ctx, query, geometry),
        gqa.Slot.KEY: _padded(ctx, key, geometry),
        gqa.Slot.VALUE: _padded(ctx, value, geometry),
        gqa.Slot.SEQLENS_K: Tensor((batch,), ir.DataType.INT32, lambda _: scalar.dim(keys - 1)),
    }
    if bias := _bias(ctx, (batch, geometry.heads, sequence, keys)):
        inputs[gqa.Slot.BIAS] = bias
    route = plan_route(ctx, mha.ROUTES, geometry, keys)
    call = AttentionCall(ctx, geometry, route, inputs=inputs, max_tokens=keys, reads_in_place=True)
    ROUTE_LOWERINGS[ctx.program.target.backend, route.name](call)

    def unpadded(at: Index) -> Scalar:
        head, channel = expr.unravel(at[2], (geometry.heads, width // geometry.heads))
        return call.result.at((*at[:2], head * geometry.head_size + channel))

    output = call.result if call.result.shape == ctx.shape else Tensor(ctx.shape, ctx.dtype, unpadded)
    return [output, _by_head(ctx, key, geometry.heads), _by_head(ctx, value, geometry.heads), None]


def _refuse_other_forms(ctx: LoweringContext) -> None:
    op = ctx.op
    ctx.refuse_outputs(3)
    if any(op.has(slot) for slot in range(Slot.PAST_VALUE + 1, len(op.inputs))):
        raise Unsupported("no kernel takes its own cache lengths or beams")
    if op.has(Slot.PADDING) and len(op.shape(Slot.PADDING)) not in (2, 3):
        raise Unsupported("no kernel takes a key_padding_mask of lengths")
    is_split = len(op.shape(Slot.KEY)) == 4
    if len(op.shape()) != 3 or len(op.shape(Slot.KEY)) != len(op.shape(Slot.VALUE)):
        raise Unsupported("no kernel takes queries, keys or values that are packed for each head")
    if is_split and (op.has(Slot.PAST_KEY) or op.has(Slot.PROJECTION_BIAS) or ctx.is_used(1) or ctx.is_used(2)):
        raise Unsupported("no kernel takes a cache or a projection bias beside keys that are split into heads")
    if op.attr("unidirectional", 0) and (is_split or op.shape(Slot.KEY)[1] != op.shape()[1]):
        raise Unsupported("no kernel takes unidirectional unless each query brings its key")
    if op.has(Slot.BIAS) and len(op.shape(Slot.BIAS)) != 4:
        raise Unsupported("no kernel takes an attention_bias without four axes")


def _with_projection_bias(ctx: LoweringContext) -> list[Tensor]:
    tensors = [ctx.input(slot) for slot in (Slot.QUERY, Slot.KEY, Slot.VALUE)]
    bias = ctx.optional(Slot.PROJECTION_BIAS)
    if bias is None:
        return tensors

    def biased(tensor: Tensor, start: Dim) -> Tensor:
        return ctx.lazy(
            tensor.shape, lambda at: tensor.at(at) + bias.at((start + at[2],)), [tensor, bias], computes=True
        )

    return [biased(tensor, sum(each.shape[2] for each in tensors[:slot])) for slot, tensor in enumerate(tensors)]


def _by_head(ctx: LoweringContext, tensor: Tensor, heads: int) -> Tensor:
    """As `[batch, heads, tokens, size]`."""
    if len(tensor.shape) == 4:
        return tensor
    batch, tokens, width = tensor.shape
    size = width // heads

    def element(at: Index) -> Scalar:
        b, h, t, d = at
        return tensor.at((b, t, h * size + d))

    return ctx.lazy((batch, heads, tokens, size), element, [tensor], computes=False)


def _with_past(ctx: LoweringContext, new: Tensor, slot: Slot, *, output: int) -> Tensor:
    past = ctx.optional(slot)
    if past is None:
        return new
    present = ctx.node.outputs[output] if output < len(ctx.node.outputs) else None
    pieces = [past, _by_head(ctx, new, ctx.op.required("num_heads"))]
    return concatenated(ctx, pieces, axis=2, shape=ctx.results[output].shape or (), result=present)


def _padded(ctx: LoweringContext, tensor: Tensor, geometry: gqa.Geometry) -> Tensor:
    """With zeros after each head's channels, up to the kernels' head size."""
    heads = 1 if len(tensor.shape) == 4 else geometry.heads
    size = tensor.shape[-1] // heads
    if size == geometry.head_size:
        return tensor

    def element(at: Index) -> Scalar:
        head, d = expr.unravel(at[-1], (heads, geometry.head_size))
        channel = tensor.at((*at[:-1], head * size + expr.clamp(d, size)))
        return apply("Where", scalar.less(d, size), channel, scalar.constant(0))

    return ctx.lazy((*tensor.shape[:-1], heads * geometry.head_size), element, [tensor], computes=False)


def _bias(ctx: LoweringContext, shape: Shape) -> Tensor | None:
    """All that the node adds to the scores, as `[batch, heads, queries, keys]`."""
    batch, _, sequence, keys = shape
    added = ctx.optional(Slot.BIAS)
    padding = ctx.optional(Slot.PADDING)
    is_causal = ctx.op.attr("unidirectional", 0)
    if added is None and padding is None and not is_causal:
        return None
    for tensor in filter(None, (added, padding)):
        ctx.program.inline(tensor)
    fill = scalar.constant(ctx.op.attr("mask_filter_value", mha.MASK_FILTER_VALUE))

    def element(at: Index) -> Scalar:
        b, _, s, t = at
        bias = scalar.constant(0)
        if padding:
            is_2d = len(padding.shape) == 2
            mark = (
                padding.broadcast((b, t), (batch, keys)) if is_2d else padding.broadcast((b, s, t), (batch, *shape[2:]))
            )
            bias = apply("Where", apply("Less", scalar.dim(0), mark), bias, fill)
        if added:
            bias = bias + added.broadcast(at, shape)
        if (added and added.dtype != ir.DataType.FLOAT16) or fill.data < _LOW_BIAS:
            bias = apply("Max", bias, scalar.constant(_LOW_BIAS) + bias * scalar.constant(_LOW_SLOPE))
        if is_causal:  # onnxruntime hides later keys whatever mask_filter_value is
            bias = apply("Where", scalar.less(keys - sequence + s, t), scalar.constant(ir.DataType.FLOAT.min), bias)
        return bias

    return Tensor(shape, ir.DataType.FLOAT, element)


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{mha.OP_TYPE}": _lower}
