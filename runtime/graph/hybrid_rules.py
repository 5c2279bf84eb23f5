"""Shape rules of the ops that surround a recurrence: convolutions, gates, and `LinearAttention`."""

from __future__ import annotations

from runtime.graph.dims import Mismatch
from runtime.graph.facts import MICROSOFT, Fact, Op, Rules, Unknown

# Attributes of CausalConvWithState for which the rule knows only the default.
_CAUSAL_CONV_DEFAULTS = {
    "ndim": 1,
    "state_window": 0,
    "channels_last": 0,
    "state_update_capacity": 0,
    "state_length": 0,
    "state_channels_last": -1,
    "input_channel_offset": 0,
    "input_channels": 0,
}


def _conv(op: Op) -> list[Fact]:
    source = op.shape(0)
    weight = op.shape(1)
    if op.attr("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unknown
    rank = len(source) - 2
    op.dims.equal(source[1], weight[1] * op.attr("group", 1))
    op.require(2, weight[0])
    pads = op.attr("pads", [0] * 2 * rank)
    strides = op.attr("strides", [1] * rank)
    dilations = op.attr("dilations", [1] * rank)
    lengths = []
    for axis in range(rank):
        padded = source[2 + axis] + pads[axis] + pads[rank + axis]
        reach = dilations[axis] * (weight[2 + axis] - 1)
        lengths.append((padded - reach - 1) // strides[axis] + 1)
    if any(op.dims.holds(length) is False for length in lengths):
        raise Mismatch("the input is shorter than the kernel")
    return [Fact(op.dtype(), (source[0], weight[0], *lengths))]


def _causal_conv(op: Op) -> list[Fact]:
    if any(op.attr(name, default) != default for name, default in _CAUSAL_CONV_DEFAULTS.items()):
        raise Unknown
    source = op.shape()
    kernel_size = op.shape(1)[-1]
    batch, channels, _ = source
    state = (batch, channels, (kernel_size - 1) * op.attr("dilation", 1))
    op.require(1, channels, 1, kernel_size)
    op.require(2, channels)
    op.require(3, *state)
    return [Fact(op.dtype(), source), Fact(op.dtype(), state)]


def _linear_attention(op: Op) -> list[Fact]:
    if op.attr("state_window", 0):
        raise Unknown
    query = op.shape()
    heads = op.required("q_num_heads")
    kv_heads = op.required("kv_num_heads")
    batch, sequence, width = query
    key_size = width // heads
    value_size = op.shape(2)[-1] // kv_heads
    state = (batch, kv_heads, key_size, value_size)
    op.require(3, *state)
    output = (batch, sequence, max(heads, kv_heads) * value_size)
    return [Fact(op.dtype(), output), Fact(op.dtype(3 if op.has(3) else 0), state)]


def _gate(op: Op) -> list[Fact]:
    for slot in (1, 2):
        op.require(slot, op.shape()[-1])
    op.require(3, *op.shape())
    return [Fact(op.dtype(), op.shape())] * 2


def _gated_norm(op: Op) -> list[Fact]:
    op.require(2, *op.shape())
    op.dims.equal(op.shape()[-1] % op.shape(1)[0], 0)
    return [Fact(op.dtype(), op.shape())]


RULES: Rules = {
    "CausalConvWithState": _causal_conv,
    "Conv": _conv,
    "LinearAttention": _linear_attention,
    f"{MICROSOFT}.CausalConvWithState": _causal_conv,
    f"{MICROSOFT}.GatedRMSNorm": _gated_norm,
    f"{MICROSOFT}.LinearAttention": _linear_attention,
    f"{MICROSOFT}.LinearAttentionGate": _gate,
    f"{MICROSOFT}.MRotaryEmbedding": lambda op: [Fact(op.dtype(), op.shape())],
}
