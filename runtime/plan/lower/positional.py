"""Lowerings of ops whose elements follow from their position: fills, ranges, one-hot rows and triangles."""

from __future__ import annotations

from runtime.graph.facts import Index
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, kind_of
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext


def _constant_of_shape(ctx: LoweringContext) -> Tensor:
    fill = ctx.op.attr("value")
    value = scalar.constant(0 if fill is None else fill.numpy().reshape(()), kind_of(ctx.dtype))
    return ctx.moved(lambda _: value, [])


def _range(ctx: LoweringContext) -> Tensor:
    start = ctx.input(0)
    step = ctx.input(2)
    kind = kind_of(ctx.dtype)

    def at(index: Index) -> Scalar:
        return start.reshaped((), ()) + scalar.convert(scalar.dim(index[0]), kind) * step.reshaped((), ())

    return ctx.computed(at, [])


def _one_hot(ctx: LoweringContext) -> Tensor:
    indices = ctx.input(0)
    off_and_on = ctx.input(2)
    axis = ctx.op.axis(ctx.op.attr("axis", -1), len(ctx.shape))

    def at(index: Index) -> Scalar:
        hot = scalar.convert(indices.at((*index[:axis], *index[axis + 1 :])), "i")
        from_start = scalar.apply("Equal", hot, scalar.dim(index[axis]))
        from_end = scalar.apply("Equal", hot, scalar.dim(index[axis] - ctx.shape[axis]))
        is_hot = scalar.apply("Or", from_start, from_end)
        return scalar.apply("Where", is_hot, off_and_on.at((1,)), off_and_on.at((0,)))

    return ctx.moved(at, [indices, off_and_on])


def _trilu(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    diagonal = ctx.optional(1)
    comparison = "GreaterOrEqual" if ctx.op.attr("upper", 1) else "LessOrEqual"

    def at(index: Index) -> Scalar:
        offset = diagonal.reshaped((), ()) if diagonal else scalar.dim(0)
        is_kept = scalar.apply(comparison, scalar.dim(index[-1] - index[-2]), offset)
        return scalar.apply("Where", is_kept, source.at(index), scalar.constant(0, kind_of(ctx.dtype)))

    return ctx.moved(at, [source, diagonal])


LOWERINGS: dict[str, Lowering] = {
    "ConstantOfShape": _constant_of_shape,
    "OneHot": _one_hot,
    "Range": _range,
    "Trilu": _trilu,
}
