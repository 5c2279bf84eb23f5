"""The stage that follows the attention fusions, and answers for the rows of padding tokens that they change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passes.attention.mask_claims import Padding
from passes.log import Record, record
from passes.padding.ports import find_leaks
from passes.padding.rows import Demand, FusedRows, Leak, merged
from passes.padding.spread import MIXING_OPS, Spread
from passes.proof.premises import Premises, as_logged
from passes.provenance import store_proof
from passes.stage import Stage
from runtime.graph.assumptions import Sizes
from runtime.graph.expr import Dim
from runtime.graph.requirements import Requirement, Size
from runtime.graph.walk import cone, operands

_CONTAINED = "the rows of padding tokens, which the op may change, reach no real token"


class _Attempt(NamedTuple):
    spread: Spread
    equal_pasts: tuple[Dim, ...]
    leaks: list[Leak]


class ContainPadding(Stage):
    """Proves that no real token reads a changed row. Where one may, the stages must run again with `context.leaks`.

    If the op that reads them ignores padding by design, as a recurrence does, padded inputs are refused instead.
    So they are if the proof cannot read that op, and the attentions before it have turned out to have no exact form.
    """

    def run(self) -> Iterator[Record]:
        context = self.context
        if context.options.assume_unpadded or not any(rows.changes for rows in context.fused_rows):
            return
        entries = {entry["node"]: entry for entry in context.log if entry["status"] == "fused" and "node" in entry}
        required = [each for entry in entries.values() for each in entry.get("requires", ())]
        premises = Premises.from_requirements(required, context.model.graph)
        for padding in dict.fromkeys(padding for rows in context.fused_rows for padding in rows.changes):
            attempt = self._follow(padding, premises, ())
            if attempt.leaks:
                attempt = self._follow_with_equal_pasts(padding, premises) or attempt
            if attempt.leaks:
                yield from self._answer(attempt.leaks, attempt.spread.sources, padding, entries)
            else:
                self._accept(attempt, padding, entries)

    def _follow_with_equal_pasts(self, padding: Padding, premises: Premises) -> _Attempt | None:
        """None unless that ends all leaks. Two layers give a token one column of the mask only with equal pasts."""
        pasts = self.context.prober.all_pasts(self.context.fused_rows[0].lengths.sequence)
        if len(pasts) < 2:
            return None
        attempt = self._follow(padding, premises, pasts)
        return None if attempt.leaks else attempt

    def _follow(self, padding: Padding, premises: Premises, equal_pasts: tuple[Dim, ...]) -> _Attempt:
        context = self.context
        spread = Spread(context.build, context.prober, context.fused_rows, padding, premises, equal_pasts)
        return _Attempt(spread, equal_pasts, find_leaks(spread, context.interface))

    def _accept(self, attempt: _Attempt, padding: Padding, entries: dict[str, Record]) -> None:
        """Record the proof and its premises. The one on the caches grows with the layers, so only the first has it."""
        spread = attempt.spread
        sizes = Sizes(self.context.analysis)
        exact_length = []
        if spread.eraser.needs_exact_length:
            exact_length.append(_equal((padding.mask.name, 1), sizes.of(spread.step.total)))
        _add(entries, spread.sources, [_CONTAINED], exact_length)
        pasts = [sizes.of(past) for past in attempt.equal_pasts]
        _add(entries, spread.sources[:1], [], [_equal(past, pasts[0]) for past in pasts[1:]])

    def _answer(
        self, leaks: Sequence[Leak], sources: Sequence[FusedRows], padding: Padding, entries: dict[str, Record]
    ) -> Iterator[Record]:
        """Demand that the attentions keep the rows, or else refuse padding."""
        context = self.context
        can_refuse = padding.beyond is not False and all(rows.slots is None for rows in sources)
        cause = next((leak for leak in leaks if leak.node.op_type in MIXING_OPS and can_refuse), None)
        if cause is None:
            firm = [leak for leak in leaks if not (leak.is_unread and can_refuse)]
            before = context.leaks
            context.leaks = merged(before, _demands(firm, context.fused_rows, is_firm=True))
            context.leaks = merged(context.leaks, _demands(leaks, context.fused_rows, is_firm=False))
            if firm or context.leaks != before:
                return
            cause = leaks[0]
        name = padding.mask.name
        _add(entries, sources, [], [Requirement("unpadded", input=name).to_json()])
        reason = f"{cause.reason}, so input {name!r} must hold only 1; to pad it, pass --skip gqa,dsa"
        yield record("padding", "note", f"{reason}. Stock onnxruntime does not check this", anchor=cause.node.name)


def _equal(size: Size, other: Size) -> Record:
    return as_logged(Requirement("equal", size=size, other=other))


def _add(entries: dict[str, Record], fused: Sequence[FusedRows], proved: list[str], requires: list[Record]) -> None:
    for rows in fused:
        entry = entries[rows.node.name or ""]
        entry["proved"] += [claim for claim in proved if claim not in entry["proved"]]
        entry["requires"] += [premise for premise in requires if premise not in entry["requires"]]
        store_proof(rows.node, entry["proved"], entry["requires"])


def _demands(leaks: Sequence[Leak], fused: Sequence[FusedRows], *, is_firm: bool) -> dict[str, Demand]:
    """The anchor of each attention whose changed rows come before a leak, with the first such leak.

    Where a leak is fed through the state alone, any attention may be the cause.
    """
    if not leaks:
        return {}
    anchors = {rows.node: rows.anchor for rows in fused if rows.changes}
    seen: set[ir.Value] = set()
    found: dict[str, Demand] = {}
    for leak in leaks:
        for node in cone(operands(leak.node), seen).nodes:
            seen.update(node.outputs)
            if node in anchors:
                found[anchors[node]] = Demand(leak.reason, is_firm)
    return found or dict.fromkeys(anchors.values(), Demand(leaks[0].reason, is_firm))
