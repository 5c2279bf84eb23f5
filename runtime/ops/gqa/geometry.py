"""The static description of a GroupQueryAttention node, and the shapes that it accepts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Op, Unknown
from runtime.ops.heads import are_same, head_counts

OP_TYPE = "GroupQueryAttention"

_CACHE_BITS = {ir.DataType.INT8: 8, ir.DataType.FLOAT8E4M3FN: 8, ir.DataType.UINT8: 4}


class Slot(IntEnum):
    """The positions of the node's inputs."""

    QUERY = 0  # without KEY and VALUE, it holds all three, packed
    KEY = 1
    VALUE = 2
    PAST_KEY = 3
    PAST_VALUE = 4
    SEQLENS_K = 5  # each request's tokens, new ones included, minus one
    TOTAL = 6  # the tokens of the longest request
    COS = 7
    SIN = 8
    POSITIONS = 9
    BIAS = 10
    SINK = 11
    K_SCALE = 12
    V_SCALE = 13
    Q_NORM = 14
    K_NORM = 15
    QUERY_SEQLENS = 16  # each request's new tokens, without the padding on the right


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
    cache_bits: int = 0  # of a quantized cache, or 0
    has_qk_norm: bool = False  # queries and new keys get an RMS norm before they are rotated
    evicts: bool = False  # the cache holds only the latest tokens
    shares_kv: bool = False  # there are no new keys: the past already holds those of the queries' tokens
    qk_output: int = 0  # an output of the scores before (1) or after (2) the softmax
    cache_outside: bool = False  # the graph grows the cache itself, and the node only reads the past and the new rows
    latent: bool = False  # all heads share one head of rows, which are keys and values as they are given

    @property
    def unsupported(self) -> str | None:
        """A combination that the schema does not define."""
        if self.evicts and (self.qk_output or self.shares_kv):
            return "qk_output or borrowed keys with sliding_window_cache"
        return None

    @property
    def stored_dtype(self) -> ir.DataType:
        """The type of the cache, quantized or not."""
        return self.cache_dtype or self.dtype

    @property
    def row_size(self) -> int:
        """The cache's elements for each token and head."""
        return (self.head_size + 1) // 2 if self.cache_bits == 4 else self.head_size

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.heads // self.kv_heads


def _cache_bits(op: Op) -> int:
    """0 for a cache of the queries' type."""
    dtype = op.dtype(Slot.PAST_KEY) if op.has(Slot.PAST_KEY) else op.dtype()
    quant_types = {op.attr("k_quant_type", "NONE"), op.attr("v_quant_type", "NONE")}
    if dtype == op.dtype() and quant_types == {"NONE"}:
        return 0
    bits = op.attr("kv_cache_bit_width", 0) or _CACHE_BITS.get(dtype)
    if bits is None or _CACHE_BITS.get(dtype) != bits or not quant_types <= {"PER_TENSOR", "PER_CHANNEL"}:
        raise Mismatch(
            "a quantized cache is a past of 8 bits in int8 or float8e4m3fn, or of 4 in uint8, with both quant types"
        )
    if not (op.has(Slot.K_SCALE) and op.has(Slot.V_SCALE)):
        raise Mismatch("a quantized cache needs k_scale and v_scale")
    return int(bits)


def geometry_of(op: Op) -> Geometry:
    heads, kv_heads = head_counts(op)
    width = op.shape()[2]
    packed_heads = heads if op.has(Slot.KEY) else heads + 2 * kv_heads
    rotary = 2 * op.shape(Slot.COS)[1] if op.attr("do_rotary", 0) else 0
    if not isinstance(width, int) or not isinstance(rotary, int):
        raise Unknown
    head_size = width // packed_heads
    if width % packed_heads or not head_size or rotary > head_size:
        raise Mismatch(f"a query of width {width} does not hold {packed_heads} heads with {rotary} rotated channels")
    window = op.attr("local_window_size", -1)
    cache_bits = _cache_bits(op)
    geometry = Geometry(
        dtype=op.dtype(),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=op.attr("scale", 0.0) or head_size**-0.5,
        causal=bool(op.attr("causal", 1)),
        window=window if window >= 0 else None,
        softcap=op.attr("softcap", 0.0),
        rotary=rotary,
        interleaved=bool(op.attr("rotary_interleaved", 0)),
        cache_dtype=op.dtype(Slot.PAST_KEY) if cache_bits else None,
        cache_bits=cache_bits,
        has_qk_norm=op.has(Slot.Q_NORM),
        evicts=bool(op.attr("sliding_window_cache", 0)),
        shares_kv=op.has(Slot.KEY) and op.shape(Slot.KEY)[1] == 0 and op.shape()[1] != 0,
        qk_output=op.attr("qk_output", 0) if len(op.node.outputs) > 3 else 0,
    )
    if not _takes_rows_as_given(op, geometry):
        return geometry
    values_are_keys = are_same(op, Slot.KEY, Slot.VALUE) and are_same(op, Slot.PAST_KEY, Slot.PAST_VALUE)
    gives_presents = any(output.uses() or output.is_graph_output() for output in op.node.outputs[1:])
    has_computed_past = any(past and past.producer() for past in op.node.inputs[Slot.PAST_KEY : Slot.PAST_VALUE + 1])
    return replace(
        geometry, cache_outside=has_computed_past and not gives_presents, latent=kv_heads == 1 and values_are_keys
    )


def _takes_rows_as_given(op: Op, geometry: Geometry) -> bool:
    """Whether it attends to a past and to new rows just as they are, and gives no scores."""
    changes_rows = geometry.rotary or geometry.has_qk_norm or geometry.cache_bits or geometry.evicts
    return op.has(Slot.KEY) and op.has(Slot.PAST_KEY) and not (changes_rows or geometry.shares_kv or geometry.qk_output)


def _require_pair(op: Op, first: Slot, second: Slot, shape: tuple[Dim, ...]) -> None:
    if op.has(first) != op.has(second):
        raise Mismatch(f"inputs {int(first)} and {int(second)} are given together or not at all")
    op.require(first, *shape)
    op.require(second, *shape)


def _check_inputs(op: Op, geometry: Geometry, *, batch: Dim, sequence: Dim, past: Dim) -> None:
    """All but the bias. `past` is the length of the past."""
    kv_channels = geometry.kv_heads * geometry.head_size
    new_keys = 0 if geometry.shares_kv else sequence
    _require_pair(op, Slot.KEY, Slot.VALUE, (batch, new_keys, kv_channels))
    _require_pair(op, Slot.PAST_KEY, Slot.PAST_VALUE, (batch, geometry.kv_heads, past, geometry.row_size))
    _require_pair(op, Slot.Q_NORM, Slot.K_NORM, (geometry.head_size,))
    if geometry.cache_bits:
        for slot, quant_type in ((Slot.K_SCALE, "k_quant_type"), (Slot.V_SCALE, "v_quant_type")):
            scales = 1 if op.attr(quant_type) == "PER_TENSOR" else kv_channels
            op.dims.equal(expr.product(op.shape(slot)), scales)
    if geometry.evicts and (not geometry.window or op.dims.holds(past - geometry.window) is False):
        raise Mismatch("sliding_window_cache needs a local_window_size, and a past with room for that many tokens")
    op.require(Slot.SINK, geometry.heads)
    op.require(Slot.QUERY_SEQLENS, batch)
    op.dims.equal(expr.product(op.shape(Slot.SEQLENS_K)), batch)


def output_facts(op: Op) -> list[Fact]:
    """The output, the present keys and values, and `qk_output`."""
    geometry = geometry_of(op)
    batch, sequence, _ = op.shape()
    past = op.shape(Slot.PAST_KEY)[2] if op.has(Slot.PAST_KEY) else 0
    total_is_known = op.fact(Slot.TOTAL).contents is not None
    if total_is_known:
        total = op.values(Slot.TOTAL)[0]
    elif geometry.shares_kv:
        total = past
    else:
        total = past + sequence
    _check_inputs(op, geometry, batch=batch, sequence=sequence, past=past)
    if op.has(Slot.BIAS):
        op.dims.broadcast((batch, geometry.heads), op.shape(Slot.BIAS)[:2])
        bias_keys = total if total_is_known else op.shape(Slot.BIAS)[-1]
        op.require(Slot.BIAS, *op.shape(Slot.BIAS)[:2], sequence, bias_keys)

    present_length = past if geometry.evicts else expr.maximum(past, total)
    output = Fact(geometry.dtype, (batch, sequence, geometry.heads * geometry.head_size))
    present = Fact(geometry.stored_dtype, (batch, geometry.kv_heads, present_length, geometry.row_size))
    scores = Fact(geometry.dtype, (batch, geometry.heads, sequence, total))
    return [output, present, present, scores]
