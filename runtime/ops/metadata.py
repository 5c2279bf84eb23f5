"""Writing and reading the route and recipe metadata of nodes. Of what is read, only a pin is ever used.

Releases differ in their routes and recipes, so stored metadata need not equal what this release derives. A checksum
beside it tells what some release wrote, which is derived again silently, from what was changed afterwards.
"""

from __future__ import annotations

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.inference import Analysis
from runtime.graph.walk import subgraphs
from runtime.ops import mha
from runtime.ops.contracts import CONTRACTS, JsonObject, NodeMetadata
from runtime.ops.routing import METADATA_VERSION, RECIPE_KEY, ROUTE_KEY

CHECKSUM_KEY = "fusewright.checksum"
_DEFAULT_MAX_BATCH = 1
_DEFAULT_MAX_CONTEXT = 4096


class Fault(StrEnum):
    """Why stored metadata gives a warning."""

    MISSING = "missing"
    DAMAGED = "damaged"
    NEWER = "newer"
    STALE = "stale"  # it was changed after it was written, or it pins a route that this release lacks


@dataclass(frozen=True)
class _Limits:
    """The sizes for which a recipe states its bounds."""

    max_batch: int
    max_context: int


def fused_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == MICROSOFT and node.op_type in CONTRACTS]


def derive(analysis: Analysis, node: ir.Node, *, pinned: str | None, max_batch: int, max_context: int) -> NodeMetadata:
    """A fused node's metadata, by this release's routes and recipes."""
    try:
        contract = CONTRACTS[node.op_type]
        op = _analysis_of(analysis, node.graph).op(node)
        return contract.describe(op, pinned=pinned, max_batch=max_batch, max_context=max_context)
    except Unknown:
        unknown = {"version": METADATA_VERSION, "backends": {}, "unknown": "its sizes are known only when it runs"}
        return NodeMetadata(route=unknown | {"pinned": pinned}, recipe=unknown)


def _analysis_of(analysis: Analysis, graph: ir.Graph | None) -> Analysis:
    """That of the main graph, or of a branch of one of its Ifs, as in a merged decoder."""
    if graph is analysis.model.graph:
        return analysis
    if graph not in analysis.branches:
        owner = next((node for node in analysis.model.graph if node.op_type == "If" and graph in subgraphs(node)), None)
        analysis.branches.update(analysis.of_bodies(owner) if owner else {})
    if graph is None or graph not in analysis.branches:
        raise Unknown
    return analysis.branches[graph]


def write(node: ir.Node, metadata: NodeMetadata) -> None:
    node.metadata_props[ROUTE_KEY] = json.dumps(metadata.route, separators=(",", ":"))
    node.metadata_props[RECIPE_KEY] = json.dumps(metadata.recipe, separators=(",", ":"))
    node.metadata_props[CHECKSUM_KEY] = _checksum(node)


def pin_of(node: ir.Node) -> str | None:
    route = _read(node, ROUTE_KEY)
    if isinstance(route, Fault):
        return None
    pinned = route.get("pinned")
    return pinned if isinstance(pinned, str) else None


def current(analysis: Analysis, node: ir.Node) -> NodeMetadata:
    """A fused node's metadata as this release derives it, for the stored pin and limits."""
    recipe = _read(node, RECIPE_KEY)
    limits = None if isinstance(recipe, Fault) else _limits_of(recipe)
    limits = limits or _Limits(_DEFAULT_MAX_BATCH, _DEFAULT_MAX_CONTEXT)
    pinned = pin_of(node)
    if all(route.name != pinned for route in CONTRACTS[node.op_type].routes):
        pinned = None
    return derive(analysis, node, pinned=pinned, max_batch=limits.max_batch, max_context=limits.max_context)


def complaints(analysis: Analysis) -> list[str]:
    """A warning for each kind of fault that the model's fused nodes have."""
    faults = Counter(_fault(analysis, node) for node in fused_nodes(analysis.model))
    messages = []
    for fault, count in faults.items():
        if fault is not None:
            nodes = "node" if count == 1 else "nodes"
            messages.append(
                f"the route and recipe metadata of {count} fused {nodes} is {fault}, so it is derived again; "
                "`python -m compiler optimize` writes it anew"
            )
    return messages


def _fault(analysis: Analysis, node: ir.Node) -> Fault | None:
    if node.op_type == mha.OP_TYPE and ROUTE_KEY not in node.metadata_props:
        return None  # other tools write this op too, and earlier releases kept it as it came
    derived = current(analysis, node)
    route = _read(node, ROUTE_KEY)
    if isinstance(route, Fault):
        return route
    recipe = _read(node, RECIPE_KEY)
    if isinstance(recipe, Fault):
        return recipe
    stored = NodeMetadata(route, recipe)
    if stored == derived:
        return None
    keeps_pin = route.get("pinned") == derived.route["pinned"]
    return None if keeps_pin and _is_as_written(node, stored) else Fault.STALE


def _is_as_written(node: ir.Node, stored: NodeMetadata) -> bool:
    """Whether the metadata is as some release left it."""
    if CHECKSUM_KEY in node.metadata_props:
        return node.metadata_props[CHECKSUM_KEY] == _checksum(node)
    # The first release wrote no checksum, so all that can be checked is that the fields are there.
    has_backends = all(isinstance(part.get("backends"), dict) for part in (stored.route, stored.recipe))
    has_limits = "unknown" in stored.recipe or _limits_of(stored.recipe) is not None
    return "pinned" in stored.route and has_backends and has_limits


def _checksum(node: ir.Node) -> str:
    text = node.metadata_props[ROUTE_KEY] + node.metadata_props[RECIPE_KEY]
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _read(node: ir.Node, key: str) -> JsonObject | Fault:
    """What a node has under `key`, or why that cannot be used."""
    if key not in node.metadata_props:
        return Fault.MISSING
    try:
        found = json.loads(node.metadata_props[key])
    except (ValueError, RecursionError):
        return Fault.DAMAGED
    if not isinstance(found, dict) or not isinstance(found.get("version"), int) or found["version"] < 1:
        return Fault.DAMAGED
    return Fault.NEWER if found["version"] > METADATA_VERSION else found


def _limits_of(recipe: JsonObject) -> _Limits | None:
    limits = recipe.get("limits")
    if not isinstance(limits, dict):
        return None
    sizes = [limits.get("batch"), limits.get("sequence")]
    if not all(isinstance(size, int) and 0 < size < 2**62 for size in sizes):
        return None
    return _Limits(max_batch=limits["batch"], max_context=limits["sequence"])
