"""Shape rules of the ops that surround a recurrence: convolutions, gates, and `LinearAttention`."""

from __future__ import annotations

from collections.abc import Callable

from runtime.graph.dims import Mismatch
from runtime.graph.facts import MICROSOFT, Fact, Op, Unknown

_EXTENDED_CONV = {"ndim": 1, "state_window": 0, "channels_last": 0, "state_update_capacity": 0, "state_length": 0}
_EXTENDED_CONV |= {"state_channels_last": -1, "input_channel_offset": 0, "input_channels": 0}


def _conv(op: Op) -> list[Fact]:
    source, weight = op.shape(0), op.shape(1)
    if op.attr("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unknown
    rank = len(source) - 2
    op.dims.equal(source[1], weight[1] * op.attr("group", 1))
    op.require(2, weight[0])
    pads, strides, gaps = (
        op.attr("pads", [0] * 2 * rank),
        op.attr("strides", [1] * rank),
        op.attr("dilations", [1] * rank),
    )
    lengths = [
        (source[2 + a] + pads[a] + pads[rank + a] - gaps[a] * (weight[2 + a] - 1) - 1) // strides[a] + 1
        for a in range(rank)
    ]
    if any(op.dims.holds(length) is False for length in lengths):
        raise Mismatch("the input is shorter than the kernel")
    return [Fact(op.dtype(), (source[0], weight[0], *lengths))]


def _causal_conv(op: Op) -> list[Fact]:
    if any(op.attr(name, usual) != usual for name, usual in _EXTENDED_CONV.items()):
        raise Unknown
    (batch, channels, _), taps = op.shape(), op.shape(1)[-1]
    state = (batch, channels, (taps - 1) * op.attr("dilation", 1))
    op.require(1, channels, 1, taps)
    op.require(2, channels)
    op.require(3, *state)
    return [Fact(op.dtype(), op.shape()), Fact(op.dtype(), state)]


def _linear_attention(op: Op) -> list[Fact]:
    if op.attr("state_window", 0):
        raise Unknown
    (batch, sequence, width), heads, kv_heads = op.shape(), op.required("q_num_heads"), op.required("kv_num_heads")
    state = (batch, kv_heads, width // heads, op.shape(2)[-1] // kv_heads)
    op.require(3, *state)
    return [
        Fact(op.dtype(), (batch, sequence, max(heads, kv_heads) * state[3])),
        Fact(op.dtype(3 if op.has(3) else 0), state),
    ]


def _gate(op: Op) -> list[Fact]:
    for slot in (1, 2):
        op.require(slot, op.shape()[-1])
    op.require(3, *op.shape())
    return [Fact(op.dtype(), op.shape())] * 2


def _gated_norm(op: Op) -> list[Fact]:
    op.require(2, *op.shape())
    op.dims.equal(op.shape()[-1] % op.shape(1)[0], 0)
    return [Fact(op.dtype(), op.shape())]


RULES: dict[str, Callable[[Op], list[Fact]]] = {
    "CausalConvWithState": _causal_conv,
    "Conv": _conv,
    "LinearAttention": _linear_attention,
    f"{MICROSOFT}.CausalConvWithState": _causal_conv,
    f"{MICROSOFT}.GatedRMSNorm": _gated_norm,
    f"{MICROSOFT}.LinearAttention": _linear_attention,
    f"{MICROSOFT}.LinearAttentionGate": _gate,
    f"{MICROSOFT}.MRotaryEmbedding": lambda op: [Fact(op.dtype(), op.shape())],
}
