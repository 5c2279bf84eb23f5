"""How many tokens and keys each request of a GroupQueryAttention call has."""

from __future__ import annotations

from collections.abc import Mapping

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import Geometry, Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import LoweringContext


class Lengths:
    """Methods that take a request `b` give expressions that a kernel evaluates. Attributes hold for the whole batch.

    Tokens count from the start of a request. Keys count from the first row of the KV cache, which is a later token
    once the cache has evicted some.
    """

    def __init__(
        self, ctx: LoweringContext, geometry: Geometry, inputs: Mapping[Slot, Tensor], max_tokens: Dim
    ) -> None:
        self._ctx = ctx
        self._geometry = geometry
        self._inputs = inputs
        self.batch = ctx.shape[0]
        self.sequence = ctx.shape[1]  # the new tokens of each request, padding included
        self.present_shape = ctx.results[1].shape or ()
        self.max_tokens = max_tokens
        self.max_keys = self.present_shape[2] + self.sequence if geometry.evicts else self.max_tokens

    @property
    def max_visible_keys(self) -> int:
        """The most keys that one query sees in any run of the plan."""
        return min(self._ctx.program.bound(self.max_keys), self._geometry.window or 1 << 31)

    def num_tokens(self, b: Dim) -> Dim:
        """The tokens of request `b` so far, new ones included."""
        last = self._inputs[Slot.SEQLENS_K].reshaped((b,), (self.batch,))
        return self._ctx.program.index(last, self.max_tokens, self._ctx.node) + 1

    def num_new_tokens(self, b: Dim) -> Scalar:
        """The queries of request `b` that are not padding on the right."""
        limit = scalar.dim(expr.minimum(self.num_tokens(b), self.sequence))
        given = self._inputs.get(Slot.QUERY_SEQLENS)
        if given is None:
            return limit
        return apply("Max", apply("Min", given.at((b,)), limit), scalar.dim(0))

    def num_keys(self, b: Dim) -> Scalar:
        """The keys of request `b`, new ones included."""
        return scalar.dim(self.num_tokens(b) - self.first_cached_token(b))

    def num_new_keys(self, b: Dim) -> Scalar:
        """The keys that this call appends for request `b`."""
        return scalar.dim(0) if self._geometry.shares_kv else self.num_new_tokens(b)

    def key_index(self, b: Dim, s: Dim) -> Scalar:
        """The row of the KV cache that belongs to new token `s`."""
        return self.num_keys(b) - self.num_new_tokens(b) + scalar.dim(s)

    def own_end(self, b: Dim, s: Dim) -> Scalar:
        """The keys up to that of new token `s`. Padding on the right counts as the last token."""
        return apply("Min", self.key_index(b, s + 1), self.num_keys(b))

    def num_evicted(self, tokens: Dim) -> Dim:
        """How many of `tokens` a cache has dropped. It drops as many at once as it has room beyond the window."""
        capacity = self.present_shape[2]
        step = expr.maximum(capacity - (self._geometry.window or 0) + 1, 1)
        return (expr.maximum(tokens - capacity, 0) + step - 1) // step * step

    def first_cached_token(self, b: Dim) -> Dim:
        """The token that key 0 belongs to."""
        if not self._geometry.evicts:
            return 0
        past_tokens = scalar.dim(self.num_tokens(b)) - self.num_new_tokens(b)
        return self.num_evicted(scalar.as_index(past_tokens, self.max_tokens + 1))
