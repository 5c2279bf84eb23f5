"""Lowerings of convolutions: `Conv`, and the short causal one that comes before a recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Index
from runtime.graph.hybrid_rules import Slide, slides
from runtime.plan.ir import scalar
from runtime.plan.ir.matmul import store_sums
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor, is_inside, pick
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.matmul.projection import in_bindings, project
from runtime.plan.lower.tiled_matmul import tiled_matmul

_MAX_TAPS = 32  # multiplications for each output, up to which they are unrolled
# Patches are stored if they have few elements in all, or few times those of the input.
_FEW_ELEMENTS = 1 << 25
_FEW_TIMES = 4
STATEFUL_OPS = ("CausalConvWithState", f"{MICROSOFT}.CausalConvWithState")


@dataclass(frozen=True)
class _Patches:
    """What a convolution multiplies by its weight: for each output position, the channels under each tap."""

    source: Tensor
    slides: Sequence[Slide]
    shape: Shape  # of a patch: a group's channels, and the kernel's taps along each axis

    @property
    def size(self) -> Dim:
        return expr.product(self.shape)

    @property
    def positions(self) -> Shape:
        return tuple(slide.positions for slide in self.slides)

    def element(self, batch: Dim, group: Dim, position: Index, depth: Dim) -> Scalar:
        channel, *taps = expr.unravel(depth, self.shape)
        index = [batch, group * self.shape[0] + channel]
        for slide, step, tap in zip(self.slides, position, taps, strict=True):
            index.append(step * slide.stride + tap * slide.dilation - slide.padding)
        lengths = self.source.shape[2:]
        nearest = (*index[:2], *map(expr.clamp, index[2:], lengths))
        inside = is_inside(tuple(index[2:]), lengths)
        return scalar.select(inside, lambda: self.source.at(nearest), lambda: scalar.constant(0))


def _conv(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    weight = ctx.input(1)
    bias = ctx.optional(2)
    patches = _Patches(program.inline(ctx.input(0), cheap=True), slides(ctx.op), weight.shape[1:])
    groups = ctx.op.attr("group", 1)
    all_patches = program.total_bound(expr.product((ctx.shape[0], *patches.positions, patches.size)))
    room = max(_FEW_ELEMENTS, _FEW_TIMES * program.total_bound(patches.source.count))
    if patches.size in range(_MAX_TAPS + 1):
        sums = _unrolled(ctx, patches, groups)
    elif groups == 1 and weight.array is not None and all_patches <= room:
        sums = _as_matmul(ctx, patches, weight.array)
    else:
        sums = _tiled(ctx, patches, groups)
    if bias is None:
        return sums
    return ctx.computed(lambda index: sums.at(index) + bias.at(index[1:2]), [sums, bias])


def _unrolled(ctx: LoweringContext, patches: _Patches, groups: int) -> Tensor:
    weight = ctx.input(1)
    (size,) = expr.fixed([patches.size])

    def at(index: Index) -> Scalar:
        batch, channel = index[:2]
        group = channel // (ctx.shape[1] // groups)
        total = scalar.constant(0)
        for depth in range(size):
            factor = weight.at((channel, *expr.unravel(depth, patches.shape)))
            total = total + patches.element(batch, group, index[2:], depth) * factor
        return total

    return ctx.computed(at, [patches.source, weight])


def _as_matmul(ctx: LoweringContext, patches: _Patches, weight: np.ndarray) -> Tensor:
    """The patches are stored as the rows of a matrix, so that any matmul route can serve."""
    shape = (ctx.shape[0], *patches.positions, patches.size)
    rows = ctx.lazy(shape, lambda at: patches.element(at[0], 0, at[1:-1], at[-1]), [patches.source], computes=False)
    rows.label = "Conv (patches)"
    project(ctx, in_bindings(ctx, weight.reshape(len(weight), -1)), {ctx.node: len(weight)}, rows)
    channels_last = ctx.values.projections[ctx.node]
    return Tensor(ctx.shape, ctx.dtype, lambda index: channels_last((index[0], *index[2:], index[1])))


def _tiled(ctx: LoweringContext, patches: _Patches, groups: int) -> Tensor:
    """A product for each group of each input. The kernel gathers the patches as it reads them."""
    program = ctx.program
    weight = program.inline(ctx.input(1), cheap=True)
    products = ctx.shape[0] * groups
    channels = ctx.shape[1] // groups
    positions = expr.product(patches.positions)
    result, buffer = program.result(ctx.shape, ctx.dtype)

    def left(product: Dim, channel: Dim, depth: Dim) -> Scalar:
        return weight.at((product % groups * channels + channel, *expr.unravel(depth, patches.shape)))

    def right(product: Dim, depth: Dim, position: Dim) -> Scalar:
        return patches.element(product // groups, product % groups, expr.unravel(position, patches.positions), depth)

    store = store_sums(buffer, rows=products * channels, columns=positions, stride=positions)
    kernel = tiled_matmul(
        program, "Conv", batch=products, m=channels, n=positions, k=patches.size, left=left, right=right, epilogue=store
    )
    program.steps.append(kernel)
    return result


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
