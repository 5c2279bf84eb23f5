"""Decide which keys the op is given for each query.

Candidates are the picks, and the window that the mask shows anyway. Where that may leave out a visible key, every key
is a candidate. The mask itself then says which candidates count, so the list holds exactly the keys that it shows.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.attention.cache import find_cache
from passes.attention.core import Core
from passes.attention.mask import total_bias
from passes.attention.spans import Span
from passes.axes import follow, group_size
from passes.builder import Builder
from passes.log import Miss
from passes.sparse.claims import Selection, terms_at
from passes.sparse.listing import Lister, substituted
from passes.sparse.operands import NOT_SELF_ATTENTION
from passes.sparse.proofs import Proof, SelectionProver
from passes.sparse.selection import Marks, Opaque, Picks, SelectionFinder, Ungathered, filled
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import VIEWS


@dataclass(frozen=True)
class Listing:
    """With `local`, the op adds that window of the main cache itself, and the indices count in the other caches."""

    indices: ir.Value
    counts: ir.Value
    form: str
    proof: Proof
    scores: list[ir.Value]  # the matmuls that decide the selection
    window: int | None = None
    local: bool = False
    slots: ir.Value | None = None  # of a static cache: where the new tokens go
    groups: int = 1  # of heads, each with a list of its own


class KeyChooser:
    def __init__(
        self, build: Builder, finder: SelectionFinder, prover: SelectionProver, *, assume_unpadded: bool
    ) -> None:
        self._build = build
        self._finder = finder
        self._prover = prover
        self._assume_unpadded = assume_unpadded

    def choose(self, anchor: ir.Node, core: Core, ungathered: Ungathered, spans: list[Span], *, exact: bool) -> Listing:
        """`core` is the attention as the graph has it. With `exact`, padding queries must keep their results too."""
        lengths = replace(core.axes.lengths, keys=spans[-1].size)
        selection = self._placed(Selection(core, lengths, tuple(spans), exact=exact), ungathered.core)
        bias = self._bias(core)
        if ungathered.picks:
            selection = replace(selection, groups=ungathered.picks.groups)
            listing = self._gathered(anchor, selection, bias, ungathered.picks)
        else:
            selection = self._with_groups(self._with_marks(selection, bias), anchor)
            listing = self._masked(anchor, selection, bias)
        return replace(listing, slots=selection.slots, groups=selection.groups)

    def _bias(self, core: Core) -> ir.Value:
        """`[batch, n, queries, keys]`, where each of the `n` serves a run of heads."""
        axes = core.axes
        with suppress(Miss):
            return total_bias(self._build, core.terms, axes)
        members = group_size(axes.h, *(follow(self._build.analysis, term.place, VIEWS)[-1] for term in core.terms))
        runs = axes.heads // members
        run = expr.index("run", runs)
        return total_bias(self._build, terms_at(core.terms, axes.h, run * members), replace(axes, h=run, heads=runs))

    def _with_groups(self, selection: Selection, anchor: ir.Node) -> Selection:
        """As few groups of heads as the picks allow. The proof then checks them."""
        if selection.marks is not None:
            return replace(selection, groups=math.lcm(*(each.picks.groups for each in selection.all_marks)))
        with suppress(Miss):
            self._prover.prove(selection, anchor)
            return selection
        core = selection.core
        return replace(selection, groups=self._finder.head_groups([term.place for term in core.terms], core.axes))

    def _placed(self, selection: Selection, over_rows: Core) -> Selection:
        """Say where the queries' own tokens are, if the cache is static and so they need not be its last rows."""
        lengths = selection.lengths
        if not isinstance(lengths.keys, int) or lengths.keys == lengths.sequence:
            return selection
        shapes = [self._build.facts[value].shape or () for value in self._build.graph.inputs]
        if not any(len(shape) > 2 and lengths.keys in shape for shape in shapes):
            if not expr.nonnegative(lengths.keys - lengths.sequence):
                raise NOT_SELF_ATTENTION
            return selection
        with suppress(Miss):
            cache = find_cache(self._build, over_rows)
            if cache.kind != "outside":
                return replace(selection, slots=cache.slots)
        return replace(selection, knows_padding=False)

    def _gathered(self, anchor: ir.Node, selection: Selection, bias: ir.Value, picks: Picks) -> Listing:
        lister = Lister(self._build, selection.lengths, selection.groups)
        rows = lister.picked(picks)
        proof = self._prover.prove(replace(selection, rows=rows), anchor)
        keys = lister.unmasked(rows, bias, None) if selection.core.terms else rows
        keys = lister.joined([lister.inside(keys, selection.lengths.keys, causal=True)])
        if not picks.distinct:  # padding queries may still repeat a key
            keys = lister.unique(keys)
        return Listing(*lister.compacted(keys), "gather", proof, self._finder.scores_behind([bias, rows]))

    def _masked(self, anchor: ir.Node, selection: Selection, bias: ir.Value) -> Listing:
        lister = Lister(self._build, selection.lengths, selection.groups)
        proof = self._prover.prove(selection, anchor)
        main = proof.remainders[-1]
        local = self._assume_unpadded and main.is_window and not _marks_of(selection, -1)
        listed_spans = selection.spans[:-1] if local else selection.spans
        lists = []
        start: Dim = 0
        for index, span in enumerate(listed_spans):
            if keys := _segment(lister, selection, proof, bias, index):
                lists.append(lister.shifted(keys, start))
            start = start + span.size
        form = "mask, read whole" if any(remainder.reach is None for remainder in proof.remainders) else "mask"
        scores = self._finder.scores_behind([bias])
        return Listing(*lister.compacted(lister.joined(lists)), form, proof, scores, main.reach or None, local)

    def _with_marks(self, selection: Selection, bias: ir.Value) -> Selection:
        core = selection.core
        marks = []
        try:
            for span in selection.spans:
                places = [span.of(term.place, core.axes.t, "u")[0] for term in core.terms]
                marks.append(self._finder.marks(places, core.axes, expr.index("u", span.size)))
        except Opaque:
            return selection
        selection = replace(selection, marks=tuple(marks))
        match selection.all_marks:
            case [Marks(value=value, on=float(number))]:
                on = substituted(self._build, bias, {value: filled(self._build, value, number)})
                return replace(selection, on=on)
        return selection


def _marks_of(selection: Selection, index: int) -> tuple[Marks, ...]:
    return selection.marks[index] if selection.marks else ()


def _segment(lister: Lister, selection: Selection, proof: Proof, bias: ir.Value, index: int) -> ir.Value | None:
    """The list of one span, if it can hold a key."""
    span = selection.spans[index]
    remainder = proof.remainders[index]
    marks = _marks_of(selection, index)
    is_main = index == len(selection.spans) - 1
    if remainder.reach is None:
        visible = lister.unmasked(lister.everything(span.size), bias, span.start)
        return lister.inside(visible, span.size, causal=True) if is_main else visible
    lists = [lister.picked(each.picks) for each in marks]
    if remainder.reach:
        lists.append(lister.window(remainder.reach))
    if not lists:
        return None
    keys = lister.inside(lister.joined(lists), span.size, causal=is_main)
    if selection.on is None or not proof.can_use_on or (marks and remainder.reach):
        keys = lister.unmasked(keys, bias, span.start)
    elif not remainder.shows_picks:
        keys = lister.unmasked(keys, selection.on, span.start)
    return keys if len(lists) == 1 and all(each.picks.distinct for each in marks) else lister.unique(keys)
