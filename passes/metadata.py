"""Give every fused node its route and recipe metadata, including nodes that the input already had."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from passes.log import Record, record
from runtime.errors import FeedError
from runtime.graph.inference import Analysis
from runtime.ops import matmul
from runtime.ops.metadata import derive, fused_nodes, write
from runtime.ops.routing import METADATA_VERSION, ROUTE_KEY


def annotate(analysis: Analysis, *, pins: Mapping[str, str], max_batch: int, max_context: int) -> Iterator[Record]:
    """`pins` maps an op type to the route that the runtime must take. A product has metadata only if it is pinned."""
    for node in fused_nodes(analysis.model):
        pinned = pins.get(node.op_type)
        metadata = derive(analysis, node, pinned=pinned, max_batch=max_batch, max_context=max_context)
        route = metadata.route
        backends = route["backends"].values()
        if not backends:
            yield record(
                "metadata", "note", f"no recipe is stated: {route['unknown']}", op=node.op_type, anchor=node.name
            )
        elif pinned and not any(each["name"] == pinned for backend in backends for each in backend["candidates"]):
            reason = next(backend["ruled_out"][pinned] for backend in backends if pinned in backend["ruled_out"])
            raise FeedError(f"route {pinned} cannot serve node {node.name!r}: {reason}")
        write(node, metadata)
    for node in (node for node in analysis.model.graph.all_nodes() if node.op_type in matmul.OP_TYPES):
        node.metadata_props.pop(ROUTE_KEY, None)
        if pinned := pins.get(matmul.OP_TYPE):
            node.metadata_props[ROUTE_KEY] = json.dumps({"version": METADATA_VERSION, "pinned": pinned})
