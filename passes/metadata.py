"""Give every fused node its route and recipe metadata, including nodes that the input already had."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from passes.log import Record, record
from runtime.errors import FeedError
from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.inference import Analysis
from runtime.ops import gqa
from runtime.ops.contracts import CONTRACTS
from runtime.ops.routing import METADATA_VERSION, RECIPE_KEY, ROUTE_KEY

FUSED_OPS = {"gqa": gqa.OP_TYPE, "dsa": "DynamicSparseAttention", "gdn": "GatedDeltaNet"}


def annotate(analysis: Analysis, *, pins: Mapping[str, str], max_batch: int, max_context: int) -> Iterator[Record]:
    """`pins` maps an op type to the route that the runtime must take."""
    for node in analysis.model.graph.all_nodes():
        if node.domain != MICROSOFT or node.op_type not in FUSED_OPS.values():
            continue
        route: dict[str, Any]
        try:
            if node.op_type not in CONTRACTS or node.graph is not analysis.model.graph:
                raise Unknown
            pinned, contract = pins.get(node.op_type), CONTRACTS[node.op_type]
            route, recipe = contract.describe(
                analysis.op(node), pinned=pinned, max_batch=max_batch, max_context=max_context
            )
        except Unknown:
            route = recipe = {"version": METADATA_VERSION, "backends": {}}
            reason = "no GPU route is known for this node, so it runs on the host"
            yield record("metadata", "note", reason, op=node.op_type, anchor=node.name)
        else:
            backends = route["backends"].values()
            if pinned and not any(each["name"] == pinned for backend in backends for each in backend["candidates"]):
                reason = next(backend["ruled_out"][pinned] for backend in backends if pinned in backend["ruled_out"])
                raise FeedError(f"route {pinned} cannot serve node {node.name!r}: {reason}")
        node.metadata_props[ROUTE_KEY] = json.dumps(route, separators=(",", ":"))
        node.metadata_props[RECIPE_KEY] = json.dumps(recipe, separators=(",", ":"))
