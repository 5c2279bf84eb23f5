"""The KV cache of a GroupQueryAttention call: where it lies, how rows are read and appended, and what it outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.ops.gqa import Geometry, Slot, routes
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Store
from runtime.plan.ir.scalar import Buffer, Scalar, apply
from runtime.plan.ir.tensor import StateBuffer, Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.gqa.head_rows import HeadRows
from runtime.plan.lower.gqa.lengths import Lengths
from runtime.plan.lower.gqa.new_tokens import NewTokens


@dataclass(frozen=True, kw_only=True)
class CacheSlots:
    """Where a node has the keys' half of its KV cache, or the values'."""

    past: Slot
    scale: Slot
    output: int
    staging_region: str  # where a cache that evicts is copied to


KEYS = CacheSlots(past=Slot.PAST_KEY, scale=Slot.K_SCALE, output=1, staging_region=routes.STAGED_KEYS)
VALUES = CacheSlots(past=Slot.PAST_VALUE, scale=Slot.V_SCALE, output=2, staging_region=routes.STAGED_VALUES)


class Cache:
    """The keys or the values that attention reads: `buffer` is `[batch, kv_heads, capacity, row size]`.

    It is the state itself where that stays on the device. Otherwise making one adds a kernel that copies the past.
    """

    def __init__(
        self,
        ctx: LoweringContext,
        geometry: Geometry,
        slots: CacheSlots,
        *,
        inputs: Mapping[Slot, Tensor],
        lengths: Lengths,
        regions: Mapping[str, Buffer],
    ) -> None:
        self._ctx = ctx
        self._geometry = geometry
        self._slots = slots
        self._inputs = inputs
        self._lengths = lengths
        past = ctx.optional(slots.past)
        if past and past.cache and not geometry.evicts and (geometry.shares_kv or self._own_state()):
            self.buffer = past.cache.buffer
            self.capacity = past.cache.capacity[2]
            self.is_ready_early = not geometry.shares_kv  # no earlier kernel of the step writes it
        else:
            self.capacity = lengths.max_keys if geometry.evicts else lengths.present_shape[2]
            self.buffer = self._copy_of(past, regions.get(slots.staging_region))
            self.is_ready_early = False

    def _own_state(self) -> StateBuffer | None:
        """The past, if it is state on the device that only this node reads, and that it gives the next value of."""
        past = self._ctx.optional(self._slots.past)
        if past is None or past.cache is None or past.uses != 1:
            return None
        if past.cache.is_tentative and self._geometry.evicts:
            return None
        output = self._ctx.node.outputs[self._slots.output : self._slots.output + 1]
        return past.cache if past.cache.successor in output else None

    def _copy_of(self, past: Tensor | None, staging: Buffer | None) -> Buffer:
        """A buffer that holds each request's past, and then zeros."""
        program = self._ctx.program
        lengths = self._lengths
        dtype = self._geometry.stored_dtype
        shape = (lengths.batch, self._geometry.kv_heads, self.capacity, self._geometry.row_size)
        buffer = staging or program.scratch(dtype, expr.product(shape))
        zero = scalar.constant(0, scalar.kind_of(dtype))

        def element(at: Index) -> Scalar:
            if past is None or past.count == 0:
                return zero
            b, head, t, column = at
            past_rows = past.shape[2]
            length = apply("Min", lengths.num_keys(b) - lengths.num_new_keys(b), scalar.dim(past_rows))
            stored = past.at((b, head, expr.clamp(t, past_rows), column))
            return apply("Where", apply("Less", scalar.dim(t), length), stored, zero)

        if past is not None:
            program.inline(past)
        if (past is not None and past.count != 0) or self._ctx.is_used(self._slots.output):
            program.copy(Tensor(shape, dtype, element, label="copy of the cache"), buffer)
        return buffer

    def offset(self, b: Dim, head: Dim, t: Dim, column: Dim) -> Dim:
        layout = (self._lengths.batch, self._geometry.kv_heads, self.capacity, self._geometry.row_size)
        return self.buffer.offset((b, head, t, column), layout)

    def row(self, b: Dim, head: Dim, t: Dim) -> Scalar:
        """The number of the buffer's row that holds key `t`."""
        return scalar.dim(self.offset(b, head, t, 0) // self._geometry.row_size)

    def _scale(self, head: Dim, d: Dim) -> Scalar:
        scales = self._inputs[self._slots.scale]
        index = 0 if scales.count == 1 else head * self._geometry.head_size + d
        return scales.reshaped((index,), (scales.count,))

    def read(self, b: Dim, head: Dim, t: Dim, d: Dim) -> Scalar:
        """Channel `d` of row `t`, dequantized."""
        if self._geometry.cache_bits == 4:
            byte = scalar.load(self.buffer, self.offset(b, head, t, d // 2))
            stored = scalar.bits(byte, d % 2 * 4, 4) - scalar.dim(8)
        else:
            stored = scalar.load(self.buffer, self.offset(b, head, t, d))
        if not self._geometry.cache_bits:
            return stored
        return scalar.convert(stored, "f") * self._scale(head, d)

    def encode(self, channel: Callable[[Dim], Scalar], head: Dim, column: Dim) -> Scalar:
        """An element of the row that stores a new key or value, whose channels `channel` gives."""
        geometry = self._geometry

        def quantized(d: Dim) -> Scalar:
            scaled = apply("Div", scalar.cast(channel(d), geometry.dtype), self._scale(head, d))
            if geometry.stored_dtype.is_floating_point():
                return scalar.cast(scaled, geometry.stored_dtype)
            limit = 1 << (geometry.cache_bits - 1)
            capped = apply("Min", apply("Round", scaled), scalar.constant(limit - 1))
            return apply("Max", capped, scalar.constant(-limit))

        if not geometry.cache_bits:
            return channel(column)
        if geometry.cache_bits != 4:
            return quantized(column)
        # A byte has the earlier channel in its low half, and each half is offset by 8.
        low = quantized(2 * column)
        high = quantized(expr.clamp(2 * column + 1, geometry.head_size))
        return low + high * scalar.constant(16) + scalar.constant(0x88)

    def present(self) -> Tensor:
        """The node's output, once the new tokens are appended."""
        shape = self._lengths.present_shape
        dtype = self._geometry.stored_dtype
        state = self._own_state()
        present = from_buffer(self.buffer, shape, dtype, layout=(*shape[:2], self.capacity, shape[3]))
        if self._geometry.evicts:
            present = self._after_eviction(present)
            if state:
                self._ctx.program.copy(present, state.buffer, state.capacity)
                present = from_buffer(state.buffer, shape, dtype, layout=state.capacity)
        elif state and state.is_observed:
            self._note_update(state)
        present.cache = state
        return present

    def _note_update(self, state: StateBuffer) -> None:
        """Tell whether the rows of the past stay as they are. Lengths that come from data may point into them."""
        program = self._ctx.program
        lengths = self._lengths
        first_new = lengths.num_tokens(expr.index("b", lengths.batch)) - lengths.sequence
        follows_from_shapes = all(symbol.end is None for symbol in expr.symbols(first_new))
        if follows_from_shapes and program.dims.holds(first_new - self._ctx.input(self._slots.past).shape[2]):
            program.appended.add(state.buffer)
        else:
            program.updated.add(state.buffer)

    def _after_eviction(self, staged: Tensor) -> Tensor:
        """The rows that stay, moved to the front."""
        lengths = self._lengths

        def element(at: Index) -> Scalar:
            b, head, row, column = at
            t = row + lengths.num_evicted(lengths.num_tokens(b)) - lengths.first_cached_token(b)
            stored = staged.at((b, head, expr.clamp(t, self.capacity), column))
            is_filled = apply("Less", scalar.dim(t), lengths.num_keys(b))
            return apply("Where", is_filled, stored, scalar.constant(0, stored.kind))

        return Tensor(staged.shape, staged.dtype, element, label="eviction")


@dataclass(frozen=True, kw_only=True)
class KVCache:
    geometry: Geometry
    lengths: Lengths
    keys: Cache | HeadRows  # the latter if the call reads its keys and values where they are given
    values: Cache | HeadRows

    @property
    def is_paged(self) -> bool:
        return self.keys.buffer.paged_offset is not None or self.values.buffer.paged_offset is not None

    def append(self, new: NewTokens, at: Index) -> list[Store]:
        """The stores for one element of a new key and value. A head or a channel past their end stores nothing."""
        geometry = self.geometry
        if geometry.shares_kv:
            return []
        b, s, head, d = at
        kv_head = expr.clamp(head, geometry.kv_heads)
        column = expr.clamp(d, geometry.row_size)
        t = scalar.as_index(self.lengths.key_index(b, s), self.lengths.max_keys)
        is_token = apply("Less", scalar.dim(s), self.lengths.num_new_tokens(b))
        is_row = apply("And", scalar.less(head, geometry.kv_heads), is_token)
        is_element = apply("And", is_row, scalar.less(d, geometry.row_size))
        stores = []
        for cache, read in ((self.keys, new.key), (self.values, new.value)):
            assert isinstance(cache, Cache)
            encoded = cache.encode(partial(read, b, s, kv_head), kv_head, column)
            stores.append(Store(cache.buffer, cache.offset(b, kv_head, t, column), encoded, is_element))
        return stores
