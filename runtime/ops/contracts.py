"""The fused ops that have a contract, and the description of a node's routes and recipes in its metadata."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Op
from runtime.ops import dsa, gdn, gqa
from runtime.ops.dsa import routes as dsa_routes
from runtime.ops.gdn import routes as gdn_routes
from runtime.ops.gqa import routes as gqa_routes
from runtime.ops.routing import ALIGNMENT, DECODE, METADATA_VERSION, Region, Route, Target, aligned, sort_routes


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
        for backend in ("cuda", "webgpu"):
            target = Target(backend, float16=backend == "cuda")  # an adapter without float16 needs the most room
            candidates, ruled_out = sort_routes(self.routes, geometry, target)
            routes[backend] = {
                "candidates": [{"name": r.name, "when": r.when} for r in candidates],
                "ruled_out": ruled_out,
            }
            recipes[backend] = {route.name: self._sized(route, geometry, target, limits) for route in candidates}
        routes["cpu"] = {"candidates": [{"name": self.on_cpu, "when": "always"}], "ruled_out": {}}
        return (
            {"version": METADATA_VERSION, "pinned": pinned, "backends": routes},
            {"version": METADATA_VERSION, "alignment": ALIGNMENT, "limits": limits, "backends": recipes},
        )

    def _sized(self, route: Route[Any], geometry: Any, target: Target, limits: dict[str, int]) -> dict[str, Any]:
        sizes: dict[str, Dim] = {name: expr.symbol(name, 1) for name in limits}
        regions = self.recipe(route, geometry, **sizes | ({"sequence": 1} if route.when == DECODE else {}))
        return {
            "regions": [
                {
                    "name": r.name,
                    "bytes": str(r.size(target)),
                    "lifetime": "persistent" if r.persistent else "transient",
                }
                for r in regions
            ],
            "bound": sum(aligned(expr.interval(region.size(target), limits)[1]) for region in regions),
        }


def _splits(_op: Op, _context: int) -> dict[str, int]:
    return {"splits": gqa_routes.MAX_SPLITS}


def _selection(op: Op, context: int) -> dict[str, int]:
    selected = op.shape(dsa.Slot.INDICES)[1]
    most = expr.interval(selected, {symbol.name: context for symbol in expr.symbols(selected)})[1]
    return _splits(op, context) | {"selected": most}


CONTRACTS = {
    dsa.OP_TYPE: Contract(dsa.geometry_of, dsa_routes.ROUTES, dsa_routes.recipe, _selection, on_cpu="numpy"),
    gqa.OP_TYPE: Contract(gqa.geometry_of, gqa_routes.ROUTES, gqa_routes.recipe, _splits),
    gdn.OP_TYPE: Contract(gdn.geometry_of, gdn_routes.ROUTES, gdn_routes.recipe, lambda _op, _context: {}),
}
