"""The lowering of GroupQueryAttention: choose a route from its contract, and add that route's kernels."""

from __future__ import annotations

from runtime.graph.facts import MICROSOFT
from runtime.ops.gqa import OP_TYPE, Slot, geometry_of, routes
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.qk_output import qk_output
from runtime.plan.lower.gqa.registry import ROUTE_LOWERINGS
from runtime.plan.lower.latent.attention import latent_splits
from runtime.plan.lower.routing import choose_route, region_buffers


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    program = ctx.program
    geometry = geometry_of(ctx.op)
    batch, sequence, _ = ctx.shape
    route = choose_route(ctx, routes.ROUTES, geometry, sequence)
    assert isinstance(route, routes.AttentionRoute)
    max_tokens = ctx.op.values(Slot.TOTAL)[0]
    keys = ctx.op.shape(Slot.PAST_KEY)[2] if geometry.evicts else max_tokens
    if route.latent:
        splits = latent_splits(ctx, route.latent, heads=geometry.heads, lists=batch, tokens=sequence, max_keys=keys)
    else:
        requests = program.total_bound(batch)
        splits = routes.split_count(
            route, geometry, program.target, batch=requests, keys=program.bound(keys), sequence=program.bound(sequence)
        )
    recipe = routes.recipe(route, geometry, batch=batch, sequence=sequence, keys=keys, splits=splits)
    call = AttentionCall(ctx, geometry, route_name=route.name, splits=splits, regions=region_buffers(ctx, recipe))

    ROUTE_LOWERINGS[route.backend, route.name](call)

    present_key = call.cache.keys.present()
    present_value = call.cache.values.present()
    scores = qk_output(call) if geometry.qk_output else None
    return [call.result, present_key, present_value, scores]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
