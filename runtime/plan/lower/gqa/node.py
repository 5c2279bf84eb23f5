"""The lowering of GroupQueryAttention: choose a route from its contract, and add that route's kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops.gqa import OP_TYPE, Geometry, Slot, geometry_of, routes
from runtime.plan.ir import scalar
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gqa.call import AttentionCall, PlannedRoute
from runtime.plan.lower.gqa.kv_cache import Cache
from runtime.plan.lower.gqa.lengths import Lengths
from runtime.plan.lower.gqa.qk_output import qk_output
from runtime.plan.lower.gqa.registry import ROUTE_LOWERINGS
from runtime.plan.lower.latent.attention import latent_splits
from runtime.plan.lower.routing import choose_route, region_buffers


def plan_route(
    ctx: LoweringContext, candidates: Sequence[routes.AttentionRoute], geometry: Geometry, keys: Dim
) -> PlannedRoute:
    program = ctx.program
    batch, sequence, _ = ctx.shape
    route = choose_route(ctx, candidates, geometry, sequence)
    assert isinstance(route, routes.AttentionRoute)
    if route.latent:
        splits = latent_splits(ctx, route.latent, heads=geometry.heads, lists=batch, tokens=sequence, max_keys=keys)
    else:
        requests = program.total_bound(batch)
        splits = routes.split_count(
            route, geometry, program.target, batch=requests, keys=program.bound(keys), sequence=program.bound(sequence)
        )
    recipe = routes.recipe(route, geometry, batch=batch, sequence=sequence, keys=keys, splits=splits)
    return PlannedRoute(route.name, splits, region_buffers(ctx, recipe))


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    program = ctx.program
    geometry = geometry_of(ctx.op)
    max_tokens = ctx.op.values(Slot.TOTAL)[0]
    route = plan_route(ctx, routes.ROUTES, geometry, ctx.op.shape(Slot.PAST_KEY)[2] if geometry.evicts else max_tokens)
    if not program.dims.holds(max_tokens - ctx.shape[1]):
        raise Mismatch("total_sequence_length is less than the number of new tokens")
    inputs = _inlined_inputs(ctx)
    in_place = _has_no_cache(ctx, geometry, inputs, max_tokens)
    call = AttentionCall(ctx, geometry, route, inputs=inputs, max_tokens=max_tokens, reads_in_place=in_place)

    ROUTE_LOWERINGS[program.target.backend, route.name](call)

    presents = [each.present() if isinstance(each, Cache) else None for each in (call.cache.keys, call.cache.values)]
    scores = qk_output(call) if geometry.qk_output else None
    return [call.result, *presents, scores]


def _inlined_inputs(ctx: LoweringContext) -> dict[Slot, Tensor]:
    """The inputs that kernels read element by element. The past is left to `Cache`, and the total is a symbol."""
    inputs: dict[Slot, Tensor] = {}
    for slot in Slot:
        if slot not in (Slot.PAST_KEY, Slot.PAST_VALUE, Slot.TOTAL) and ctx.op.has(slot):
            inputs[slot] = ctx.program.inline(ctx.input(slot))
    return inputs


def _has_no_cache(ctx: LoweringContext, geometry: Geometry, inputs: Mapping[Slot, Tensor], max_tokens: Dim) -> bool:
    """Whether the keys are the new ones alone, exactly as they are given, and nothing reads the presents."""
    if Slot.KEY not in inputs or max_tokens != ctx.shape[1] or ctx.is_used(1) or ctx.is_used(2):
        return False
    if geometry.rotary or geometry.has_qk_norm or geometry.cache_bits or geometry.evicts or geometry.shares_kv:
        return False
    if geometry.qk_output or geometry.latent or (geometry.cache_outside and ctx.shape[1] == 1):
        return False
    lengths = Lengths(ctx, geometry, inputs, max_tokens)
    return scalar.as_dim(lengths.key_index(expr.index("b", lengths.batch), 0)) == 0


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
