"""Choosing a node's route for a plan, and making the buffers of its recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from runtime.errors import BackendError, TooLargeError
from runtime.graph.expr import Dim
from runtime.ops import matmul
from runtime.ops.metadata import pin_of
from runtime.ops.routing import Geometry, Region, Route, decide, recipe_bytes, sort_routes
from runtime.plan.ir.program import RegionSize, RouteChoice
from runtime.plan.ir.scalar import Buffer, Unsupported
from runtime.plan.lower.context import LoweringContext


def choose_route(
    ctx: LoweringContext, routes: Sequence[Route[Geometry]], geometry: Geometry, rows: Dim
) -> Route[Geometry]:
    """The pinned route if it can serve this many rows, and else the first that suits them."""
    program = ctx.program
    node = ctx.node
    op_type = matmul.OP_TYPE if node.op_type in matmul.OP_TYPES else node.op_type
    pinned = program.target.pins.get(op_type) or pin_of(node)
    _, ruled_out = sort_routes(routes, geometry, program.target)
    if pinned in ruled_out:
        reason = ruled_out[pinned]
        raise BackendError(f"node {node.name!r} is pinned to route {pinned}, which cannot serve it here: {reason}")
    max_rows = 1 if rows == 1 else max(program.bound(rows), 2)
    route, reasons = decide(routes, geometry, program.target, rows=max_rows, pinned=pinned)
    if route is None:
        raise Unsupported(list(reasons.values())[-1])
    program.choices[node.name or ""] = RouteChoice(route.name, reasons, geometry=geometry)
    return route


def region_buffers(ctx: LoweringContext, regions: Sequence[Region]) -> dict[str, Buffer]:
    """Declare a call's recipe. Its kernels get a buffer for each of their regions, and no other scratch memory."""
    program = ctx.program
    name = ctx.node.name or ""
    try:
        sizes = recipe_bytes(regions, program.target, program.limits)
    except OverflowError as reason:
        raise TooLargeError(f"node {ctx.node.name!r}: {reason}; use a shorter input") from None
    declared = {region.name: RegionSize(sizes[region.name], region.lifetime) for region in regions}
    program.choices[name] = replace(program.choices[name], regions=declared)
    buffers = {}
    for region in regions:
        dtype = program.target.storage(region.dtype)
        if region.zeroed:
            buffers[region.name] = Buffer(dtype, region.count, "zeroed")
        elif region.lifetime == "transient":
            buffers[region.name] = Buffer(dtype, region.count, "scratch")
    return buffers
