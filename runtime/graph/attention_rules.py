"""Shape rules of the attention and rotary embedding ops that exporters write."""

from __future__ import annotations

from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import MICROSOFT, Fact, Op, Rules, Unknown
from runtime.graph.views import with_axis

_SEQUENCE_AXIS = 2  # of `[batch, heads, length, size]`


def split_heads(shape: Shape, heads: int | None) -> Shape:
    """`[batch, heads, length, size]` of an attention operand, which may also be `[batch, length, heads * size]`."""
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or not heads:
        raise Mismatch(f"an attention operand cannot have shape {list(shape)}")
    batch, length, width = shape
    return batch, heads, length, width // heads


def _attention(op: Op) -> list[Fact]:
    """The standard Attention, and `com.microsoft.MultiHeadAttention`."""
    is_standard = not op.node.domain
    heads = op.attr("q_num_heads" if is_standard else "num_heads")
    kv_heads = op.attr("kv_num_heads", heads)
    past_key_slot = 4 if is_standard else 6
    bias_slot = 3 if is_standard else 5
    padding_slot = 4  # of MultiHeadAttention only
    if not op.has(1) or not op.has(2):
        raise Unknown
    batch, query_heads, sequence, _ = split_heads(op.shape(0), heads)
    key = split_heads(op.shape(1), kv_heads)
    value = split_heads(op.shape(2), kv_heads)

    total = op.dims.equal(key[_SEQUENCE_AXIS], value[_SEQUENCE_AXIS])
    if op.has(past_key_slot):
        past_keys = _past_length(op, past_key_slot, key)
        past_values = _past_length(op, past_key_slot + 1, value)
        total = total + op.dims.equal(past_keys, past_values)
    scores = (batch, query_heads, sequence, total)
    if not is_standard and op.has(padding_slot) and len(op.shape(padding_slot)) > 1:
        op.dims.equal(op.shape(padding_slot)[-1], total)
    if op.has(bias_slot):
        op.dims.broadcast(scores, op.shape(bias_slot))

    output: Shape = (batch, query_heads, sequence, value[-1])
    if len(op.shape()) == 3:
        output = (batch, sequence, query_heads * value[-1])
    present_key = with_axis(key, _SEQUENCE_AXIS, total)
    present_value = with_axis(value, _SEQUENCE_AXIS, total)
    return [Fact(op.dtype(), shape) for shape in (output, present_key, present_value, scores)]


def _past_length(op: Op, slot: int, new: Shape) -> Dim:
    """The length of a KV cache, whose other dimensions must be those of the `new` keys or values."""
    past = op.shape(slot)
    for axis in range(4):
        if axis != _SEQUENCE_AXIS:
            op.dims.equal(past[axis], new[axis])
    return past[_SEQUENCE_AXIS]


def _rotary(op: Op) -> list[Fact]:
    slot = 1 if op.node.domain or not op.has(3) else 3  # the positions, or else tables with a row for each token
    if len(op.shape(slot)) > 1 and not op.attr("is_packed_batching", 0):
        tokens = (op.shape()[0], op.shape()[-2])
        op.dims.broadcast(tokens, op.shape(slot)[:2])
    return [Fact(op.dtype(), op.shape())]


RULES: Rules = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    f"{MICROSOFT}.MultiHeadAttention": _attention,
    f"{MICROSOFT}.RotaryEmbedding": _rotary,
}
