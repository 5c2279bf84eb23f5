"""The static description of a GroupQueryAttention node, and the shapes that it accepts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Fact, Op, Unknown

OP_TYPE = "GroupQueryAttention"

Slot = IntEnum(
    "Slot",
    "QUERY KEY VALUE PAST_KEY PAST_VALUE SEQLENS_K TOTAL COS SIN POSITIONS BIAS SINK K_SCALE V_SCALE Q_NORM K_NORM"
    " QUERY_SEQLENS",
    start=0,
)


@dataclass(frozen=True)
class Geometry:
    dtype: ir.DataType
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    window: int | None = None  # the keys that a query sees, its own included
    softcap: float = 0.0
    rotary: int = 0  # rotated channels of each head
    interleaved: bool = False
    unsupported: str | None = None  # a feature of the schema that no GPU route has

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def _unsupported(op: Op) -> str | None:
    features = {
        "a quantized cache": op.has(Slot.K_SCALE) or (op.has(Slot.PAST_KEY) and op.dtype(Slot.PAST_KEY) != op.dtype()),
        "QK norm inside the node": op.has(Slot.Q_NORM),
        "sliding_window_cache": op.attr("sliding_window_cache", 0),
        "qk_output": op.attr("qk_output", 0),
        "keys of another length than the queries": op.has(Slot.KEY) and op.shape(Slot.KEY)[1] == 0,
    }
    return next((feature for feature, used in features.items() if used), None)


def geometry_of(op: Op) -> Geometry:
    heads, kv_heads = op.required("num_heads"), op.required("kv_num_heads")
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise Mismatch(f"{heads} heads cannot share {kv_heads} key heads")
    if len(op.shape()) != 3:
        raise Mismatch("the query must have rank 3")
    width, packed = op.shape()[2], heads if op.has(Slot.KEY) else heads + 2 * kv_heads
    rotary = 2 * op.shape(Slot.COS)[1] if op.attr("do_rotary", 0) else 0
    if not isinstance(width, int) or not isinstance(rotary, int):
        raise Unknown
    size = width // packed
    if width % packed or not size or rotary > size:
        raise Mismatch(f"a query of width {width} does not hold {packed} heads with {rotary} rotated channels")
    window = op.attr("local_window_size", -1)
    return Geometry(
        op.dtype(),
        heads,
        kv_heads,
        size,
        scale=op.attr("scale", 0.0) or size**-0.5,
        causal=bool(op.attr("causal", 1)),
        window=window if window >= 0 else None,
        softcap=op.attr("softcap", 0.0),
        rotary=rotary,
        interleaved=bool(op.attr("rotary_interleaved", 0)),
        unsupported=_unsupported(op),
    )


def output_facts(op: Op) -> list[Fact]:
    geometry = geometry_of(op)
    batch, sequence, _ = op.shape()
    output = Fact(geometry.dtype, (batch, sequence, geometry.heads * geometry.head_size))
    has_past = op.has(Slot.PAST_KEY)
    past = op.shape(Slot.PAST_KEY)[2] if has_past else 0
    known = op.fact(Slot.TOTAL).contents is not None
    total = op.values(Slot.TOTAL)[0] if known else past + sequence
    if geometry.unsupported:
        like = (
            op.fact(Slot.PAST_KEY)
            if has_past
            else Fact(geometry.dtype, (batch, geometry.kv_heads, 0, geometry.head_size))
        )
        shape = like.shape or ()
        length = past if op.attr("sliding_window_cache", 0) else expr.maximum(past, total)
        present = Fact(like.dtype, (*shape[:2], length, *shape[3:]))
    else:
        for slot in (Slot.KEY, Slot.VALUE):
            op.require(slot, batch, sequence, geometry.kv_heads * geometry.head_size)
        for slot in (Slot.PAST_KEY, Slot.PAST_VALUE):
            op.require(slot, batch, geometry.kv_heads, past, geometry.head_size)
        op.require(Slot.SINK, geometry.heads)
        op.require(Slot.QUERY_SEQLENS, batch)
        op.dims.equal(expr.product(op.shape(Slot.SEQLENS_K)), batch)
        present = Fact(geometry.dtype, (batch, geometry.kv_heads, expr.maximum(past, total), geometry.head_size))
        if op.has(Slot.BIAS):
            op.dims.broadcast((batch, geometry.heads), op.shape(Slot.BIAS)[:2])
            op.require(Slot.BIAS, *op.shape(Slot.BIAS)[:2], sequence, total if known else op.shape(Slot.BIAS)[-1])
    return [output, present, present, Fact(geometry.dtype, (batch, geometry.heads, sequence, total))]
