"""Choosing a fused node's route for a plan, and making the buffers of its recipe."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from runtime.errors import BackendError
from runtime.graph.expr import Dim
from runtime.ops.routing import DECODE, ROUTE_KEY, Geometry, Region, Route, sort_routes
from runtime.plan.scalar import Buffer, Unsupported
from runtime.plan.site import Site


def choose_route(site: Site, routes: Sequence[Route[Geometry]], geometry: Geometry, sequence: Dim) -> Route[Geometry]:
    """The pinned route if it can serve these lengths, and else the first that suits them."""
    candidates, ruled_out = sort_routes(routes, geometry, site.program.target)
    if not candidates:
        raise Unsupported(next(iter(ruled_out.values())))
    pinned = None
    with suppress(ValueError, KeyError, TypeError):
        pinned = json.loads(site.node.metadata_props[ROUTE_KEY])["pinned"]
    if isinstance(pinned, str) and pinned in ruled_out:
        raise BackendError(f"node {site.node.name!r} is pinned to route {pinned}, but here {ruled_out[pinned]}")
    suits = {"always": True, DECODE: sequence == 1, "sequence > 16": site.program.bound(sequence) > 16}
    possible = [route for route in candidates if route.when != DECODE or suits[DECODE]]
    route = next((r for r in possible if r.name == pinned), None) or next(r for r in possible if suits[r.when])
    site.program.routes[site.node.name or ""] = route.name
    return route


def region_buffers(site: Site, regions: Iterable[Region]) -> dict[str, Buffer]:
    storage = site.program.target.storage
    return {r.name: Buffer(storage(r.dtype), r.count, "persistent" if r.persistent else "scratch") for r in regions}
