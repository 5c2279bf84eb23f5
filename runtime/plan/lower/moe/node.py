"""The lowering of MoE and QMoE: prepare what all routes need, then hand over to the chosen one."""

from __future__ import annotations

from runtime.graph import expr
from runtime.graph.facts import MICROSOFT
from runtime.ops.moe import OP_TYPES, geometry_of, routes
from runtime.plan.ir.tensor import Tensor
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.moe.banks import banks_of
from runtime.plan.lower.moe.call import ExpertsCall
from runtime.plan.lower.moe.registry import ROUTE_LOWERINGS
from runtime.plan.lower.routing import choose_route, region_buffers


def _lower(ctx: LoweringContext) -> Tensor:
    program = ctx.program
    geometry = geometry_of(ctx.op)
    tokens = expr.product(ctx.shape[:-1])
    all_tokens = tokens
    stacks_rows = False
    if program.stacking and program.stacking.is_even(tokens):
        all_tokens = program.stacking.total(tokens)
        stacks_rows = all_tokens != 1
    route = choose_route(ctx, routes.ROUTES, geometry, all_tokens)
    up, down = banks_of(ctx, geometry)

    recipe = routes.recipe(route, geometry, batch=1, sequence=tokens, all_tokens=all_tokens)
    regions = region_buffers(ctx, recipe)
    x = program.materialize(ctx.input(0))
    if stacks_rows:
        x = program.as_matrix(ctx.input(0), x)
        for name, buffer in regions.items():
            if name in routes.BY_TOKEN:
                buffer.holds_matrix = True
            else:
                buffer.part = 0  # all requests share it
    call = ExpertsCall(
        ctx=ctx,
        geometry=geometry,
        label=f"{ctx.node.op_type} ({route.name})",
        tokens=tokens,
        stacks_rows=stacks_rows,
        all_tokens=all_tokens,
        x=x,
        up=up,
        down=down,
        regions=regions,
    )
    return ROUTE_LOWERINGS[route.backend, route.name](call)


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{op_type}": _lower for op_type in OP_TYPES}
