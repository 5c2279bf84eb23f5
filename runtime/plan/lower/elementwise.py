"""Lowerings of ops that compute each element from the same element of their inputs."""

from __future__ import annotations

from functools import partial, reduce

from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.op_table import ELEMENTWISE
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext


def lower_row(ctx: LoweringContext, row: str) -> Tensor:
    inputs, entry = ctx.inputs(), ELEMENTWISE[row]
    if entry.snippet(scalar.kind_of(inputs[-1 if row == "Where" else 0].dtype)) is None:
        raise Unsupported(f"no kernel takes {inputs[0].dtype.numpy().name}")
    attributes = [scalar.constant(ctx.op.attr(*attribute)) for attribute in entry.attributes]

    def at(index: Index) -> Scalar:
        args = [tensor.broadcast(index, ctx.shape) for tensor in inputs]
        if row in ("Add", "Min", "Max"):
            return reduce(partial(scalar.apply, row), args)
        if row == "Pow":
            args[1] = scalar.convert(args[1], "f")
        return scalar.apply(row, *args, *attributes)

    return ctx.computed(at, inputs)


def _cast(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    if source.dtype == ctx.dtype:
        return ctx.moved(lambda index: source.at(index), [source])
    return ctx.computed(lambda index: scalar.cast(source.at(index), ctx.dtype), [source])


def _clip(ctx: LoweringContext) -> Tensor:
    source, limits = ctx.input(0), {"Max": ctx.optional(1), "Min": ctx.optional(2)}
    old = {"Max": ctx.op.attr("min"), "Min": ctx.op.attr("max")}

    def at(index: Index) -> Scalar:
        value = source.at(index)
        for row, limit in limits.items():
            if limit is not None or old[row] is not None:
                value = scalar.apply(row, value, limit.reshaped((), ()) if limit else scalar.constant(old[row]))
        return value

    return ctx.computed(at, [source, *limits.values()])


def _biased(ctx: LoweringContext, row: str, *attributes: float) -> Tensor:
    source, bias = ctx.input(0), ctx.optional(1)

    def at(index: Index) -> Scalar:
        value = source.at(index) + bias.broadcast(index, ctx.shape) if bias else source.at(index)
        return scalar.apply(row, value, *map(scalar.constant, attributes))

    return ctx.computed(at, [source, bias])


LOWERINGS: dict[str, Lowering] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    f"{MICROSOFT}.BiasGelu": lambda ctx: _biased(ctx, "Gelu"),
    f"{MICROSOFT}.FastGelu": lambda ctx: _biased(ctx, "GeluTanh"),
    f"{MICROSOFT}.QuickGelu": lambda ctx: _biased(ctx, "Swish", ctx.op.attr("alpha", 1.702)),
}
