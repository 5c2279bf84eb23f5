"""Give every fused node its route and recipe metadata, including nodes that the input already had."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator

from passes.log import Record, record
from passes.stage import Stage
from runtime.errors import FeedError
from runtime.ops import matmul
from runtime.ops.indexer import routes as indexer
from runtime.ops.metadata import derive, fused_nodes, write
from runtime.ops.routing import METADATA_VERSION, ROUTE_KEY


class Annotate(Stage):
    """A matmul or a TopK has metadata only if its route is pinned."""

    def run(self) -> Iterator[Record]:
        yield from self._annotate_fused_nodes()
        self._pin(matmul.OP_TYPE, matmul.OP_TYPES)
        self._pin(indexer.OP_TYPE, [indexer.OP_TYPE])

    def _annotate_fused_nodes(self) -> Iterator[Record]:
        analysis = self.context.analysis
        options = self.context.options
        for node in fused_nodes(analysis.model):
            pinned = options.pins.get(node.op_type)
            metadata = derive(
                analysis, node, pinned=pinned, max_batch=options.max_batch, max_context=options.max_context
            )
            backends = metadata.route["backends"].values()
            if not backends:
                reason = f"no recipe is stated: {metadata.route['unknown']}"
                yield record("metadata", "note", reason, op=node.op_type, anchor=node.name)
            elif pinned and not any(each["name"] == pinned for backend in backends for each in backend["candidates"]):
                reason = next(backend["ruled_out"][pinned] for backend in backends if pinned in backend["ruled_out"])
                raise FeedError(f"route {pinned} cannot serve node {node.name!r}: {reason}")
            write(node, metadata)

    def _pin(self, op_type: str, node_types: Collection[str]) -> None:
        pinned = self.context.options.pins.get(op_type)
        for node in self.context.model.graph.all_nodes():
            if node.op_type not in node_types:
                continue
            node.metadata_props.pop(ROUTE_KEY, None)
            if pinned:
                node.metadata_props[ROUTE_KEY] = json.dumps({"version": METADATA_VERSION, "pinned": pinned})
