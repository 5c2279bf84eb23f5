"""The last step of each large fusion: act on the check's verdict, and say what happened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.builder import Builder
from passes.check import Verdict
from passes.log import Miss, Record, record
from passes.picture import picture
from passes.provenance import store_proof
from runtime.graph.walk import cone


@dataclass(frozen=True)
class Rewrite:
    """From the labelled `sources`, the graph computes `before` and `node` computes `after`."""

    node: ir.Node
    swaps: Mapping[ir.Value, ir.Value]  # old values, and what takes their place
    sources: Mapping[ir.Value, str]
    before: Sequence[ir.Value]
    after: Sequence[ir.Value]
    proved: Sequence[str] = ()  # what holds for all sizes and inputs, a sentence each
    requires: Sequence[Record] = ()  # the premises of those proofs, which are checked when the model runs


class Outcomes:
    """`original` holds the nodes that were there before the fusion began. `stays` is the hint for a rejection."""

    def __init__(self, build: Builder, stage: str, op_type: str, stays: str) -> None:
        self._build, self._stage, self._op_type, self._stays = build, stage, op_type, stays
        self.original, self._pictured = set(build.graph), False

    def missed(self, anchor: ir.Node, miss: Miss) -> Record:
        return record(self._stage, "missed", miss.reason, op=self._op_type, anchor=anchor.name, hint=miss.hint)

    def conclude(self, anchor: ir.Node, rewrite: Rewrite, verdict: Verdict, reason: str, facts: Record) -> Record:
        """Make the rewrite unless its check failed. The first that is made is also drawn."""
        about: Record = {"op": self._op_type, "anchor": anchor.name, "error": verdict.error, "facts": facts}
        about["skipped_probes"] = verdict.skipped
        if verdict.failure:
            return record(self._stage, "rejected", verdict.failure, **about, hint=self._stays)
        replaced = [node.name for node in cone(rewrite.before, rewrite.sources)[0] if node in self.original]
        if not self._pictured:
            sides, self._pictured = {"before": rewrite.before, "after": rewrite.after}, True
            about["picture"] = {side: picture(values, rewrite.sources) for side, values in sides.items()}
        for old, new in rewrite.swaps.items():
            self._build.replace(old, new)
        store_proof(rewrite.node, rewrite.proved, rewrite.requires)
        about |= {"proved": list(rewrite.proved), "requires": list(rewrite.requires)}
        return record(self._stage, "fused", reason, **about, node=rewrite.node.name, replaced=replaced)
