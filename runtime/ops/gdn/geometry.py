"""The static description of a GatedDeltaNet node, and the shapes that it accepts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Fact, Op, Unknown

OP_TYPE = "GatedDeltaNet"
UPDATE_RULES = {(False, False): "linear", (True, False): "gated", (False, True): "delta", (True, True): "gated_delta"}
_GATES = {"none": None, "softplus": "softplus", "qwen": "softplus", "sigmoid": "sigmoid", "kda": "sigmoid"}
_MAX_CAPTURE = 8

Slot = IntEnum(
    "Slot", "QUERY KEY VALUE CU_SEQLENS DECAY BETA STATE A_LOG DT_BIAS CAPTURE_COUNT CAPTURE_ACTIVE", start=0
)


@dataclass(frozen=True)
class Geometry:
    dtype: ir.DataType
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    scale: float
    gated: bool = True
    delta: bool = True
    per_key: bool = False  # a decay for each key channel, not one for each head
    normalises: bool = False
    gate: str | None = None  # the activation that makes the log-decay
    capture: int = 0  # leading transitions of each request that `state_update` has room for

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def capture_widths(self) -> tuple[int, int, int]:
        """Numbers for each transition: decays, keys and deltas."""
        decays = self.heads * (self.key_size if self.per_key else 1)
        return decays, self.key_heads * self.key_size, self.heads * self.value_size


def token_axes(op: Op) -> Shape:
    """`(tokens,)` or `(batch, sequence)`."""
    axes = op.shape()[: -2 if op.has(Slot.KEY) else -1]
    if len(axes) not in (1, 2):
        raise Mismatch("the query must have one axis of tokens, or a batch and a sequence")
    return axes


def _sizes(op: Op) -> tuple[int, ...]:
    if op.has(Slot.KEY):
        (key_heads, key_size), (heads, value_size) = op.shape()[-2:], op.shape(Slot.VALUE)[-2:]
    else:
        if not op.has(Slot.STATE) or len(op.shape(Slot.STATE)) != 4:
            raise Mismatch("packed queries, keys and values need an initial state of rank 4")
        _, heads, value_size, key_size = op.shape(Slot.STATE)
        key_heads = (op.shape()[-1] - heads * value_size) // (2 * key_size)
        op.dims.equal(op.shape()[-1], 2 * key_heads * key_size + heads * value_size)
    if expr.symbols(key_heads, heads, key_size, value_size):
        raise Unknown
    sizes = expr.fixed((key_heads, heads, key_size, value_size))
    if min(sizes) < 1 or sizes[1] % sizes[0]:
        raise Mismatch(f"{heads} value heads cannot share {key_heads} key heads")
    return sizes


def geometry_of(op: Op) -> Geometry:
    rule, gate = op.attr("update_rule", "gated_delta"), op.attr("gate_activation", "none")
    if (
        rule not in UPDATE_RULES.values()
        or gate not in _GATES
        or op.attr("beta_activation", "none") not in ("none", "sigmoid")
    ):
        raise Mismatch("update_rule, gate_activation or beta_activation is not one that the op has")
    gated, delta = "gated" in rule, "delta" in rule
    if (op.has(Slot.DECAY), op.has(Slot.BETA)) != (gated, delta):
        raise Mismatch(f"the {rule} rule takes {'a' if gated else 'no'} decay and {'a' if delta else 'no'} beta")
    capture = op.attr("state_update_capacity", 0)
    if not 0 <= capture <= _MAX_CAPTURE or op.has(Slot.CAPTURE_COUNT) != (capture > 0):
        raise Mismatch(f"capture_count goes with a state_update_capacity from 1 to {_MAX_CAPTURE}, and only with one")
    key_heads, heads, key_size, value_size = _sizes(op)
    return Geometry(
        op.dtype(),
        key_heads,
        heads,
        key_size,
        value_size,
        scale=op.attr("scale", 0.0) or key_size**-0.5,
        gated=gated,
        delta=delta,
        per_key=gated and len(op.shape(Slot.DECAY)) == len(token_axes(op)) + 2,
        normalises=bool(op.attr("qk_l2_norm", 0)),
        gate=_GATES[gate] if gated else None,
        capture=capture,
    )


def requests_of(op: Op) -> Dim:
    tokens = token_axes(op)
    if op.has(Slot.CU_SEQLENS):
        if (
            len(tokens) != 1
            or len(op.shape(Slot.CU_SEQLENS)) != 1
            or op.dims.holds(op.shape(Slot.CU_SEQLENS)[0] - 2) is False
        ):
            raise Mismatch("cu_seqlens is a vector of two or more offsets into one axis of tokens")
        return op.shape(Slot.CU_SEQLENS)[0] - 1
    if len(tokens) == 2:
        return tokens[0]
    if not op.has(Slot.STATE):
        raise Mismatch("without cu_seqlens, the initial state must give the number of requests")
    requests = op.shape(Slot.STATE)[0]
    if op.dims.holds(-(tokens[0] % requests)) is False:
        raise Mismatch("the tokens do not divide evenly among the requests")
    return requests


def output_facts(op: Op) -> list[Fact]:
    g, tokens, requests = geometry_of(op), token_axes(op), requests_of(op)
    if 0 in tokens:
        raise Mismatch("there are no tokens")
    state = (requests, g.heads, g.value_size, g.key_size)
    op.require(Slot.KEY, *tokens, g.key_heads, g.key_size)
    op.require(Slot.VALUE, *tokens, g.heads, g.value_size)
    op.require(Slot.DECAY, *tokens, g.heads, *([g.key_size] if g.per_key else []))
    op.require(Slot.BETA, *tokens, g.heads)
    op.require(Slot.STATE, *state)
    op.require(Slot.CAPTURE_COUNT, requests)
    if g.gate and (
        op.shape(Slot.A_LOG) != (g.heads,) or expr.product(op.shape(Slot.DT_BIAS)) not in (g.heads, g.capture_widths[0])
    ):
        raise Mismatch("a_log needs a number for each head, and dt_bias one for each head or each decay")
    single = ir.DataType.FLOAT
    captured = Fact(single, (requests, g.capture * sum(g.capture_widths)))
    return [Fact(g.dtype, (*tokens, g.heads, g.value_size)), Fact(single, state), captured]
