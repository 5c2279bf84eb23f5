"""The rotary embedding, as an op of its own and inside attention."""

from __future__ import annotations

from collections.abc import Callable

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext


def rotated(
    read: Callable[[Dim], Scalar],
    table: Callable[[Dim], tuple[Scalar, Scalar]],
    channel: Dim,
    *,
    width: int,
    interleaved: bool,
) -> Scalar:
    """One channel of a head whose first `width` channels are rotated in pairs.

    `read` gives a channel of the head, and `table` a pair's cosine and sine. A pair is two neighbors if `interleaved`,
    and otherwise one channel from each half.
    """
    if not width:
        return read(channel)

    def rotate() -> Scalar:
        clamped = expr.minimum(channel, width - 1)
        num_pairs = width // 2
        if interleaved:
            pair = clamped // 2
            side = clamped % 2  # 0 for the pair's first channel, and 1 for its second
            partner = 2 * pair + 1 - side
        else:
            pair = clamped % num_pairs
            side = clamped // num_pairs
            partner = pair + (1 - side) * num_pairs
        cos, sin = table(pair)
        sin_term = read(expr.clamp(partner, width)) * sin
        cos_term = read(channel) * cos
        return cos_term + scalar.apply("Where", scalar.less(side, 1), scalar.apply("Neg", sin_term), sin_term)

    return scalar.select(scalar.less(channel, width), rotate, lambda: read(channel))


def _position(ctx: LoweringContext, positions: Tensor, b: Dim, s: Dim, pair: Dim, rows: Dim) -> Dim:
    """The table row of a pair of channels. With three streams of positions, its section says which it follows."""
    tokens = (ctx.shape[0], ctx.shape[-2])
    if len(positions.shape) < 2:
        return ctx.program.index(positions.reshaped((), ()) + scalar.dim(s), rows, ctx.node)
    if len(positions.shape) == 2:
        return ctx.program.index(positions.broadcast((b, s), tokens), rows, ctx.node)
    sections, position = ctx.op.required("mrope_section"), positions.broadcast((0, b, s), (3, *tokens))
    ctx.program.index(position, rows, ctx.node)  # has the host check all three streams
    for stream in (1, 2):
        follows = scalar.less(sum(sections[:stream]) - 1, pair)
        if ctx.op.attr("mrope_layout", 0):
            turn = scalar.apply("Equal", scalar.dim(pair % 3), scalar.dim(stream))
            follows = scalar.apply("And", turn, scalar.less(pair, 3 * sections[stream]))
        position = scalar.apply("Where", follows, positions.broadcast((stream, b, s), (3, *tokens)), position)
    return ctx.program.index(position, rows, ctx.node)


def _rotary(ctx: LoweringContext) -> Tensor:
    op, source = ctx.op, ctx.input(0)
    cos, sin, positions = (ctx.optional(slot) for slot in ((2, 3, 1) if ctx.node.domain else (1, 2, 3)))
    if cos is None or sin is None or op.attr("is_packed_batching", 0) or op.attr("scale", 1.0) != 1.0:
        raise Unsupported("no kernel takes packed batching or a scale")
    heads = op.attr("num_heads", 0)
    size = ctx.shape[-1] if len(ctx.shape) == 4 else ctx.shape[-1] // heads if heads else 2 * cos.shape[-1]
    width = op.attr("rotary_embedding_dim", 0) or 2 * cos.shape[-1]
    if not isinstance(width, int):
        raise Unsupported("the width of its tables varies")

    def at(index: Index) -> Scalar:
        b, s, d = index[0], index[-2], index[-1] % size

        def table(pair: Dim) -> tuple[Scalar, Scalar]:
            row = (
                (_position(ctx, positions, b, s, pair, cos.shape[0]),)
                if positions
                else (0 if cos.shape[0] == 1 else b, s)
            )
            return cos.at((*row, pair)), sin.at((*row, pair))

        return rotated(
            lambda c: source.at((*index[:-1], index[-1] - d + c)),
            table,
            d,
            width=width,
            interleaved=bool(op.attr("interleaved", 0)),
        )

    return ctx.computed(at, [ctx.program.inline(source, cheap=True), cos, sin, positions])


LOWERINGS: dict[str, Lowering] = dict.fromkeys(
    ("RotaryEmbedding", f"{MICROSOFT}.RotaryEmbedding", f"{MICROSOFT}.MRotaryEmbedding"), _rotary
)
