"""Lowerings of Concat and Pad, which lay tensors end to end."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.rules import Padding, pad_amounts
from runtime.graph.views import with_axis
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported, kind_of
from runtime.plan.ir.tensor import Tensor, is_inside, pick
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.writable import append_in_place, copy_end_to_end

_MAX_INLINE_PIECES = 4  # more are copied into one buffer


def _grows_state(first: Tensor, result: ir.Value | None) -> bool:
    """Whether the first piece is state with room to grow, and the result is its next value."""
    cache = first.cache
    return cache is not None and cache.successor is result and cache.capacity != first.shape


def _concat(ctx: LoweringContext) -> Tensor:
    axis = ctx.op.axis(ctx.op.attr("axis"), len(ctx.shape))
    return concatenated(ctx, ctx.inputs(), axis=axis, shape=ctx.shape, result=ctx.node.outputs[0])


def concatenated(
    ctx: LoweringContext, tensors: list[Tensor], *, axis: int, shape: Shape, result: ir.Value | None
) -> Tensor:
    """`result` is the graph's value for it, if it has one."""
    program = ctx.program
    pieces = [piece for piece in tensors if piece.count != 0] or tensors[:1]
    if _grows_state(pieces[0], result):
        assert pieces[0].cache is not None
        program.appended.add(pieces[0].cache.buffer)
        return append_in_place(program, pieces[0], pieces[1:], axis=axis, shape=shape)
    if len(pieces) > _MAX_INLINE_PIECES:
        stored, buffer = program.result(shape, ctx.dtype)
        copy_end_to_end(program, pieces, buffer=buffer, layout=shape, axis=axis)
        return stored

    def at(index: Index) -> Scalar:
        def read(piece: Tensor, position: Dim) -> Scalar:
            return piece.at(with_axis(index, axis, position))

        return pick(index[axis], [(piece.shape[axis], partial(read, piece)) for piece in pieces])

    joined = ctx.lazy(shape, at, pieces, computes=False)
    joined.parts = (axis, tuple(pieces))
    return joined


def _repeated(position: Dim, extent: Dim, pad: Padding, mode: str) -> Dim:
    """Where a position of an axis that is padded by `reflect` or `wrap` lies in the source. That is cropped first."""
    if pad == (0, 0):
        return position
    first = expr.maximum(-pad.before, 0)
    kept = extent - first - expr.maximum(-pad.after, 0)
    period = expr.maximum(kept if mode == "wrap" else 2 * kept - 2, 1)
    phase = (position + (period - 1) * expr.maximum(pad.before, 0)) % period
    return expr.clamp(first + (phase if mode == "wrap" else expr.minimum(phase, period - phase)), extent)


def _pad(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    fill = ctx.optional(2)
    mode = ctx.op.attr("mode", "constant")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"no kernel pads in {mode} mode")
    amounts = pad_amounts(ctx.op)

    def fill_value() -> Scalar:
        return fill.reshaped((), ()) if fill else scalar.constant(ctx.op.attr("value", 0), kind_of(ctx.dtype))

    def nearest(index: Index) -> Scalar:
        return source.at(tuple(map(expr.clamp, index, source.shape)))

    def at(index: Index) -> Scalar:
        if mode in ("reflect", "wrap"):
            return source.at(tuple(map(partial(_repeated, mode=mode), index, source.shape, amounts)))
        shifted = tuple(position - before for position, (before, _) in zip(index, amounts, strict=True))
        if mode == "edge":
            return nearest(shifted)
        return scalar.select(is_inside(shifted, source.shape), lambda: nearest(shifted), fill_value)

    padded = ctx.moved(at, [source, fill])
    padded_axes = [axis for axis, amount in enumerate(amounts) if amount != (0, 0)]
    if mode == "constant" and len(padded_axes) == 1:
        axis = padded_axes[0]
        before, after = amounts[axis]
        if before == 0 and ctx.program.dims.holds(after):  # a Concat in effect, so state can grow by it in place
            padding = Tensor(with_axis(ctx.shape, axis, after), ctx.dtype, lambda _: fill_value())
            padded.parts = (axis, (source, padding))
    return padded


LOWERINGS: dict[str, Lowering] = {"Concat": _concat, "Pad": _pad}
