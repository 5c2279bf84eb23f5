"""The routes for latent attention. Each token has a list of rows of its own."""

from __future__ import annotations

from collections.abc import Callable

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.dsa import Slot
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Scalar
from runtime.plan.ir.tensor import pick
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.kv_cache import KvCache
from runtime.plan.lower.dsa.new_tokens import NewTokens
from runtime.plan.lower.dsa.validation import add_check
from runtime.plan.lower.latent.attention import LatentAttention, ReadRow


def lower(attention: SparseAttention) -> KvCache:
    call = attention.call
    assert attention.route.latent is not None
    cache = KvCache(call, NewTokens(call, prepared=False))
    past = call.program.inline(call.ctx.input(Slot.PAST_KEY))
    auxiliary = call.ctx.optional(Slot.AUXILIARY_KEY)
    caches = [past, call.program.inline(auxiliary)] if auxiliary else [past]
    add_check(call, prepared=None)
    attention.candidates.add_status_reduction()

    def row(token: Dim, t: Dim, read: ReadRow) -> Scalar:
        """Rows are numbered as sparse_check.wgsl lists them: the cache, the new tokens, then the auxiliary rows."""
        b = token // call.sequence
        pieces: list[tuple[Dim, Callable[[Dim], Scalar]]] = [
            (call.capacity, lambda position: read(past, (b, 0, position))),
            (call.sequence, lambda s: read(call.inputs[Slot.KEY], (b, s))),
        ]
        if auxiliary:
            pieces.append((call.auxiliary_rows, lambda position: read(auxiliary, (b, 0, position))))
        return pick(t, [piece for piece in pieces if piece[0] != 0])

    cached_rows = call.capacity + call.auxiliary_rows
    latent = LatentAttention(
        ctx=call.ctx,
        kernel=attention.route.latent,
        geometry=attention.as_dense(kv_heads=1),
        lists=call.tokens,
        tokens=1,
        splits=attention.splits,
        queries=call.inputs[Slot.QUERY],
        caches=caches,
        row=row,
        max_row=cached_rows + call.sequence,
        first_key=lambda _token, _s: scalar.dim(0),
        end_key=lambda token, _s: attention.candidates.count(token),
        entry=attention.candidate_functions()["entry"],
        sink=attention.sink_functions(cache.new_tokens).get("sink"),
        out=attention.out,
        partials=call.regions.get("partials"),
        rows_read=expr.minimum(call.tokens * call.max_candidates, call.batch * cached_rows),
        keys_per_token=call.max_candidates,
    )
    latent.add_launches()
    return cache
