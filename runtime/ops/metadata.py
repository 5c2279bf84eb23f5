"""Writing and reading the route and recipe metadata of nodes. Of what is read, only a pin is ever used."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.inference import Analysis
from runtime.ops.contracts import CONTRACTS
from runtime.ops.routing import METADATA_VERSION, RECIPE_KEY, ROUTE_KEY

KEYS = (ROUTE_KEY, RECIPE_KEY)


def fused_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == MICROSOFT and node.op_type in CONTRACTS]


def derive(
    analysis: Analysis, node: ir.Node, *, pinned: str | None, max_batch: int, max_context: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A fused node's route metadata and recipe metadata."""
    try:
        if node.graph is not analysis.model.graph:
            raise Unknown
        contract = CONTRACTS[node.op_type]
        return contract.describe(analysis.op(node), pinned=pinned, max_batch=max_batch, max_context=max_context)
    except Unknown:
        unknown = {"version": METADATA_VERSION, "backends": {}, "unknown": "its sizes are known only when it runs"}
        return unknown | {"pinned": pinned}, unknown


def stored(node: ir.Node, key: str) -> dict[str, Any] | str:
    """What a node has under `key`, or in a word why that cannot be used."""
    if key not in node.metadata_props:
        return "missing"
    try:
        found = json.loads(node.metadata_props[key])
    except (ValueError, RecursionError):
        return "damaged"
    if not isinstance(found, dict) or not isinstance(found.get("version"), int) or found["version"] < 1:
        return "damaged"
    return "newer" if found["version"] > METADATA_VERSION else found


def pin_of(node: ir.Node) -> str | None:
    route = stored(node, ROUTE_KEY)
    return pinned if isinstance(route, dict) and isinstance(pinned := route.get("pinned"), str) else None


def current(analysis: Analysis, node: ir.Node) -> tuple[tuple[dict[str, Any], dict[str, Any]], str | None]:
    """A fused node's metadata as this release derives it, and what is wrong with the stored one, if anything is."""
    found = [stored(node, key) for key in KEYS]
    limits = found[1].get("limits") if isinstance(found[1], dict) else None
    batch, context = (limits.get(name) if isinstance(limits, dict) else None for name in ("batch", "sequence"))
    if not (
        isinstance(batch, int) and isinstance(context, int) and 0 < min(batch, context) <= max(batch, context) < 2**62
    ):
        batch, context = 1, 4096
    names = [route.name for route in CONTRACTS[node.op_type].routes]
    pinned = pin_of(node) if pin_of(node) in names else None
    derived = derive(analysis, node, pinned=pinned, max_batch=batch, max_context=context)
    return derived, next((each for each in found if isinstance(each, str)), None if found == list(derived) else "stale")


def complaints(analysis: Analysis) -> list[str]:
    faults = Counter(current(analysis, node)[1] for node in fused_nodes(analysis.model))
    return [
        f"the route and recipe metadata of {count} fused node{'s' * (count > 1)} is {fault}, so it is derived again; "
        "`python -m compiler optimize` writes it anew"
        for fault, count in faults.items()
        if fault
    ]
