"""The stage that follows the attention fusions, and answers for the rows of padding tokens that they change."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from passes.attention.mask_claims import Padding
from passes.log import Record, record
from passes.padding.ports import find_leaks
from passes.padding.rows import FusedRows, Leak
from passes.padding.spread import MIXING_OPS, Spread
from passes.proof.premises import Premises
from passes.provenance import store_proof
from passes.stage import Stage
from runtime.graph.assumptions import Sizes
from runtime.graph.requirements import Requirement
from runtime.graph.walk import cone, operands

_CONTAINED = "the rows of padding tokens, which the op may change, reach no real token"


class ContainPadding(Stage):
    """Proves that no real token reads a changed row. Where one may, the stages must run again with `context.leaks`.

    If the op that reads them ignores padding by design, as a recurrence does, padded inputs are refused instead.
    """

    def run(self) -> Iterator[Record]:
        context = self.context
        if context.options.assume_unpadded or not any(rows.changes for rows in context.fused_rows):
            return
        entries = {entry["node"]: entry for entry in context.log if entry["status"] == "fused" and "node" in entry}
        required = [each for entry in entries.values() for each in entry.get("requires", ())]
        premises = Premises.from_requirements(required, context.model.graph)
        for padding in dict.fromkeys(padding for rows in context.fused_rows for padding in rows.changes):
            spread = Spread(context.build, context.prober, context.fused_rows, padding, premises)
            leaks = find_leaks(spread, context.interface)
            mixer = next((leak for leak in leaks if leak.node.op_type in MIXING_OPS), None)
            if not leaks:
                _add(entries, spread.sources, [_CONTAINED], self._length_premises(spread, padding))
            elif mixer and padding.beyond is not False and all(rows.slots is None for rows in spread.sources):
                name = padding.mask.name
                _add(entries, spread.sources, [], [Requirement("unpadded", input=name).to_json()])
                reason = f"{mixer.reason}, so input {name!r} must hold only 1; to pad it, pass --skip gqa,dsa"
                yield record("padding", "note", reason, anchor=mixer.node.name)
            else:
                context.leaks |= _culprits(leaks, context.fused_rows)

    def _length_premises(self, spread: Spread, padding: Padding) -> list[Record]:
        if not spread.eraser.needs_exact_length:
            return []
        sizes = Sizes(self.context.analysis)
        requirement = Requirement("equal", size=(padding.mask.name, 1), other=sizes.of(spread.step.total))
        return [json.loads(json.dumps(requirement.to_json()))]


def _add(entries: dict[str, Record], fused: Sequence[FusedRows], proved: list[str], requires: list[Record]) -> None:
    for rows in fused:
        entry = entries[rows.node.name or ""]
        entry["proved"] += [claim for claim in proved if claim not in entry["proved"]]
        entry["requires"] += [premise for premise in requires if premise not in entry["requires"]]
        store_proof(rows.node, entry["proved"], entry["requires"])


def _culprits(leaks: Sequence[Leak], fused: Sequence[FusedRows]) -> dict[str, str]:
    """The anchor of each attention whose changed rows come before a leak, with the first such leak.

    Where a leak is fed through the state alone, any attention may be the cause.
    """
    anchors = {rows.node: rows.anchor for rows in fused if rows.changes}
    seen: set[ir.Value] = set()
    found: dict[str, str] = {}
    for leak in leaks:
        for node in cone(operands(leak.node), seen).nodes:
            seen.update(node.outputs)
            if node in anchors:
                found[anchors[node]] = leak.reason
    return found or dict.fromkeys(anchors.values(), leaks[0].reason)
