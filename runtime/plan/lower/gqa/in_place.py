"""The routes for a KV cache that the graph grows itself. They read the past and the new tokens where those lie."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import Slot
from runtime.ops.latent import LatentKernel
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, map_kernel, reader
from runtime.plan.ir.scalar import Scalar, apply
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.gqa import portable_decode
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.latent.attention import LatentAttention, ReadRow


def _past_or_new(
    call: AttentionCall, past: Tensor, b: Dim, t: Dim, *, old: Callable[[Dim], Scalar], new: Callable[[Dim], Scalar]
) -> Scalar:
    """Key `t` of request `b`: `old` of its row of the past, or `new` of its number among the new tokens."""
    after_past = scalar.dim(t) - call.lengths.key_index(b, 0)
    is_old = apply("Less", after_past, scalar.dim(0)) if past.count != 0 else scalar.constant(False, "b")
    return scalar.select(
        is_old, lambda: old(expr.clamp(t, past.shape[2])), lambda: new(scalar.as_index(after_past, call.sequence))
    )


def lower_decode(call: AttentionCall) -> None:
    geometry = call.geometry
    program = call.program

    def cache_reader(past_slot: Slot, new_slot: Slot) -> Function:
        past = program.inline(call.ctx.input(past_slot))
        new = program.inline(call.ctx.input(new_slot), cheap=True)

        def element(b: Dim, h: Dim, t: Dim, d: Dim) -> Scalar:
            return _past_or_new(
                call,
                past,
                b,
                t,
                old=lambda row: past.at((b, h, row, d)),
                new=lambda s: new.at((b, s, h * geometry.head_size + d)),
            )

        return reader(call.cache_extents, element)

    functions = {
        "key": cache_reader(Slot.PAST_KEY, Slot.KEY),
        "value": cache_reader(Slot.PAST_VALUE, Slot.VALUE),
        "query": call.decode_reader(call.new_tokens.query, geometry.heads),
    }
    program.steps += [
        portable_decode.split_kernel(call, functions, call.batch),
        portable_decode.merge_kernel(call, call.batch),
    ]


def lower_latent(kernel: LatentKernel, call: AttentionCall) -> None:
    geometry = call.geometry
    lengths = call.lengths
    past = call.program.inline(call.ctx.input(Slot.PAST_KEY))
    new = call.ctx.input(Slot.KEY)

    def row(b: Dim, t: Dim, read: ReadRow) -> Scalar:
        return _past_or_new(call, past, b, t, old=lambda r: read(past, (b, 0, r)), new=lambda s: read(new, (b, s)))

    def first_key(b: Dim, s: Dim) -> Scalar:
        if geometry.window is None:
            return scalar.dim(0)
        return apply("Max", lengths.own_end(b, s) - scalar.dim(geometry.window), scalar.dim(0))

    keys_read, keys_per_query = call.visible_keys()
    attention = LatentAttention(
        ctx=call.ctx,
        kernel=kernel,
        geometry=geometry,
        lists=call.batch,
        tokens=call.sequence,
        splits=call.splits,
        queries=call.ctx.input(Slot.QUERY),
        caches=[past],
        row=row,
        max_row=lengths.max_keys,
        first_key=first_key,
        end_key=lengths.own_end if geometry.causal else lambda b, _s: lengths.num_keys(b),
        bias=call.common_functions.get("bias"),
        sink=call.common_functions.get("sink"),
        out=call.out,
        partials=call.regions.get("partials"),
        rows_read=call.batch * keys_read,
        keys_per_token=keys_per_query,
    )
    attention.add_launches()
    if call.ctx.is_used(1) or call.ctx.is_used(2):  # the presents, through which a static cache is updated
        shape = (call.batch, call.sequence, 1, geometry.head_size)
        append = partial(call.cache.append, call.new_tokens)
        call.program.steps.append(map_kernel("append", expr.product(shape), lambda i: append(expr.unravel(i, shape))))
