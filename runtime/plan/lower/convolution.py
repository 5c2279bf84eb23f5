"""Lowerings of the short convolutions along a sequence that come before a recurrence."""

from __future__ import annotations

from collections.abc import Callable

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor, pick
from runtime.plan.lower.context import Lowering, LoweringContext

_MAX_TAPS = 32  # multiplications for each output, which are unrolled
STATEFUL_OPS = ("CausalConvWithState", f"{MICROSOFT}.CausalConvWithState")


def _conv(ctx: LoweringContext) -> Tensor:
    source = ctx.program.inline(ctx.input(0), cheap=True)
    weight = ctx.input(1)
    bias = ctx.optional(2)
    if len(ctx.shape) != 3 or expr.symbols(*weight.shape) or expr.product(weight.shape[1:]) not in range(_MAX_TAPS + 1):
        raise Unsupported("only short convolutions along one axis have a kernel")
    num_outputs, inputs_per_group, num_taps = expr.fixed(weight.shape)
    left_padding = ctx.op.attr("pads", [0, 0])[0]
    (stride,) = ctx.op.attr("strides", [1])
    (dilation,) = ctx.op.attr("dilations", [1])

    def at(index: Index) -> Scalar:
        batch, channel, position = index
        length = source.shape[2]
        outputs_per_group = num_outputs // ctx.op.attr("group", 1)
        first_input = channel // outputs_per_group * inputs_per_group
        total = bias.at((channel,)) if bias else scalar.constant(0)
        for tap in range(num_taps):
            token = position * stride + tap * dilation - left_padding
            is_inside = scalar.apply("And", scalar.less(-1, token), scalar.less(token, length))
            for i in range(inputs_per_group):
                value = source.at((batch, first_input + i, expr.clamp(token, length)))
                padded = scalar.apply("Where", is_inside, value, scalar.constant(0))
                total = total + padded * weight.at((channel, i, tap))
        return total

    return ctx.computed(at, [source, weight, bias])


def _causal_conv(ctx: LoweringContext) -> list[Tensor | None]:
    """A depthwise convolution over the state and then the new tokens. The last of those are the next state."""
    source = ctx.program.inline(ctx.input(0), cheap=True)
    weight = ctx.input(1)
    bias = ctx.optional(2)
    past = ctx.optional(3)
    num_taps = weight.shape[2]
    state_shape = ctx.results[1].shape or ()
    dilation = ctx.op.attr("dilation", 1)
    if not isinstance(num_taps, int) or num_taps > _MAX_TAPS:
        raise Unsupported("only short convolutions have a kernel")

    def past_then_new(batch: Dim, channel: Dim, position: Dim) -> Scalar:
        pieces: list[tuple[Dim, Callable[[Dim], Scalar]]] = []
        if state_shape[2] != 0:
            pieces.append((state_shape[2], lambda i: past.at((batch, channel, i)) if past else scalar.constant(0)))
        if source.shape[2] != 0:
            pieces.append((source.shape[2], lambda i: source.at((batch, channel, i))))
        if not pieces or 0 in state_shape[:2]:
            return scalar.constant(0)
        return pick(position, pieces)

    def output_at(index: Index) -> Scalar:
        batch, channel, position = index
        total = bias.at((channel,)) if bias else scalar.constant(0)
        for tap in range(num_taps):
            total = total + past_then_new(batch, channel, position + tap * dilation) * weight.at((channel, 0, tap))
        if ctx.op.attr("activation", "none") == "none":
            return total
        return total * scalar.apply("Sigmoid", total)

    def present_at(index: Index) -> Scalar:
        batch, channel, position = index
        return past_then_new(batch, channel, position + source.shape[2])

    sequences = [source, past] if past else [source]
    present = ctx.program.lazy(state_shape, ctx.dtype, present_at, sequences, computes=False)
    return [ctx.computed(output_at, [*sequences, weight, bias]), present]


LOWERINGS: dict[str, Lowering] = {"Conv": _conv, **dict.fromkeys(STATEFUL_OPS, _causal_conv)}
