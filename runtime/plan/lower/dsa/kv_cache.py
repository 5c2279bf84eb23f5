"""Reading and appending to the KV cache. It is read where it lies, also when it is made of several pieces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.dsa import KEYS, OP_TYPE, VALUES, KvSlots, Slot
from runtime.ops.dsa.geometry import values_are_keys
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Store, map_kernel, reader
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor, pick
from runtime.plan.lower.addresses import stored_element
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.candidates import Candidates
from runtime.plan.lower.dsa.new_tokens import NewTokens
from runtime.plan.lower.writable import writable_copy

_VECTOR = 8  # channels in one copy of the tensor-core kernel


@dataclass(frozen=True)
class KvCache:
    """Readers take the row numbers of sparse_check.wgsl: the old cache, the new tokens, then the auxiliary rows."""

    call: SparseCall
    new_tokens: NewTokens

    def _past(self, kv: KvSlots) -> Tensor | None:
        return self.call.ctx.optional(kv.past)

    def _auxiliary(self, kv: KvSlots) -> Tensor | None:
        return self.call.ctx.optional(kv.auxiliary) or self.call.ctx.optional(Slot.AUXILIARY_KEY)

    def _sources(self, kv: KvSlots) -> list[Tensor | None]:
        return [self._past(kv), self._auxiliary(kv)]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._sources(KEYS) + self._sources(VALUES) if tensor is not None]

    def values_are_keys(self) -> bool:
        ctx = self.call.ctx
        if self.call.geometry.rotary or ctx.op.has(Slot.K_NORM) or not ctx.op.has(Slot.KEY):
            return False
        return values_are_keys(ctx.op)

    def element_reader(self, kv: KvSlots, *, head_repeats: int) -> Function:
        """Reads one channel of a row. Each KV head is counted `head_repeats` times."""
        call = self.call

        def element(token: Dim, repeated_head: Dim, row: Dim, d: Dim) -> Scalar:
            b = token // call.sequence
            head = repeated_head // head_repeats

            def stored(tensor: Tensor | None, t: Dim) -> Scalar:
                if tensor is None or tensor.count == 0:
                    return scalar.constant(0)
                x = scalar.convert(call.program.inline(tensor).at((b, head, t, d)), "f")
                return x * self.new_tokens.cache_scale(kv, head, d) if tensor is self._past(kv) else x

            def new(s: Dim) -> Scalar:
                return self.new_tokens.read(kv.new, b * call.sequence + s, head, d)

            return self._pick_row(kv, row, stored, new)

        return reader(self._extents(call.geometry.kv_heads * head_repeats, call.geometry.head_size), element)

    def address_reader(self, kv: KvSlots) -> Function:
        """Gives the address of 8 channels of a row. It is 0 for zeros, and for new tokens that are not prepared."""
        call = self.call
        no_address = scalar.constant(0, "i")

        def address(token: Dim, head: Dim, row: Dim, vector: Dim) -> Scalar:
            b = token // call.sequence
            d = vector * _VECTOR

            def stored(tensor: Tensor | None, t: Dim) -> Scalar:
                if tensor is None or tensor.count == 0:
                    return no_address
                return stored_element(call.program, call.program.inline(tensor), (b, head, t, d), as_address=True)

            def new(s: Dim) -> Scalar:
                if not self.new_tokens.prepared:
                    return no_address
                return scalar.address(self.new_tokens.read(kv.new, b * call.sequence + s, head, d))

            return self._pick_row(kv, row, stored, new)

        return reader(self._extents(call.geometry.kv_heads, call.geometry.head_size // _VECTOR), address, wide=True)

    def _extents(self, heads: int, channels: int) -> dict[str, Dim]:
        call = self.call
        return {"b": call.tokens, "h": heads, "t": call.capacity + call.sequence + call.auxiliary_rows, "d": channels}

    def _pick_row(
        self, kv: KvSlots, row: Dim, stored: Callable[[Tensor | None, Dim], Scalar], new: Callable[[Dim], Scalar]
    ) -> Scalar:
        call = self.call
        pieces: list[tuple[Dim, Callable[[Dim], Scalar]]] = [
            (call.capacity, partial(stored, self._past(kv))),
            (call.sequence, new),
        ]
        if call.geometry.window:
            pieces.append((call.auxiliary_rows, partial(stored, self._auxiliary(kv))))
        return pick(row, pieces)

    def present(self, kv: KvSlots, candidates: Candidates) -> Tensor | None:
        """The cache with the new keys or values in it, if anything reads it. Attention itself does not."""
        call = self.call
        geometry = call.geometry
        if not call.ctx.is_used(kv.present):
            return None
        zero = scalar.constant(0, scalar.kind_of(geometry.cache_dtype))
        past = self._past(kv) or Tensor(call.cache_shape, geometry.cache_dtype, lambda _: zero)
        present = writable_copy(call.ctx, past, output=kv.present, appends=True)
        new = self.new_tokens.tensors[kv.new]

        def stores(i: Dim) -> list[Store]:
            token, head, d = expr.unravel(i, new.shape)
            row = scalar.as_index(call.cache_position(token), call.capacity)
            x = self.new_tokens.read(kv.new, token, head, d)
            if geometry.quantized:
                x = apply("Round", apply("Div", x, self.new_tokens.cache_scale(kv, head, d)))
            offset = expr.ravel((token // call.sequence, head, row, d), present.layout)
            return [Store(present.buffer, offset, x, candidates.is_valid())]

        if call.capacity != 0:
            call.program.steps.append(map_kernel(f"{OP_TYPE} (append)", new.count, stores))
        return present.tensor
