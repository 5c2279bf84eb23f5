"""The static description of a GatedDeltaNet node, and the shapes that it accepts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Fact, Op, Unknown

GateActivation = Literal["softplus", "sigmoid"]

OP_TYPE = "GatedDeltaNet"
# The `update_rule` attribute, by a geometry's `(gated, delta)`.
UPDATE_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
_GATE_ACTIVATIONS: dict[str, GateActivation | None] = {
    "none": None,
    "softplus": "softplus",
    "qwen": "softplus",
    "sigmoid": "sigmoid",
    "kda": "sigmoid",
}
_BETA_ACTIVATIONS = ("none", "sigmoid")
_MAX_CAPTURE_CAPACITY = 8


class Slot(IntEnum):
    """The positions of the op's inputs. Without KEY, QUERY holds the queries, keys and values packed together."""

    QUERY = 0
    KEY = 1
    VALUE = 2
    CU_SEQLENS = 3
    DECAY = 4
    BETA = 5
    STATE = 6
    A_LOG = 7
    DT_BIAS = 8
    CAPTURE_COUNT = 9
    CAPTURE_ACTIVE = 10


class CaptureWidths(NamedTuple):
    """How many numbers one captured token adds to each section of the `state_update` output."""

    decays: int
    keys: int
    deltas: int


class CaptureLayout(NamedTuple):
    """A request's row of `state_update`: the decays of all captured tokens, then their keys, then their deltas."""

    keys_start: int
    deltas_start: int
    size: int


class _HeadSizes(NamedTuple):
    key_heads: int
    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class Geometry:
    dtype: ir.DataType
    key_heads: int  # of the queries and the keys
    heads: int  # of the values and the state
    key_size: int
    value_size: int
    scale: float
    gated: bool = True  # the state decays before each token
    delta: bool = True  # a token writes beta times the difference from what the state holds for its key
    per_key: bool = False  # a decay for each key channel, not one for each head
    qk_l2_norm: bool = False  # queries and keys are scaled to unit length
    gate_activation: GateActivation | None = None  # makes the log-decay from the decay input
    capture_capacity: int = 0  # the leading tokens of each request that `state_update` has room for

    @property
    def group(self) -> int:
        """The value heads that share one key head."""
        return self.heads // self.key_heads

    @property
    def decays_per_head(self) -> int:
        return self.key_size if self.per_key else 1

    @property
    def capture_widths(self) -> CaptureWidths:
        return CaptureWidths(
            decays=self.heads * self.decays_per_head,
            keys=self.key_heads * self.key_size,
            deltas=self.heads * self.value_size,
        )

    @property
    def capture_layout(self) -> CaptureLayout:
        widths = self.capture_widths
        return CaptureLayout(
            keys_start=self.capture_capacity * widths.decays,
            deltas_start=self.capture_capacity * (widths.decays + widths.keys),
            size=self.capture_capacity * sum(widths),
        )


def token_axes(op: Op) -> Shape:
    """`(tokens,)` or `(batch, sequence)`."""
    channel_axes = 2 if op.has(Slot.KEY) else 1
    axes = op.shape()[:-channel_axes]
    if len(axes) not in (1, 2):
        raise Mismatch("the query must have one axis of tokens, or a batch and a sequence")
    return axes


def _head_sizes(op: Op) -> _HeadSizes:
    if op.has(Slot.KEY):
        key_heads, key_size = op.shape(Slot.QUERY)[-2:]
        heads, value_size = op.shape(Slot.VALUE)[-2:]
    else:
        if not op.has(Slot.STATE) or len(op.shape(Slot.STATE)) != 4:
            raise Mismatch("packed queries, keys and values need an initial state of rank 4")
        _, heads, value_size, key_size = op.shape(Slot.STATE)
        packed_width = op.shape(Slot.QUERY)[-1]
        key_heads = (packed_width - heads * value_size) // (2 * key_size)
        op.dims.equal(packed_width, 2 * key_heads * key_size + heads * value_size)
    if expr.symbols(key_heads, heads, key_size, value_size):
        raise Unknown
    sizes = _HeadSizes(*expr.fixed((key_heads, heads, key_size, value_size)))
    if min(sizes) < 1 or sizes.heads % sizes.key_heads:
        raise Mismatch(f"{heads} value heads cannot share {key_heads} key heads")
    return sizes


def _capture_capacity(op: Op) -> int:
    capacity = op.attr("state_update_capacity", 0)
    if not 0 <= capacity <= _MAX_CAPTURE_CAPACITY or op.has(Slot.CAPTURE_COUNT) != (capacity > 0):
        raise Mismatch(
            f"capture_count goes with a state_update_capacity from 1 to {_MAX_CAPTURE_CAPACITY}, and only with one"
        )
    return capacity


def geometry_of(op: Op) -> Geometry:
    rule = op.attr("update_rule", "gated_delta")
    gate = op.attr("gate_activation", "none")
    beta = op.attr("beta_activation", "none")
    if rule not in UPDATE_RULES.values() or gate not in _GATE_ACTIVATIONS or beta not in _BETA_ACTIVATIONS:
        raise Mismatch("update_rule, gate_activation or beta_activation is not one that the op has")
    gated = "gated" in rule
    delta = "delta" in rule
    if op.has(Slot.DECAY) != gated or op.has(Slot.BETA) != delta:
        raise Mismatch(f"the {rule} rule takes {'a' if gated else 'no'} decay and {'a' if delta else 'no'} beta")
    capture_capacity = _capture_capacity(op)
    sizes = _head_sizes(op)
    return Geometry(
        dtype=op.dtype(),
        key_heads=sizes.key_heads,
        heads=sizes.heads,
        key_size=sizes.key_size,
        value_size=sizes.value_size,
        scale=op.attr("scale", 0.0) or sizes.key_size**-0.5,
        gated=gated,
        delta=delta,
        per_key=gated and len(op.shape(Slot.DECAY)) == len(token_axes(op)) + 2,
        qk_l2_norm=bool(op.attr("qk_l2_norm", 0)),
        gate_activation=_GATE_ACTIVATIONS[gate] if gated else None,
        capture_capacity=capture_capacity,
    )


def requests_of(op: Op) -> Dim:
    """The number of requests, from `cu_seqlens`, the batch axis or the initial state."""
    tokens = token_axes(op)
    if op.has(Slot.CU_SEQLENS):
        if len(tokens) != 1 or not _may_be_offsets(op):
            raise Mismatch("cu_seqlens is a vector of two or more offsets into one axis of tokens")
        return op.shape(Slot.CU_SEQLENS)[0] - 1
    if len(tokens) == 2:
        return tokens[0]
    if not op.has(Slot.STATE):
        raise Mismatch("without cu_seqlens, the initial state must give the number of requests")
    requests = op.shape(Slot.STATE)[0]
    remainder = tokens[0] % requests
    if op.dims.holds(-remainder) is False:
        raise Mismatch("the tokens do not divide evenly among the requests")
    return requests


def _may_be_offsets(op: Op) -> bool:
    shape = op.shape(Slot.CU_SEQLENS)
    return len(shape) == 1 and op.dims.holds(shape[0] - 2) is not False


def _gate_parameters_fit(op: Op, geometry: Geometry) -> bool:
    if op.shape(Slot.A_LOG) != (geometry.heads,):
        return False
    return expr.product(op.shape(Slot.DT_BIAS)) in (geometry.heads, geometry.heads * geometry.decays_per_head)


def output_facts(op: Op) -> list[Fact]:
    """Checks the inputs' shapes, and describes the output, the final state and `state_update`."""
    geometry = geometry_of(op)
    tokens = token_axes(op)
    requests = requests_of(op)
    if 0 in tokens:
        raise Mismatch("there are no tokens")
    value_shape = (*tokens, geometry.heads, geometry.value_size)
    state_shape = (requests, geometry.heads, geometry.value_size, geometry.key_size)
    decay_channels = (geometry.key_size,) if geometry.per_key else ()
    op.require(Slot.KEY, *tokens, geometry.key_heads, geometry.key_size)
    op.require(Slot.VALUE, *value_shape)
    op.require(Slot.DECAY, *tokens, geometry.heads, *decay_channels)
    op.require(Slot.BETA, *tokens, geometry.heads)
    op.require(Slot.STATE, *state_shape)
    op.require(Slot.CAPTURE_COUNT, requests)
    if geometry.gate_activation and not _gate_parameters_fit(op, geometry):
        raise Mismatch("a_log needs a number for each head, and dt_bias one for each head or each decay")
    update_shape = (requests, geometry.capture_capacity * sum(geometry.capture_widths))
    return [
        Fact(geometry.dtype, value_shape),
        Fact(ir.DataType.FLOAT, state_shape),
        Fact(ir.DataType.FLOAT, update_shape),
    ]
