"""Lowerings of the ops that surround a recurrence: short convolutions, gates and gated norms."""

from __future__ import annotations

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor, pick
from runtime.plan.lower.context import Lowering, LoweringContext

_MAX_TAPS = 32  # products for each output, which are written out one by one
TAKE_NO_TOKENS = ("CausalConvWithState", f"{MICROSOFT}.CausalConvWithState")  # and still hand on their state


def _conv(ctx: LoweringContext) -> Tensor:
    source, weight, bias = ctx.program.inline(ctx.input(0), cheap=True), ctx.input(1), ctx.optional(2)
    if len(ctx.shape) != 3 or expr.symbols(*weight.shape) or expr.product(weight.shape[1:]) not in range(_MAX_TAPS + 1):
        raise Unsupported("only short convolutions along one axis have a kernel")
    (outputs, inputs, taps), attr = expr.fixed(weight.shape), ctx.op.attr
    before, (stride,), (gap,) = attr("pads", [0, 0])[0], attr("strides", [1]), attr("dilations", [1])

    def at(index: Index) -> Scalar:
        b, channel, position = index
        first, total = (
            channel // (outputs // attr("group", 1)) * inputs,
            bias.at((channel,)) if bias else scalar.constant(0),
        )
        for tap in range(taps):
            t = position * stride + tap * gap - before
            inside = scalar.apply("And", scalar.less(-1, t), scalar.less(t, source.shape[2]))
            for c in range(inputs):
                x = source.at((b, first + c, expr.clamp(t, source.shape[2])))
                total = total + scalar.apply("Where", inside, x, scalar.constant(0)) * weight.at((channel, c, tap))
        return total

    return ctx.computed(at, [source, weight, bias])


def _causal_conv(ctx: LoweringContext) -> list[Tensor | None]:
    source, weight, bias, past = (
        ctx.program.inline(ctx.input(0), cheap=True),
        ctx.input(1),
        ctx.optional(2),
        ctx.optional(3),
    )
    taps, state, gap = weight.shape[2], ctx.results[1].shape or (), ctx.op.attr("dilation", 1)
    if not isinstance(taps, int) or taps > _MAX_TAPS:
        raise Unsupported("only short convolutions have a kernel")

    def joined(b: Dim, channel: Dim, t: Dim) -> Scalar:
        old = (state[2], lambda i: past.at((b, channel, i)) if past else scalar.constant(0))
        new = (source.shape[2], lambda i: source.at((b, channel, i)))
        pieces = [piece for piece in (old, new) if piece[0] != 0]
        return pick(t, pieces) if pieces and 0 not in state[:2] else scalar.constant(0)

    def at(index: Index) -> Scalar:
        b, channel, t = index
        products = (joined(b, channel, t + tap * gap) * weight.at((channel, 0, tap)) for tap in range(taps))
        total = sum(products, bias.at((channel,)) if bias else scalar.constant(0))
        return total if ctx.op.attr("activation", "none") == "none" else total * scalar.apply("Sigmoid", total)

    held = [tensor for tensor in (source, past) if tensor]
    present = ctx.program.lazy(
        state, ctx.dtype, lambda i: joined(i[0], i[1], i[2] + source.shape[2]), held, computes=False
    )
    return [ctx.computed(at, [*held, weight, bias]), present]


def _gate(ctx: LoweringContext) -> list[Tensor | None]:
    raw, shift, rate, beta = ctx.input(0), ctx.input(1), ctx.input(2), ctx.optional(3)
    decay = ctx.computed(
        lambda at: rate.at(at[-1:]) * scalar.apply("Softplus", raw.at(at) + shift.at(at[-1:])), [raw, shift, rate]
    )
    return [decay, ctx.computed(lambda at: scalar.apply("Sigmoid", beta.at(at)), [beta]) if beta else None]


LOWERINGS: dict[str, Lowering] = {
    "CausalConvWithState": _causal_conv,
    "Conv": _conv,
    f"{MICROSOFT}.CausalConvWithState": _causal_conv,
    f"{MICROSOFT}.LinearAttentionGate": _gate,
}
