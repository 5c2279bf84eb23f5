"""The fused ops that have a contract, and the description of a node's routes and recipes in its metadata."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from runtime.errors import FeedError
from runtime.graph import expr
from runtime.graph.attention_rules import split_heads
from runtime.graph.expr import Dim
from runtime.graph.facts import Op
from runtime.ops import dsa, gdn, gqa, matmul, mha, moe
from runtime.ops.dsa import routes as dsa_routes
from runtime.ops.gdn import routes as gdn_routes
from runtime.ops.gqa import routes as gqa_routes
from runtime.ops.indexer import routes as indexer
from runtime.ops.moe import routes as moe_routes
from runtime.ops.routing import ALIGNMENT, METADATA_VERSION, Region, Route, Target, decide, recipe_bytes, sort_routes

JsonObject = dict[str, Any]

FUSED_OPS = {"gqa": gqa.OP_TYPE, "dsa": dsa.OP_TYPE, "gdn": gdn.OP_TYPE, "moe": moe.OP_TYPE, "mha": mha.OP_TYPE}
# Between them, these devices reach every route that any device reaches. Recipes are sized for a backend's first.
_TARGETS = {
    "cuda": (Target("cuda"), Target("cuda", 80), Target("cuda", 75, shared_bytes=64 << 10)),
    "webgpu": (Target("webgpu", float16=False, shared_bytes=16 << 10),),  # without float16 it needs the most room
}


class NodeMetadata(NamedTuple):
    """A fused node's `fusewright.route` and `fusewright.recipe`, as docs/formats.md describes them."""

    route: JsonObject
    recipe: JsonObject


@dataclass(frozen=True)
class Contract:
    """What the compiler and the planner both know of a fused op. Each op has its own type of geometry."""

    geometry_of: Callable[[Op], Any]
    routes: Sequence[Route[Any]]
    recipe: Callable[..., list[Region]]  # takes a route, a geometry, and each symbol by name
    # For a node and the longest context: the upper bounds of the recipe's symbols other than `batch` and `sequence`.
    limits: Callable[[Op, int], dict[str, int]]
    on_cpu: str = "onnxruntime"  # the route that the cpu backend reports

    def describe(self, op: Op, *, pinned: str | None, max_batch: int, max_context: int) -> NodeMetadata:
        geometry = self.geometry_of(op)
        limits = {"batch": max_batch, "sequence": max_context, **self.limits(op, max_context)}
        routes: JsonObject = {}
        recipes: JsonObject = {}
        for backend, targets in _TARGETS.items():
            candidates, ruled_out = sort_routes(self.routes, geometry, targets[0])
            routes[backend] = {
                "candidates": [{"name": route.name, "when": route.when} for route in candidates],
                "ruled_out": ruled_out,
            }
            by_route = {route.name: self._describe_recipe(route, geometry, targets[0], limits) for route in candidates}
            reachable = self._reachable(geometry, targets, pinned=pinned, max_rows=max_context)
            bounds = [by_route[name]["bound"] for name in reachable]
            recipes[backend] = {
                "routes": by_route,
                "reachable": reachable,
                "bound": None if None in bounds else max(bounds, default=None),
            }
        routes["cpu"] = {"candidates": [{"name": self.on_cpu, "when": "always"}], "ruled_out": {}}
        return NodeMetadata(
            route={"version": METADATA_VERSION, "pinned": pinned, "backends": routes},
            recipe={"version": METADATA_VERSION, "alignment": ALIGNMENT, "limits": limits, "backends": recipes},
        )

    def _reachable(self, geometry: Any, targets: Sequence[Target], *, pinned: str | None, max_rows: int) -> list[str]:
        """The names of the routes that one of `targets` takes for some call of up to `max_rows` rows."""
        # The choice changes only where a route's range of rows begins or ends.
        row_counts = {1}
        for route in self.routes:
            row_counts.add(route.min_rows)
            if route.max_rows is not None:
                row_counts.add(route.max_rows + 1)
        taken = set()
        for target, low_memory, rows in product(targets, (False, True), row_counts):
            if rows <= max_rows:
                configured = replace(target, low_memory=low_memory)
                chosen, _ = decide(self.routes, geometry, configured, rows=rows, pinned=pinned)
                taken.add(chosen)
        return [route.name for route in self.routes if route in taken]

    def _describe_recipe(self, route: Route[Any], geometry: Any, target: Target, limits: dict[str, int]) -> JsonObject:
        """A route's regions, with their sizes as formulas, and the most bytes that they take within `limits`."""
        symbols: dict[str, Dim] = {name: expr.symbol(name, 1) for name in limits}
        if route.max_rows == 1:
            symbols["sequence"] = 1
        regions = self.recipe(route, geometry, **symbols)
        listed = [
            {"name": region.name, "bytes": str(region.size(target)), "stage": region.stage, "lifetime": region.lifetime}
            for region in regions
        ]
        try:
            return {"regions": listed, "bound": sum(recipe_bytes(regions, target, limits).values())}
        except OverflowError as reason:
            return {"regions": listed, "bound": None, "unknown": str(reason)}


def _gqa_limits(op: Op, max_context: int) -> dict[str, int]:
    max_keys = max_context
    if op.has(gqa.Slot.PAST_KEY):
        cache_length = op.shape(gqa.Slot.PAST_KEY)[2]
        if isinstance(cache_length, int):  # a static KV cache may be longer than the context
            max_keys = max(max_keys, cache_length)
    return {"keys": max_keys, "splits": gqa_routes.max_splits(gqa.geometry_of(op), max_keys)}


def _mha_limits(op: Op, max_context: int) -> dict[str, int]:
    """The keys may be another sequence's, of a fixed length that is longer than the context."""
    keys = split_heads(op.shape(mha.Slot.KEY), op.required("num_heads"))[2]
    max_keys = max(max_context, keys) if isinstance(keys, int) else max_context
    return {"keys": max_keys, "splits": gqa_routes.max_splits(mha.geometry_of(op), max_keys)}


def _dsa_limits(op: Op, max_context: int) -> dict[str, int]:
    selected = op.shape(dsa.Slot.INDICES)[1]
    _, max_selected = expr.interval(selected, {symbol.name: max_context for symbol in expr.symbols(selected)})
    return {"selected": max_selected, "splits": dsa_routes.max_splits(dsa.geometry_of(op), max_selected)}


def _no_limits(_op: Op, _max_context: int) -> dict[str, int]:
    return {}


CONTRACTS = {
    dsa.OP_TYPE: Contract(dsa.geometry_of, dsa_routes.ROUTES, dsa_routes.recipe, _dsa_limits, on_cpu="numpy"),
    gqa.OP_TYPE: Contract(gqa.geometry_of, gqa_routes.ROUTES, gqa_routes.recipe, _gqa_limits),
    mha.OP_TYPE: Contract(mha.geometry_of, mha.ROUTES, gqa_routes.recipe, _mha_limits),
    gdn.OP_TYPE: Contract(gdn.geometry_of, gdn_routes.ROUTES, gdn_routes.recipe, _no_limits),
    **dict.fromkeys(moe.OP_TYPES, Contract(moe.geometry_of, moe_routes.ROUTES, moe_routes.recipe, _no_limits)),
}


def op_named(name: str, known: Mapping[str, str] = FUSED_OPS) -> str:
    """The op type that a user means by its short or its full name."""
    for short_name, op_type in known.items():
        if str(name).strip().lower() in (short_name, op_type.lower()):
            return op_type
    raise FeedError(f"{name!r} is not one of the ops {', '.join(known)}")


def checked_pins(routes: Mapping[str, str] | None, backend: str | None = None) -> dict[str, str]:
    """Pins by op type. Each names a route of its op, on `backend` if that is given."""
    if routes is None:
        return {}
    if not isinstance(routes, Mapping):
        raise FeedError(f"routes maps ops to routes, such as {{'gqa': 'generic'}}, not {routes!r}")
    pinnable_ops = FUSED_OPS | {"qmoe": moe.QUANTIZED_OP_TYPE, "matmul": matmul.OP_TYPE, "indexer": indexer.OP_TYPE}
    other_routes: dict[str, Sequence[Route[Any]]] = {matmul.OP_TYPE: matmul.ROUTES, indexer.OP_TYPE: indexer.ROUTES}
    pins = {op_named(name, pinnable_ops): pinned for name, pinned in routes.items()}
    for op_type, pinned in pins.items():
        op_routes = CONTRACTS[op_type].routes if op_type in CONTRACTS else other_routes[op_type]
        names = dict.fromkeys(route.name for route in op_routes if backend in (None, route.backend))
        if pinned not in names:
            where = f" on {backend}" if backend else ""
            raise FeedError(f"{op_type} has no route {pinned!r}{where}; it has {', '.join(names) or 'none'}")
    if moe.OP_TYPE in pins:
        pins.setdefault(moe.QUANTIZED_OP_TYPE, pins[moe.OP_TYPE])
    return pins
