"""Shape rules of the ops that surround a recurrence: convolutions, gates, and `LinearAttention`."""

from __future__ import annotations

from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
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


class Slide(NamedTuple):
    """How a convolution's kernel moves along one axis."""

    padding: Dim  # before the input
    stride: int
    dilation: int
    positions: Dim


def slides(op: Op) -> list[Slide]:
    lengths = op.shape(0)[2:]
    rank = len(lengths)
    pads = op.attr("pads", [0] * 2 * rank)
    strides = op.attr("strides", [1] * rank)
    dilations = op.attr("dilations", [1] * rank)
    mode = op.attr("auto_pad", "NOTSET")
    if not len(pads) == 2 * len(strides) == 2 * len(dilations) == 2 * rank or len(op.shape(1)) != rank + 2:
        raise Mismatch(f"its weight, pads, strides and dilations are not all for {rank} axes")
    if min((*strides, *dilations), default=0) < 1:
        raise Mismatch("strides and dilations must be positive")
    found = []
    for axis, length in enumerate(lengths):
        stride = strides[axis]
        span = dilations[axis] * (op.shape(1)[2 + axis] - 1) + 1
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            positions = expr.ceil_div(length, stride)
            both_ends = expr.maximum((positions - 1) * stride + span - length, 0)
            padding = both_ends // 2 if mode == "SAME_UPPER" else expr.ceil_div(both_ends, 2)
        else:
            padding = pads[axis]
            positions = (padding + length + pads[rank + axis] - span) // stride + 1
        found.append(Slide(padding, stride, dilations[axis], positions))
    return found


def _conv(op: Op) -> list[Fact]:
    positions = [slide.positions for slide in slides(op)]
    source = op.shape(0)
    weight = op.shape(1)
    op.dims.equal(source[1], weight[1] * op.attr("group", 1))
    op.require(2, weight[0])
    if any(op.dims.holds(count) is False for count in positions):
        raise Mismatch("the input is shorter than the kernel")
    return [Fact(op.dtype(), (source[0], weight[0], *positions))]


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


class LinearHeads(NamedTuple):
    """The head counts and sizes of a `LinearAttention` node."""

    query: int
    key: int
    value: int  # also of the state, the decay and beta
    key_size: Dim
    value_size: Dim

    @property
    def output(self) -> int:
        return max(self.query, self.value)


def linear_heads(op: Op) -> LinearHeads:
    """In `com.microsoft` the key may have fewer heads than `kv_num_heads`, and only its width tells."""
    query = op.required("q_num_heads")
    kv = op.required("kv_num_heads")
    value = op.attr("v_num_heads", 0) or kv
    if min(query, kv, value) < 1 or max(query, value) % min(query, value):
        raise Mismatch("its head counts must be positive, and one a multiple of the other")
    if op.attr("v_num_heads", 0) and (query != kv or value % kv):
        raise Mismatch("v_num_heads must be a multiple of kv_num_heads, and q_num_heads equal to that")
    key_size = op.shape()[-1] // query
    value_size = op.shape(2)[-1] // value
    op.dims.equal(op.shape()[-1], query * key_size)
    op.dims.equal(op.shape(2)[-1], value * value_size)
    key = op.shape(1)[-1] // key_size
    if not isinstance(key, int):
        key = kv
    if key < 1 or value % key:
        raise Mismatch(f"{key} key heads cannot serve {value} value heads")
    return LinearHeads(query, key, value, key_size, value_size)


def _linear_attention(op: Op) -> list[Fact]:
    """The output, the last state, and the state after each token."""
    if op.attr("state_window", 0):
        raise Unknown
    heads = linear_heads(op)
    batch, sequence, _ = op.shape()
    state = (heads.value, heads.key_size, heads.value_size)
    op.require(1, batch, sequence, heads.key * heads.key_size)
    op.require(2, batch, sequence, heads.value * heads.value_size)
    op.require(3, batch, *state)
    state_type = op.dtype(3 if op.has(3) else 0)
    return [
        Fact(op.dtype(), (batch, sequence, heads.output * heads.value_size)),
        Fact(state_type, (batch, *state)),
        Fact(state_type, (batch, sequence, *state)),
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
