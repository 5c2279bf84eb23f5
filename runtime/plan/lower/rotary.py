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

# Which inputs are the cosines, the sines and the positions.
_ONNX_SLOTS = (1, 2, 3)
_MICROSOFT_SLOTS = (2, 3, 1)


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


def _multimodal_position(ctx: LoweringContext, read_stream: Callable[[int], Scalar], pair: Dim) -> Scalar:
    """A pair of channels follows one of three streams of positions. Its section says which."""
    sections = ctx.op.required("mrope_section")
    position = read_stream(0)
    for stream in (1, 2):
        if ctx.op.attr("mrope_layout", 0):  # the streams alternate, until their sections are used up
            is_its_turn = scalar.apply("Equal", scalar.dim(pair % 3), scalar.dim(stream))
            follows_stream = scalar.apply("And", is_its_turn, scalar.less(pair, 3 * sections[stream]))
        else:
            follows_stream = scalar.less(sum(sections[:stream]) - 1, pair)
        position = scalar.apply("Where", follows_stream, read_stream(stream), position)
    return position


def _table_row(ctx: LoweringContext, positions: Tensor, *, batch: Dim, token: Dim, pair: Dim, num_rows: Dim) -> Dim:
    """The row of the cosine and sine tables for a token's pair of channels."""
    tokens_shape = (ctx.shape[0], ctx.shape[-2])

    def read_stream(stream: int) -> Scalar:
        return positions.broadcast((stream, batch, token), (3, *tokens_shape))

    if len(positions.shape) < 2:  # only the first token's position is given
        position = positions.reshaped((), ()) + scalar.dim(token)
    elif len(positions.shape) == 2:
        position = positions.broadcast((batch, token), tokens_shape)
    else:
        ctx.program.index(read_stream(0), num_rows, ctx.node)  # has the host check all three streams
        position = _multimodal_position(ctx, read_stream, pair)
    return ctx.program.index(position, num_rows, ctx.node)


def _head_size(ctx: LoweringContext, cos: Tensor) -> Dim:
    if len(ctx.shape) == 4:
        return ctx.shape[-1]
    num_heads: int = ctx.op.attr("num_heads", 0)
    return ctx.shape[-1] // num_heads if num_heads else 2 * cos.shape[-1]


def _rotary(ctx: LoweringContext) -> Tensor:
    source = ctx.input(0)
    slots = _MICROSOFT_SLOTS if ctx.node.domain else _ONNX_SLOTS
    cos, sin, positions = map(ctx.optional, slots)
    if cos is None or sin is None or ctx.op.attr("is_packed_batching", 0) or ctx.op.attr("scale", 1.0) != 1.0:
        raise Unsupported("no kernel takes packed batching or a scale")
    head_size = _head_size(ctx, cos)
    interleaved = bool(ctx.op.attr("interleaved", 0))
    width = ctx.op.attr("rotary_embedding_dim", 0) or 2 * cos.shape[-1]
    if not isinstance(width, int):
        raise Unsupported("the width of its tables varies")

    def at(index: Index) -> Scalar:
        batch = index[0]
        token = index[-2]
        channel = index[-1] % head_size
        head_start = index[-1] - channel

        def read(other_channel: Dim) -> Scalar:
            return source.at((*index[:-1], head_start + other_channel))

        def table(pair: Dim) -> tuple[Scalar, Scalar]:
            entry: Index
            if positions:
                entry = (_table_row(ctx, positions, batch=batch, token=token, pair=pair, num_rows=cos.shape[0]), pair)
            else:  # the tables have an entry for each token, and may be shared by the batch
                entry = (0 if cos.shape[0] == 1 else batch, token, pair)
            return cos.at(entry), sin.at(entry)

        return rotated(read, table, channel, width=width, interleaved=interleaved)

    return ctx.computed(at, [ctx.program.inline(source, cheap=True), cos, sin, positions])


LOWERINGS: dict[str, Lowering] = dict.fromkeys(
    ("RotaryEmbedding", f"{MICROSOFT}.RotaryEmbedding", f"{MICROSOFT}.MRotaryEmbedding"), _rotary
)
