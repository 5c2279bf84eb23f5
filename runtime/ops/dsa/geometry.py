"""The static description of a DynamicSparseAttention node, and the shapes that it accepts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import Fact, Op, Unknown
from runtime.ops.heads import head_counts

OP_TYPE = "DynamicSparseAttention"
_MODES = {("selected_only", "main"): False, ("local_plus_selected", "auxiliary"): True}

Slot = IntEnum(
    "Slot",
    "QUERY KEY VALUE PAST_KEY PAST_VALUE AUXILIARY_KEY AUXILIARY_VALUE INDICES COUNTS SEQLENS_K TOTAL COS SIN POSITIONS"
    " Q_NORM K_NORM SINK COMMITTED K_SCALE V_SCALE",
    start=0,
)
# The values of `validation_status`.
Status = IntEnum("Status", "VALID COUNT PADDING NEGATIVE OUTSIDE REPEATED FUTURE LENGTH POSITION CURSOR SCALE", start=0)


@dataclass(frozen=True)
class Geometry:
    dtype: ir.DataType  # of the queries
    cache_dtype: ir.DataType
    output_dtype: ir.DataType
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # if set, a query sees this many cached tokens, and its indices select auxiliary rows
    rotary: int = 0  # rotated channels of each head
    rotary_offset: int = 0
    interleaved: bool = False
    epsilon: float = 1e-6
    smooth: bool = False
    normalises: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def quantized(self) -> bool:
        return self.cache_dtype == ir.DataType.INT8


def _window(op: Op) -> int:
    local = _MODES.get((op.attr("attention_mode", "selected_only"), op.attr("selected_kv_source", "main")))
    if local is None or op.attr("is_causal", 1) != 1:
        raise Mismatch("the op is causal, and either selected_only from main or local_plus_selected from auxiliary")
    if not local and (op.has(Slot.AUXILIARY_KEY) or op.has(Slot.AUXILIARY_VALUE)):
        raise Mismatch("selected_only takes no auxiliary keys or values")
    values = op.has(Slot.AUXILIARY_VALUE) or op.attr("auxiliary_kv_shared", 0)
    if local and not (op.attr("local_window_size", -1) > 0 and op.has(Slot.AUXILIARY_KEY) and values):
        raise Mismatch("local_plus_selected needs a local_window_size, and auxiliary keys and values")
    return int(op.attr("local_window_size")) if local else 0


def geometry_of(op: Op) -> Geometry:
    heads, kv_heads = head_counts(op)
    for key in (Slot.KEY, Slot.PAST_KEY, Slot.K_SCALE):
        if op.has(key) != op.has(key + 1):
            raise Mismatch(f"inputs {int(key)} and {key + 1} are given together or not at all")
    width, packed = op.shape()[2], heads if op.has(Slot.KEY) else heads + 2 * kv_heads
    rotary = 2 * op.shape(Slot.COS)[1] if op.attr("do_rotary", 0) else 0
    if not isinstance(width, int) or not isinstance(rotary, int):
        raise Unknown
    size, offset = width // packed, op.attr("rotary_offset", 0) if rotary else 0
    if width % packed or not size or not 0 <= offset <= size - rotary:
        raise Mismatch(
            f"a query of width {width} does not hold {packed} heads with {rotary} channels rotated at {offset}"
        )
    scale, cache = op.attr("scale", size**-0.5), op.dtype(Slot.PAST_KEY if op.has(Slot.PAST_KEY) else Slot.QUERY)
    if not 0 <= scale < math.inf:
        raise Mismatch(f"the scale must be finite and not negative, not {scale}")
    if op.has(Slot.K_SCALE) != (cache == ir.DataType.INT8) or not (op.has(Slot.K_SCALE) or cache.is_floating_point()):
        raise Mismatch("the cache holds floats, or int8 with key_scale and value_scale")
    return Geometry(
        op.dtype(),
        cache,
        ir.DataType.BFLOAT16 if op.attr("output_bf16", 0) else op.dtype(),
        heads,
        kv_heads,
        size,
        scale,
        window=_window(op),
        rotary=rotary,
        rotary_offset=offset,
        interleaved=bool(op.attr("rotary_interleaved", 0)),
        epsilon=op.attr("qk_norm_epsilon", 1e-6),
        smooth=bool(op.attr("smooth_softmax", 0)),
        normalises=op.has(Slot.Q_NORM) or op.has(Slot.K_NORM),
    )


def output_facts(op: Op) -> list[Fact]:
    g, (batch, sequence, _) = geometry_of(op), op.shape()
    for key in (Slot.PAST_KEY, Slot.AUXILIARY_KEY):
        for slot in (key, key + 1):
            op.require(slot, batch, g.kv_heads, op.shape(key)[-2] if op.has(key) else 0, g.head_size)
    for slots, shape in (
        ((Slot.KEY, Slot.VALUE), (batch, sequence, g.kv_heads * g.head_size)),
        ((Slot.K_SCALE, Slot.V_SCALE), (g.kv_heads * g.head_size,)),
        ((Slot.Q_NORM, Slot.K_NORM), (g.head_size,)),
        ((Slot.INDICES,), (batch * sequence, op.shape(Slot.INDICES)[-1])),
        ((Slot.COUNTS,), (batch * sequence,)),
        ((Slot.POSITIONS,), (batch, sequence)),
        ((Slot.SINK,), (g.heads,)),
    ):
        for slot in slots:
            op.require(slot, *shape)
    op.fact(Slot.COUNTS)
    if g.rotary:
        op.dims.equal(op.shape(Slot.SIN)[0], op.shape(Slot.COS)[0])
        op.require(Slot.SIN, *op.shape(Slot.COS))
    op.dims.equal(expr.product(op.shape(Slot.SEQLENS_K)), batch)
    op.dims.equal(expr.product(op.shape(Slot.TOTAL)), 1)
    if op.has(Slot.COMMITTED):
        given = expr.product(op.shape(Slot.COMMITTED))
        if all(op.dims.holds(given - n) is False or op.dims.holds(n - given) is False for n in (1, batch)):
            raise Mismatch("committed_length must have one element, or one for each request")
    capacity = op.shape(Slot.PAST_KEY)[2] if op.has(Slot.PAST_KEY) else sequence
    present = Fact(g.cache_dtype, (batch, g.kv_heads, capacity, g.head_size))
    output = Fact(g.output_dtype, (batch, sequence, g.heads * g.head_size))
    return [output, present, present, Fact(ir.DataType.INT32, (1,))]
