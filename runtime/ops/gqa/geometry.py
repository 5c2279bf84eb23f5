"""The static description of a GroupQueryAttention node, and the shapes that it accepts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Fact, Op, Unknown
from runtime.ops.heads import head_counts

OP_TYPE = "GroupQueryAttention"

_CACHE_BITS = {ir.DataType.INT8: 8, ir.DataType.FLOAT8E4M3FN: 8, ir.DataType.UINT8: 4}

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
    cache_dtype: ir.DataType | None = None  # of a quantized cache
    cache_bits: int = 0
    normalises: bool = False  # queries and new keys, before they are rotated
    evicts: bool = False  # the cache holds only the latest tokens
    shares_kv: bool = False  # there are no new keys: the past already holds those of the queries' tokens
    scores: int = 0  # an output of the scores before (1) or after (2) the softmax

    @property
    def unsupported(self) -> str | None:
        """A combination that the schema does not define."""
        return (
            "qk_output or borrowed keys with sliding_window_cache"
            if self.evicts and (self.scores or self.shares_kv)
            else None
        )

    @property
    def stored(self) -> ir.DataType:
        return self.cache_dtype or self.dtype

    @property
    def row_size(self) -> int:
        """The cache's elements for each token and head."""
        return (self.head_size + 1) // 2 if self.cache_bits == 4 else self.head_size

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


def _cache_bits(op: Op) -> int:
    """0 for a cache of the queries' type."""
    cache = op.dtype(Slot.PAST_KEY) if op.has(Slot.PAST_KEY) else op.dtype()
    kinds = {op.attr(name, "NONE") for name in ("k_quant_type", "v_quant_type")}
    if cache == op.dtype() and kinds == {"NONE"}:
        return 0
    bits = op.attr("kv_cache_bit_width", 0) or _CACHE_BITS.get(cache)
    if bits is None or _CACHE_BITS.get(cache) != bits or not kinds <= {"PER_TENSOR", "PER_CHANNEL"}:
        raise Mismatch(
            "a quantized cache is a past of 8 bits in int8 or float8e4m3fn, or of 4 in uint8, with both quant types"
        )
    if not (op.has(Slot.K_SCALE) and op.has(Slot.V_SCALE)):
        raise Mismatch("a quantized cache needs k_scale and v_scale")
    return int(bits)


def geometry_of(op: Op) -> Geometry:
    heads, kv_heads = head_counts(op)
    width, packed = op.shape()[2], heads if op.has(Slot.KEY) else heads + 2 * kv_heads
    rotary = 2 * op.shape(Slot.COS)[1] if op.attr("do_rotary", 0) else 0
    if not isinstance(width, int) or not isinstance(rotary, int):
        raise Unknown
    size = width // packed
    if width % packed or not size or rotary > size:
        raise Mismatch(f"a query of width {width} does not hold {packed} heads with {rotary} rotated channels")
    window, bits = op.attr("local_window_size", -1), _cache_bits(op)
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
        cache_dtype=op.dtype(Slot.PAST_KEY) if bits else None,
        cache_bits=bits,
        normalises=op.has(Slot.Q_NORM),
        evicts=bool(op.attr("sliding_window_cache", 0)),
        shares_kv=op.has(Slot.KEY) and op.shape(Slot.KEY)[1] == 0 and op.shape()[1] != 0,
        scores=op.attr("qk_output", 0) if len(op.node.outputs) > 3 else 0,
    )


def output_facts(op: Op) -> list[Fact]:
    g, (batch, sequence, _) = geometry_of(op), op.shape()
    output = Fact(g.dtype, (batch, sequence, g.heads * g.head_size))
    past = op.shape(Slot.PAST_KEY)[2] if op.has(Slot.PAST_KEY) else 0
    known = op.fact(Slot.TOTAL).contents is not None
    total = op.values(Slot.TOTAL)[0] if known else past if g.shares_kv else past + sequence
    for slots, shape in (
        ((Slot.KEY, Slot.VALUE), (batch, 0 if g.shares_kv else sequence, g.kv_heads * g.head_size)),
        ((Slot.PAST_KEY, Slot.PAST_VALUE), (batch, g.kv_heads, past, g.row_size)),
        ((Slot.Q_NORM, Slot.K_NORM), (g.head_size,)),
    ):
        if op.has(slots[0]) != op.has(slots[1]):
            raise Mismatch(f"inputs {int(slots[0])} and {int(slots[1])} are given together or not at all")
        for slot in slots:
            op.require(slot, *shape)
    for slot, name in ((Slot.K_SCALE, "k_quant_type"), (Slot.V_SCALE, "v_quant_type")) if g.cache_bits else ():
        op.dims.equal(expr.product(op.shape(slot)), 1 if op.attr(name) == "PER_TENSOR" else g.kv_heads * g.head_size)
    if g.evicts and (not g.window or op.dims.holds(past - g.window) is False):
        raise Mismatch("sliding_window_cache needs a local_window_size, and a past with room for that many tokens")
    op.require(Slot.SINK, g.heads)
    op.require(Slot.QUERY_SEQLENS, batch)
    op.dims.equal(expr.product(op.shape(Slot.SEQLENS_K)), batch)
    present = Fact(g.stored, (batch, g.kv_heads, past if g.evicts else expr.maximum(past, total), g.row_size))
    if op.has(Slot.BIAS):
        op.dims.broadcast((batch, g.heads), op.shape(Slot.BIAS)[:2])
        op.require(Slot.BIAS, *op.shape(Slot.BIAS)[:2], sequence, total if known else op.shape(Slot.BIAS)[-1])
    return [output, present, present, Fact(g.dtype, (batch, g.heads, sequence, total))]
