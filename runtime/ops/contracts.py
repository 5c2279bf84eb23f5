"""The fused ops that have a contract, and the description of a node's routes and recipes in its metadata."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Op
from runtime.ops import dsa, gdn, gqa, matmul
from runtime.ops.dsa import routes as dsa_routes
from runtime.ops.gdn import routes as gdn_routes
from runtime.ops.gqa import routes as gqa_routes
from runtime.ops.routing import ALIGNMENT, METADATA_VERSION, Region, Route, Target, decide, recipe_bytes, sort_routes

FUSED_OPS = {"gqa": gqa.OP_TYPE, "dsa": dsa.OP_TYPE, "gdn": gdn.OP_TYPE}
# Between them, these devices reach every route that any device reaches.
_DEVICES = {
    "cuda": (Target("cuda"), Target("cuda", 80), Target("cuda", 75, shared_bytes=64 << 10)),
    "webgpu": (Target("webgpu", float16=False, shared_bytes=16 << 10),),  # without float16 it needs the most room
}


@dataclass(frozen=True)
class Contract:
    """`limits` bounds the symbols of `recipe` besides `batch` and `sequence`, for a node and a context."""

    geometry_of: Callable[[Op], Any]
    routes: Sequence[Route[Any]]
    recipe: Callable[..., list[Region]]
    limits: Callable[[Op, int], dict[str, int]]
    on_cpu: str = "onnxruntime"

    def describe(
        self, op: Op, *, pinned: str | None, max_batch: int, max_context: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The route metadata and the recipe metadata of a node."""
        geometry = self.geometry_of(op)
        limits = {"batch": max_batch, "sequence": max_context, **self.limits(op, max_context)}
        routes: dict[str, Any] = {}
        recipes: dict[str, Any] = {}
        for backend, (target, *_) in _DEVICES.items():
            candidates, ruled_out = sort_routes(self.routes, geometry, target)
            routes[backend] = {
                "candidates": [{"name": r.name, "when": r.when} for r in candidates],
                "ruled_out": ruled_out,
            }
            sized = {route.name: self._sized(route, geometry, target, limits) for route in candidates}
            reached = self._reachable(geometry, backend, pinned, max_context)
            bounds = [sized[name]["bound"] for name in reached]
            recipes[backend] = {
                "routes": sized,
                "reachable": reached,
                "bound": None if None in bounds else max(bounds, default=None),
            }
        routes["cpu"] = {"candidates": [{"name": self.on_cpu, "when": "always"}], "ruled_out": {}}
        return (
            {"version": METADATA_VERSION, "pinned": pinned, "backends": routes},
            {"version": METADATA_VERSION, "alignment": ALIGNMENT, "limits": limits, "backends": recipes},
        )

    def _reachable(self, geometry: Any, backend: str, pinned: str | None, longest: int) -> list[str]:
        """The choice changes only where a route's conditions begin or end."""
        edges = {1, *(r.min_rows for r in self.routes), *((r.max_rows or 0) + 1 for r in self.routes)}
        taken = {
            decide(self.routes, geometry, replace(target, low_memory=low_memory), rows=rows, pinned=pinned)[0]
            for target in _DEVICES[backend]
            for low_memory in (False, True)
            for rows in edges
            if rows <= longest
        }
        return [route.name for route in self.routes if route in taken]

    def _sized(self, route: Route[Any], geometry: Any, target: Target, limits: dict[str, int]) -> dict[str, Any]:
        sizes: dict[str, Dim] = {name: expr.symbol(name, 1) for name in limits}
        regions = self.recipe(route, geometry, **sizes | ({"sequence": 1} if route.max_rows == 1 else {}))
        listed = [
            {"name": r.name, "bytes": str(r.size(target)), "stage": r.stage, "lifetime": r.lifetime} for r in regions
        ]
        try:
            return {"regions": listed, "bound": sum(recipe_bytes(regions, target, limits).values())}
        except OverflowError as reason:
            return {"regions": listed, "bound": None, "unknown": str(reason)}


def _of_attention(op: Op, context: int) -> dict[str, int]:
    fixed = [size for slot in (gqa.Slot.PAST_KEY,) if op.has(slot) and isinstance(size := op.shape(slot)[2], int)]
    keys = max([context, *fixed])
    return {"keys": keys, "splits": gqa_routes.max_splits(gqa.geometry_of(op), keys)}


def _of_selection(op: Op, context: int) -> dict[str, int]:
    selected = op.shape(dsa.Slot.INDICES)[1]
    most = expr.interval(selected, {symbol.name: context for symbol in expr.symbols(selected)})[1]
    return {"selected": most, "splits": dsa_routes.max_splits(dsa.geometry_of(op), most)}


CONTRACTS = {
    dsa.OP_TYPE: Contract(dsa.geometry_of, dsa_routes.ROUTES, dsa_routes.recipe, _of_selection, on_cpu="numpy"),
    gqa.OP_TYPE: Contract(gqa.geometry_of, gqa_routes.ROUTES, gqa_routes.recipe, _of_attention),
    gdn.OP_TYPE: Contract(gdn.geometry_of, gdn_routes.ROUTES, gdn_routes.recipe, lambda _op, _context: {}),
}


def op_named(name: str, known: Mapping[str, str] = FUSED_OPS) -> str:
    """The op type that a user means by its short or its full name."""
    for short, op_type in known.items():
        if str(name).strip().lower() in (short, op_type.lower()):
            return op_type
    raise FeedError(f"{name!r} is not one of the ops {', '.join(known)}")


def checked_pins(routes: Mapping[str, str] | None, backend: str | None = None) -> dict[str, str]:
    """Pins by op type. Each names a route of its op, on `backend` if that is given."""
    if not isinstance(routes, Mapping | None):
        raise FeedError(f"routes maps ops to routes, such as {{'gqa': 'generic'}}, not {routes!r}")
    pins = {op_named(name, FUSED_OPS | {"matmul": matmul.OP_TYPE}): route for name, route in (routes or {}).items()}
    for op_type, route in pins.items():
        own = CONTRACTS[op_type].routes if op_type in CONTRACTS else matmul.ROUTES
        names = dict.fromkeys(each.name for each in own if backend in (None, each.backend))
        if route not in names:
            where = f" on {backend}" if backend else ""
            raise FeedError(f"{op_type} has no route {route!r}{where}; it has {', '.join(names) or 'none'}")
    return pins
