"""The static description of a DynamicSparseAttention node, and the shapes that it accepts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Op, Unknown
from runtime.ops.heads import are_same, head_counts

OP_TYPE = "DynamicSparseAttention"
# The two valid pairs of `attention_mode` and `selected_kv_source`.
_SELECTED_ONLY = ("selected_only", "main")
_LOCAL_PLUS_SELECTED = ("local_plus_selected", "auxiliary")


class Slot(IntEnum):
    """The op's inputs."""

    QUERY = 0  # with the keys and values packed after the queries, if those are not given
    KEY = 1
    VALUE = 2
    PAST_KEY = 3
    PAST_VALUE = 4
    AUXILIARY_KEY = 5
    AUXILIARY_VALUE = 6
    INDICES = 7  # the rows that each token selects, padded with -1
    COUNTS = 8  # how many of each token's indices are in use
    SEQLENS_K = 9
    TOTAL = 10
    COS = 11
    SIN = 12
    POSITIONS = 13
    Q_NORM = 14
    K_NORM = 15
    SINK = 16
    COMMITTED = 17  # the caller's count of cached tokens, which must agree with SEQLENS_K
    K_SCALE = 18
    V_SCALE = 19


class Status(IntEnum):
    """The values of `validation_status`."""

    VALID = 0
    COUNT = 1  # a count is negative, or more than the indices hold
    PADDING = 2  # an index beyond the count is not -1
    NEGATIVE = 3  # an index is negative
    OUTSIDE = 4  # an index is past the last row
    REPEATED = 5  # an index occurs twice
    FUTURE = 6  # an index is after its own token
    LENGTH = 7  # a request's length is less than its new tokens, or more than the total length or the capacity
    POSITION = 8  # a position is outside the rotary tables
    CURSOR = 9  # `committed_length` is not the number of cached tokens
    SCALE = 10  # a cache scale is not finite and positive


@dataclass(frozen=True)
class KvSlots:
    """The inputs and the output that belong to the keys, or to the values."""

    name: str
    new: Slot
    past: Slot
    auxiliary: Slot
    scale: Slot
    present: int


KEYS = KvSlots("key", Slot.KEY, Slot.PAST_KEY, Slot.AUXILIARY_KEY, Slot.K_SCALE, present=1)
VALUES = KvSlots("value", Slot.VALUE, Slot.PAST_VALUE, Slot.AUXILIARY_VALUE, Slot.V_SCALE, present=2)
NORM_GAINS = {Slot.QUERY: Slot.Q_NORM, Slot.KEY: Slot.K_NORM}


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
    smooth: bool = False  # the softmax has an extra logit of 0, unless sinks are given
    has_qk_norm: bool = False
    latent: bool = False  # all heads share one head of rows, which are keys and values as they are given

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def quantized(self) -> bool:
        return self.cache_dtype == ir.DataType.INT8

    def heads_of(self, slot: Slot) -> int:
        """The heads of the new queries, keys or values."""
        return self.heads if slot == Slot.QUERY else self.kv_heads

    def first_packed_head(self, slot: Slot) -> int:
        """Where the queries, the keys or the values begin when one input holds all three."""
        return {Slot.QUERY: 0, Slot.KEY: self.heads, Slot.VALUE: self.heads + self.kv_heads}[slot]


def _window(op: Op) -> int:
    mode = (op.attr("attention_mode", "selected_only"), op.attr("selected_kv_source", "main"))
    if mode not in (_SELECTED_ONLY, _LOCAL_PLUS_SELECTED) or op.attr("is_causal", 1) != 1:
        raise Mismatch("the op is causal, and either selected_only from main or local_plus_selected from auxiliary")
    if mode == _SELECTED_ONLY:
        if op.has(Slot.AUXILIARY_KEY) or op.has(Slot.AUXILIARY_VALUE):
            raise Mismatch("selected_only takes no auxiliary keys or values")
        return 0
    window = op.attr("local_window_size", -1)
    has_values = op.has(Slot.AUXILIARY_VALUE) or op.attr("auxiliary_kv_shared", 0)
    if not (window > 0 and op.has(Slot.AUXILIARY_KEY) and has_values):
        raise Mismatch("local_plus_selected needs a local_window_size, and auxiliary keys and values")
    return int(window)


def _cache_dtype(op: Op) -> ir.DataType:
    dtype = op.dtype(Slot.PAST_KEY if op.has(Slot.PAST_KEY) else Slot.QUERY)
    is_valid = dtype == ir.DataType.INT8 if op.has(Slot.K_SCALE) else dtype.is_floating_point()
    if not is_valid:
        raise Mismatch("the cache holds floats, or int8 with key_scale and value_scale")
    return dtype


def geometry_of(op: Op) -> Geometry:
    heads, kv_heads = head_counts(op)
    for key, value in ((KEYS.new, VALUES.new), (KEYS.past, VALUES.past), (KEYS.scale, VALUES.scale)):
        if op.has(key) != op.has(value):
            raise Mismatch(f"inputs {int(key)} and {int(value)} are given together or not at all")
    width = op.shape()[2]
    rotary = 2 * op.shape(Slot.COS)[1] if op.attr("do_rotary", 0) else 0
    if not isinstance(width, int) or not isinstance(rotary, int):
        raise Unknown
    packed_heads = heads if op.has(Slot.KEY) else heads + 2 * kv_heads
    head_size = width // packed_heads
    offset = op.attr("rotary_offset", 0) if rotary else 0
    if width % packed_heads or not head_size or not 0 <= offset <= head_size - rotary:
        raise Mismatch(
            f"a query of width {width} does not hold {packed_heads} heads with {rotary} channels rotated at {offset}"
        )
    scale = op.attr("scale", head_size**-0.5)
    if not 0 <= scale < math.inf:
        raise Mismatch(f"the scale must be finite and not negative, not {scale}")
    geometry = Geometry(
        dtype=op.dtype(),
        cache_dtype=_cache_dtype(op),
        output_dtype=ir.DataType.BFLOAT16 if op.attr("output_bf16", 0) else op.dtype(),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=scale,
        window=_window(op),
        rotary=rotary,
        rotary_offset=offset,
        interleaved=bool(op.attr("rotary_interleaved", 0)),
        epsilon=op.attr("qk_norm_epsilon", 1e-6),
        smooth=bool(op.attr("smooth_softmax", 0)),
        has_qk_norm=op.has(Slot.Q_NORM) or op.has(Slot.K_NORM),
    )
    return replace(geometry, latent=_is_latent(op, geometry))


def _is_latent(op: Op, geometry: Geometry) -> bool:
    if geometry.kv_heads != 1 or geometry.rotary or geometry.has_qk_norm:
        return False
    if not (op.has(Slot.KEY) and op.has(Slot.PAST_KEY) and values_are_keys(op)):
        return False
    given = [op.dtype(slot) for slot in (Slot.KEY, Slot.PAST_KEY, Slot.AUXILIARY_KEY) if op.has(slot)]
    return {*given, geometry.output_dtype} == {geometry.dtype}


def values_are_keys(op: Op) -> bool:
    """Whether the same inputs give both, before any norm or rotation of the keys."""
    shares_auxiliary = not op.has(VALUES.auxiliary) or are_same(op, KEYS.auxiliary, VALUES.auxiliary)
    return are_same(op, KEYS.new, VALUES.new) and are_same(op, KEYS.past, VALUES.past) and shares_auxiliary


def _require_shapes(op: Op, geometry: Geometry, batch: Dim, sequence: Dim) -> None:
    for key, value in ((KEYS.past, VALUES.past), (KEYS.auxiliary, VALUES.auxiliary)):
        for slot in (key, value):
            rows = op.shape(key)[-2] if op.has(key) else 0
            op.require(slot, batch, geometry.kv_heads, rows, geometry.head_size)
    kv_width = geometry.kv_heads * geometry.head_size
    shapes = {
        Slot.KEY: (batch, sequence, kv_width),
        Slot.VALUE: (batch, sequence, kv_width),
        Slot.K_SCALE: (kv_width,),
        Slot.V_SCALE: (kv_width,),
        Slot.Q_NORM: (geometry.head_size,),
        Slot.K_NORM: (geometry.head_size,),
        Slot.INDICES: (batch * sequence, op.shape(Slot.INDICES)[-1]),
        Slot.COUNTS: (batch * sequence,),
        Slot.POSITIONS: (batch, sequence),
        Slot.SINK: (geometry.heads,),
    }
    for slot, shape in shapes.items():
        op.require(slot, *shape)
    op.fact(Slot.COUNTS)  # it is not optional
    if geometry.rotary:
        op.dims.equal(op.shape(Slot.SIN)[0], op.shape(Slot.COS)[0])
        op.require(Slot.SIN, *op.shape(Slot.COS))


def _require_lengths(op: Op, batch: Dim) -> None:
    op.dims.equal(expr.product(op.shape(Slot.SEQLENS_K)), batch)
    op.dims.equal(expr.product(op.shape(Slot.TOTAL)), 1)
    if not op.has(Slot.COMMITTED):
        return
    count = expr.product(op.shape(Slot.COMMITTED))

    def certainly_differs(wanted: Dim) -> bool:
        return op.dims.holds(count - wanted) is False or op.dims.holds(wanted - count) is False

    if certainly_differs(1) and certainly_differs(batch):
        raise Mismatch("committed_length must have one element, or one for each request")


def output_facts(op: Op) -> list[Fact]:
    geometry = geometry_of(op)
    batch, sequence, _ = op.shape()
    _require_shapes(op, geometry, batch, sequence)
    _require_lengths(op, batch)
    capacity = op.shape(Slot.PAST_KEY)[2] if op.has(Slot.PAST_KEY) else sequence
    present = Fact(geometry.cache_dtype, (batch, geometry.kv_heads, capacity, geometry.head_size))
    output = Fact(geometry.output_dtype, (batch, sequence, geometry.heads * geometry.head_size))
    return [output, present, present, Fact(ir.DataType.INT32, (1,))]
