"""Decide which keys the op is given for each query.

Candidates are the picks, and the window that the mask shows anyway. Where that may leave out a visible key, every key
is a candidate. The mask itself then says which candidates count, so the list holds exactly the keys that it shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from passes.attention.core import Core
from passes.attention.mask import total_bias
from passes.axes import gather_earliest
from passes.builder import Builder
from passes.probing import Lengths
from passes.sparse.evidence import Evidence, Findings, Remainder
from passes.sparse.listing import Lister, substituted
from passes.sparse.operands import Span
from passes.sparse.selection import Marks, Opaque, Picks, SelectionFinder, filled
from runtime.graph import expr
from runtime.graph.expr import Dim


@dataclass(frozen=True)
class Listing:
    """With `local`, the op adds that window of the main cache itself, and the indices count in the other caches."""

    indices: ir.Value
    counts: ir.Value
    form: str
    findings: Findings
    scores: list[ir.Value]  # the products that decide the selection
    window: int | None = None
    local: bool = False


class KeyChooser:
    def __init__(self, build: Builder, finder: SelectionFinder, evidence: Evidence, *, assume_unpadded: bool) -> None:
        self._build, self._finder, self._evidence, self._assume_unpadded = build, finder, evidence, assume_unpadded

    def choose(self, core: Core, gathered: Picks | None, spans: list[Span], lengths: Lengths) -> Listing:
        """`core` is the attention as the graph has it, and `gathered` the rows that its keys are gathered from."""
        build, lister = self._build, Lister(self._build, lengths)
        bias, rows = total_bias(build, core.terms, core.axes), lister.picked(gathered) if gathered else None
        scores, guards = self._finder.scores_behind([bias, rows or bias]), {}
        for index, guard in enumerate(core.guards):
            holds = gather_earliest(build, guard.condition, core.axes.scores)
            if holds is not None and set(self._finder.scores_behind([holds])) <= set(scores):
                guards[index] = holds if guard.zero_when else build.op("Not", holds)
        whole = Span(0, lengths.keys) if rows else spans[-1]
        findings = self._evidence.examine(bias, rows, guards, scores, whole, lengths, causal=core.causal)
        if gathered and rows:
            keys = lister.inside(lister.unmasked(rows, bias, None) if core.terms else rows, lengths.keys, causal=True)
            keys = lister.joined([keys])
            return Listing(
                *lister.compacted(keys if gathered.distinct else lister.unique(keys)), "gather", findings, scores
            )

        marks, remainders, on = self._apart(core, bias, spans, lengths)
        window = remainders[-1].reach or None
        local = self._assume_unpadded and len(spans) > 1 and remainders[-1].is_window and not marks[-1]
        lists: list[ir.Value] = []
        start: Dim = 0
        for span, own, remainder in list(zip(spans, marks, remainders, strict=True))[: -1 if local else None]:
            if listed := _segment(lister, span, own, remainder, bias, on, main=span is spans[-1]):
                lists.append(lister.shifted(listed, start))
            start = start + span.size
        form = "mask, read whole" if any(remainder.reach is None for remainder in remainders) else "mask"
        return Listing(*lister.compacted(lister.joined(lists)), form, findings, scores, window, local)

    def _apart(
        self, core: Core, bias: ir.Value, spans: list[Span], lengths: Lengths
    ) -> tuple[list[list[Marks]], list[Remainder], ir.Value | None]:
        """Each segment's marks and the rest of its mask; and the mask as a picked key meets it, if one tensor picks."""
        build, axes = self._build, core.axes
        try:
            marks = []
            for span in spans:
                places = [span.of(term.place, axes.t, "u")[0] for term in core.terms]
                marks.append(self._finder.marks(places, axes, expr.index("u", span.size)))
            every = [each for own in marks for each in own]
            off = substituted(build, bias, {each.value: each.off for each in every})
            if self._finder.is_dynamic(off):
                raise Opaque
        except Opaque:
            return [[] for _ in spans], [Remainder() for _ in spans], None
        only = every[0] if len(every) == 1 else None
        on = [substituted(build, bias, {only.value: filled(build, only.value, n)}) for n in only.on] if only else []
        return marks, self._evidence.remainders(off, on, spans, lengths), on[0] if on else None


def _segment(
    lister: Lister,
    span: Span,
    marks: Sequence[Marks],
    remainder: Remainder,
    bias: ir.Value,
    on: ir.Value | None,
    *,
    main: bool,
) -> ir.Value | None:
    if remainder.reach is None:
        visible = lister.unmasked(lister.everything(span.size), bias, span.start)
        return lister.inside(visible, span.size, causal=True) if main else visible
    lists = [lister.picked(each.picks) for each in marks] + (
        [lister.window(remainder.reach)] if remainder.reach else []
    )
    if not lists:
        return None
    keys = lister.inside(lister.joined(lists), span.size, causal=main)
    if on is None or (marks and remainder.reach):
        keys = lister.unmasked(keys, bias, span.start)
    elif not (marks and remainder.shows_picks):  # which leaves no use for the dense mask
        keys = lister.unmasked(keys, on, span.start)
    return keys if len(lists) == 1 and all(each.picks.distinct for each in marks) else lister.unique(keys)
