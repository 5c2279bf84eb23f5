"""The lowering of DynamicSparseAttention: choose a route, add its launches, and append to the KV cache."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT
from runtime.ops.dsa import KEYS, OP_TYPE, VALUES, Slot, geometry_of, routes
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.call import SparseCall
from runtime.plan.lower.dsa.candidates import Candidates
from runtime.plan.lower.dsa.registry import ROUTE_LOWERINGS
from runtime.plan.lower.latent.attention import latent_splits
from runtime.plan.lower.routing import choose_route, region_buffers


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    program = ctx.program
    geometry = geometry_of(ctx.op)
    batch, sequence, _ = ctx.shape
    selected = ctx.op.shape(Slot.INDICES)[1]
    route = choose_route(ctx, routes.ROUTES, geometry, sequence)
    assert isinstance(route, routes.SparseRoute)
    tokens = batch * sequence
    if route.latent:
        max_keys = selected + geometry.window
        splits = latent_splits(ctx, route.latent, heads=geometry.heads, lists=tokens, tokens=1, max_keys=max_keys)
    else:
        splits = routes.split_count(
            route, geometry, program.target, tokens=program.total_bound(tokens), selected=program.bound(selected)
        )
    recipe = routes.recipe(route, geometry, batch=batch, sequence=sequence, selected=selected, splits=splits)
    regions = region_buffers(ctx, recipe)
    result, out = program.result(ctx.shape, ctx.dtype)

    call = SparseCall(ctx, geometry, regions)
    candidates = Candidates(call)
    attention = SparseAttention(call=call, route=route, splits=splits, candidates=candidates, out=out)
    cache = ROUTE_LOWERINGS[route.backend, route.name](attention)
    status = Tensor((1,), ir.DataType.INT32, lambda _: candidates.status())
    return [result, cache.present(KEYS, candidates), cache.present(VALUES, candidates), status]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
