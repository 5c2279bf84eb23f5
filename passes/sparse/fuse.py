"""Fuse every attention over selected keys: recognise, emit, check, and only then replace. The indexer stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.attention.core import STAYS, Core
from passes.attention.reading import anchors, cores, first_fit, sink_of
from passes.attention.spans import Span
from passes.axes import extent, gather_axes, scatter_axes
from passes.builder import Builder, by_slot
from passes.check import Checker
from passes.log import Miss, Record
from passes.outcomes import Outcomes, Rewrite
from passes.padding.rows import Demand, FusedRows, fuse_as_demanded
from passes.probing import SCENARIOS, Lengths, Probe, Prober, Scenario
from passes.sparse.folding import Fold
from passes.sparse.keys import KeyChooser, Listing
from passes.sparse.operands import Operands, find_operands, segments, with_plain_cache
from passes.sparse.proofs import SelectionProver
from passes.sparse.selection import INT32, SelectionFinder, Ungathered
from runtime.graph import expr
from runtime.graph.facts import MICROSOFT, Unknown
from runtime.graph.walk import cone
from runtime.ops.dsa import OP_TYPE, Slot, geometry_of
from runtime.ops.heads import head_facts
from runtime.ops.indexer import indexer_facts

_ENDLESS = 1 << 20  # tokens: a list that still grows at this length has no fixed size


class SparseFusion:
    """`leaks` names the anchors that must keep the rows of padding tokens, and says why."""

    def __init__(
        self, build: Builder, prober: Prober, checker: Checker, leaks: Mapping[str, Demand], *, assume_unpadded: bool
    ) -> None:
        self.fused_rows: list[FusedRows] = []
        self._leaks = leaks
        self._build = build
        self._analysis = build.analysis
        self._checker = checker
        self._assume_unpadded = assume_unpadded
        self._finder = SelectionFinder(build, prober)
        self._chooser = KeyChooser(build, self._finder, SelectionProver(prober), assume_unpadded=assume_unpadded)
        self._outcomes = Outcomes(build, "sparse", OP_TYPE, STAYS)

    def run(self, progress: Callable[[list[ir.Node]], Iterable[ir.Node]]) -> dict[ir.Node, Record]:
        """A record for each anchor that selects or pools its keys. The others are left to GroupQueryAttention."""
        found = anchors(self._build) if any(node.op_type == "TopK" for node in self._outcomes.original) else []
        records = {}
        for anchor in progress(found):
            if sparse := self._readings(anchor, lambda core: self._selects(core) or self._joins_pooled_keys(core)):
                records[anchor] = self._fuse(anchor, sparse)
        # GroupQueryAttention cannot read two caches. This op can, but only a model that has it loses nothing by it.
        if any(entry["status"] == "fused" for entry in records.values()):
            for anchor in (anchor for anchor in found if anchor not in records):
                if joining := self._readings(anchor, lambda core: len(segments(self._analysis, core)) > 1):
                    records[anchor] = self._fuse(anchor, joining)
                elif anchor.name in self._leaks:
                    # With a sink, this op keeps the rows of padding without a whole bias.
                    with suppress(Miss):
                        if sinking := self._readings(anchor, lambda core: core.sink is not None):
                            records[anchor] = first_fit(sinking, partial(self._replace, anchor, exact=True))
        return records

    def _selects(self, core: Core) -> bool:
        return any(self._finder.is_selected(place.value) for place in (core.key, *(term.place for term in core.terms)))

    def _joins_pooled_keys(self, core: Core) -> bool:
        """Whether a second cache has a row for each block of tokens, as in DeepSeek-V4's layers without an indexer."""
        *others, _ = segments(self._analysis, core)
        atoms = (atom for span in others for atom in expr.atoms(span.size))
        return any(isinstance(atom, expr.Call) and atom.function == "floordiv" for atom in atoms)

    def _readings(self, anchor: ir.Node, wanted: Callable[[Core], bool]) -> list[Core]:
        found = []
        for core in cores(self._build, anchor):
            with suppress(Miss, Unknown):
                found += [core] if isinstance(core, Core) and wanted(core) else []
        return found

    def _fuse(self, anchor: ir.Node, readings: list[Core]) -> Record:
        def fuse(exact: bool) -> Record:
            return first_fit(readings, lambda core: self._replace(anchor, core, exact=exact))

        try:
            return fuse_as_demanded(self._leaks.get(anchor.name or ""), fuse)
        except Miss as miss:
            return self._outcomes.missed(anchor, miss)

    def _replace(self, anchor: ir.Node, core: Core, *, exact: bool) -> Record:
        build = self._build
        axes = core.axes
        core, swaps = with_plain_cache(build, core)
        ungathered = self._finder.ungathered(core)
        spans = segments(self._analysis, ungathered.core)
        self._refuse_inexpressible(core, ungathered, spans)
        listing = self._chooser.choose(anchor, core, ungathered, spans, exact=exact)
        operands = find_operands(build, ungathered.core, spans, ungathered.value_row)
        if not 0 <= operands.scale < math.inf:
            raise Miss("the scale is negative, which the op refuses", STAYS)
        if listing.groups > 1 and core.sink is not None:
            raise Miss("heads select different keys, and their sinks cannot be folded into the batch with them", STAYS)
        operands = Fold(build, axes.lengths.batch, listing.groups).operands(operands)
        node = _emit(build, operands, listing, sink_of(build, core))

        place, heads = core.split_heads(core.result(listing.proof.idle_guards))
        layout = [[axes.b], [axes.s], heads, [core.channel]]
        output = operands.finish(build.reshape(node.outputs[0], self._analysis.shape(operands.query)))
        fresh = scatter_axes(build, output, [axis for group in layout for axis in group], place)
        old, new = (gather_axes(build, replace(place, value=value), layout) or value for value in (place.value, fresh))
        boundary = dict.fromkeys(listing.scores, "index scores") | self._sources(anchor, core, operands)
        facts = self._facts(node, operands, listing)
        lengths = replace(axes.lengths, keys=spans[-1].size)
        scenarios = self._scenarios(lengths, 2 * (facts["selected"] or 0) + (listing.window or 0))
        specified = _real_rows if listing.proof.left_out else _all_rows
        verdict = self._checker.compare([old], [new], list(boundary), lengths, scenarios, specified)
        rewrite = Rewrite(
            node,
            swaps | {place.value: fresh},
            boundary,
            [place.value],
            [output],
            listing.proof.proved,
            listing.proof.requires,
        )
        reason = f"attention over keys selected by a {listing.form}"
        if not verdict.failure:
            self.fused_rows.append(_rows(node, anchor, lengths, listing))
        return self._outcomes.conclude(anchor, rewrite, verdict, reason, facts)

    def _refuse_inexpressible(self, core: Core, ungathered: Ungathered, spans: list[Span]) -> None:
        lengths = core.axes.lengths
        if core.softcap:
            raise Miss("the scores are capped, and the op has no softcap", STAYS)
        if ungathered.picks and len(spans) > 1:
            raise Miss("keys are gathered from several caches that were joined", STAYS)
        if core.causal and (ungathered.picks or spans[-1].start + spans[-1].size != lengths.keys):
            raise Miss("is_causal hides keys by their order in a list that is not the cache of tokens", STAYS)
        if not self._build.can_compute(lengths.batch, lengths.sequence, *(span.size for span in spans)):
            raise Unknown
        if expr.symbols(extent(core.axes.d), extent(core.channel)):
            raise Unknown

    def _scenarios(self, lengths: Lengths, listed: int) -> list[Scenario]:
        """The usual ones, and one with more keys than are `listed` for a query."""
        usual = [scenario for scenario in SCENARIOS if not (scenario.padded and self._assume_unpadded)]
        keys = listed + 33
        has_cache = lengths.keys != lengths.sequence
        return [*usual, Scenario("past the selection", 1, 2 if has_cache else keys, keys)]

    def _sources(self, anchor: ir.Node, core: Core, operands: Operands) -> dict[ir.Value, str]:
        """Where the old region and the new one both start. An op's own cache update and bias lie inside them."""
        found: dict[ir.Value, str] = {}
        for source, label in operands.sources.items():
            spelled_out = anchor.op_type != "Softmax" and source.producer() not in self._outcomes.original
            starts = cone([source], set(filter(None, anchor.inputs)))[1] if spelled_out else core.sources_of(source)
            found |= {each: label for each in starts if not each.is_initializer()}
        return found

    def _facts(self, node: ir.Node, operands: Operands, listing: Listing) -> dict[str, Any]:
        geometry = geometry_of(self._analysis.op(node))
        slots = self._analysis.shape(listing.indices)[1]
        most = [expr.interval(slots, {s.name: n for s in expr.symbols(slots)})[1] for n in (_ENDLESS, 2 * _ENDLESS)]
        return {
            **head_facts(geometry),
            "selection": listing.form,
            "selected": most[0] if most[0] == most[1] else None,
            "head_groups": listing.groups,
            "window": listing.window,
            "mode": "local_plus_selected" if listing.local else "selected_only",
            "caches": len(operands.keys),
            "latent": operands.latent or None,
            "sinks": self._analysis.op(node).has(Slot.SINK),
            **indexer_facts(self._analysis, listing.indices),
        }


def _rows(node: ir.Node, anchor: ir.Node, lengths: Lengths, listing: Listing) -> FusedRows:
    return FusedRows(
        node=node,
        anchor=anchor.name or "",
        lengths=lengths,
        slots=listing.slots,
        groups=listing.groups,
        changes=listing.proof.left_out,
        hides=listing.proof.hides,
        equal_pasts=listing.proof.equal_pasts,
    )


def _real_rows(probe: Probe, _slot: int, result: np.ndarray) -> np.ndarray:
    return result[probe.real_queries]


def _all_rows(_probe: Probe, _slot: int, result: np.ndarray) -> np.ndarray:
    return result


def _emit(build: Builder, operands: Operands, listing: Listing, sink: ir.Value | None) -> ir.Node:
    batch, sequence, heads, size = build.analysis.shape(operands.query)
    kv_heads = build.analysis.shape(operands.keys[-1])[1]
    dtype = build.facts[operands.values[-1]].dtype
    assert dtype is not None
    inputs: dict[int, ir.Value | None] = {
        Slot.QUERY: build.cast(build.reshape(operands.query, (batch, sequence, heads * size)), dtype),
        Slot.INDICES: listing.indices,
        Slot.COUNTS: listing.counts,
        Slot.SINK: sink and build.cast(sink, dtype),
    }
    caches = [[build.cast(rows, dtype) for rows in each] for each in (operands.keys, operands.values)]
    for which, (*others, main) in enumerate(caches):
        rows = build.analysis.shape(main)[2]
        new = build.transpose(build.slice(main, 2, rows - sequence, rows), (0, 2, 1, 3))
        inputs[Slot.KEY + which] = build.reshape(new, (batch, sequence, kv_heads * size))
        inputs[Slot.PAST_KEY + which] = cache = main if listing.local else build.concat([*others, main], 2)
        inputs[Slot.AUXILIARY_KEY + which] = build.concat(others, 2) if listing.local else None
    total = build.analysis.shape(cache)[2]
    inputs[Slot.SEQLENS_K] = build.expand(build.cast(build.vector([total - 1]), INT32), [batch])
    inputs[Slot.TOTAL] = build.cast(build.scalar(total), INT32)
    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": kv_heads, "scale": operands.scale}
    if listing.local:
        attributes |= {"attention_mode": "local_plus_selected", "selected_kv_source": "auxiliary"}
        attributes["local_window_size"] = listing.window
        if caches[0] == caches[1]:
            attributes["auxiliary_kv_shared"] = 1
            inputs[Slot.AUXILIARY_VALUE] = None
    return build.node(OP_TYPE, by_slot(inputs), domain=MICROSOFT, **attributes)
