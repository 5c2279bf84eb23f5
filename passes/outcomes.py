"""The last step of each large fusion: act on the check's verdict, and say what happened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from passes.builder import Builder
from passes.check import Verdict
from passes.log import Miss, Record, record
from passes.lost_shapes import lost_shape
from passes.picture import picture
from passes.provenance import store_proof
from runtime.graph.walk import ancestors, cone, operands

_PRODUCTS = ("MatMul", "Einsum")
_NEAR = 32  # values searched after a Softmax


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
        self.original = set(build.graph)
        self._build = build
        self._stage = stage
        self._op_type = op_type
        self._stays = stays
        self._pictured = False

    def missed(self, anchor: ir.Node, miss: Miss) -> Record:
        """Without the shapes around the anchor nothing is recognised, so a lost one is given as the reason."""
        miss = lost_shape(self._build.analysis, _surroundings(anchor)) or miss
        return record(self._stage, "missed", miss.reason, op=self._op_type, anchor=anchor.name, hint=miss.hint)

    def conclude(self, anchor: ir.Node, rewrite: Rewrite, verdict: Verdict, reason: str, facts: Record) -> Record:
        """Make the rewrite unless its check failed. The first that is made is also drawn."""
        about: Record = {"op": self._op_type, "anchor": anchor.name, "error": verdict.error, "facts": facts}
        about["skipped_probes"] = verdict.skipped
        if verdict.failure:
            return record(self._stage, "rejected", verdict.failure, **about, hint=self._stays)
        replaced = [node.name for node in cone(rewrite.before, rewrite.sources)[0] if node in self.original]
        if not self._pictured:
            self._pictured = True
            sides = {"before": rewrite.before, "after": rewrite.after}
            about["picture"] = {side: picture(values, rewrite.sources) for side, values in sides.items()}
        for old, new in rewrite.swaps.items():
            self._build.replace(old, new)
        store_proof(rewrite.node, rewrite.proved, rewrite.requires)
        about |= {"proved": list(rewrite.proved), "requires": list(rewrite.requires)}
        return record(self._stage, "fused", reason, **about, node=rewrite.node.name, replaced=replaced)


def _surroundings(anchor: ir.Node) -> list[ir.Value]:
    """The anchor's operands. For a Softmax, also those of the product that takes its probabilities."""

    def later(value: ir.Value) -> list[ir.Value]:
        users = [user for user in value.consumers() if user.op_type not in (*_PRODUCTS, "Shape", "Size")]
        return [result for user in users for result in user.outputs]

    found = operands(anchor)
    if anchor.op_type == "Softmax":
        for value in islice(ancestors(anchor.outputs[0], later), _NEAR):
            found += [each for user in value.consumers() if user.op_type in _PRODUCTS for each in operands(user)]
    return found
