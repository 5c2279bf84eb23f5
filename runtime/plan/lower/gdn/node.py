"""The lowering of GatedDeltaNet: prepare what all routes need, then hand over to the chosen one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT
from runtime.ops.gdn import OP_TYPE, geometry_of, routes
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import Lowering, LoweringContext
from runtime.plan.lower.gdn.call import DeltaCall
from runtime.plan.lower.gdn.commit import commit_kernel
from runtime.plan.lower.gdn.operands import Operands
from runtime.plan.lower.gdn.registry import ROUTE_LOWERINGS
from runtime.plan.lower.gdn.state import state_buffers
from runtime.plan.lower.routing import choose_route, region_buffers

_FLOAT = ir.DataType.FLOAT


def _lower(ctx: LoweringContext) -> list[Tensor | None]:
    program = ctx.program
    geometry = geometry_of(ctx.op)
    operands = Operands(ctx, geometry)
    route = choose_route(ctx, routes.ROUTES, geometry, operands.tokens // operands.requests)

    output_shape, state_shape, update_shape = (fact.shape or () for fact in ctx.results)
    output, output_buffer = program.result(output_shape, ctx.dtype)
    can_defer = route.name == "recurrent" and not geometry.capture_capacity and not operands.ragged
    state = state_buffers(ctx, state_shape, can_defer=can_defer)
    if state.is_deferred:
        geometry = replace(geometry, capture_capacity=program.bound(operands.max_length))
        update_shape = (operands.requests, geometry.capture_layout.size)
        operands.capture_all()
    update, update_buffer = program.result(update_shape, _FLOAT)
    recipe = routes.recipe(
        route, geometry, batch=operands.requests, sequence=operands.max_length, tokens=operands.tokens
    )
    call = DeltaCall(
        program=program,
        geometry=geometry,
        label=f"{OP_TYPE} ({route.name})",
        operands=operands,
        output=output_buffer,
        state=state,
        state_update=update_buffer,
        regions=region_buffers(ctx, recipe),
    )
    ROUTE_LOWERINGS[route.backend, route.name](call)
    if state.is_deferred:
        program.commits[state.present] = partial(commit_kernel, call)
    return [output, from_buffer(state.present, state_shape, _FLOAT), update]


LOWERINGS: dict[str, Lowering] = {f"{MICROSOFT}.{OP_TYPE}": _lower}
