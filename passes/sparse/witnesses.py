"""Guesses at a key that a query sees. The proof checks them, so a bad guess can only cost a fusion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from passes.axes import extent
from passes.proof.cases import Case
from passes.proof.elements import Elements
from passes.proof.pick_rules import best_slot, top_k_axis
from passes.sparse.scores import Region
from passes.sparse.selection import Picks
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.views import with_axis
from runtime.graph.walk import cone, operands


def indices_read(elements: Elements) -> list[Dim]:
    """The index variables at which anything has been read, among them those that stand for "some element"."""
    symbols = expr.symbols(*(position for read in elements.reads() for position in read.at))
    return [expr.of_atom(symbol) for symbol in sorted(symbols) if symbol.end is not None]


def _slot_at(case: Case, position: Dim, width: Dim) -> Dim:
    """As an index variable, with which the offsets of a Reshape cancel."""
    if not case.is_index(position, width):
        return 0
    slot = case.unknown_index(width)
    case.assume_index(slot - position, 1)
    return slot


class Witnesses:
    """`widths` are the lengths of the lists of picks."""

    def __init__(self, analysis: Analysis, region: Region, widths: Sequence[Dim]) -> None:
        ops = [analysis.op(node) for node in region.nodes]
        self._analysis = analysis
        self._top_ks = [op for op in ops if op.node.op_type == "TopK"]
        self._pieces = [[width] for width in widths]  # the lengths of the lists that are joined into one
        for op in (op for op in ops if op.node.op_type == "Concat"):
            sizes = [op.shape(slot)[op.attr("axis")] for slot in range(len(op.inputs))]
            if sum(sizes) in widths:
                self._pieces.append(sizes)
        is_plain = len(self._pieces) == len(widths) and all(op.attr("sorted", 1) for op in self._top_ks)
        self.slot_choices = (True,) if is_plain else (True, False)  # for `only_one`, which makes fewer cases
        maxima = [op for op in ops if op.node.op_type == "ReduceMax" and op.dtype().is_floating_point()]
        maxima = [op for op in maxima if len(op.reduced_axes()) == 1]
        sizes_pooled = {op.node.outputs[0]: op.shape()[op.reduced_axes()[0]] for op in maxima}
        pooled = {value: size for value, size in sizes_pooled.items() if isinstance(size, int) and size > 1}
        ranked = {node for op in self._top_ks for node in cone(operands(op.node)[:1], region.scores)[0]}
        pooled = {value: size for value, size in pooled.items() if value.producer() in ranked}
        self.block_scores = list(pooled)  # each is the best score of a block of keys
        self.blocks = sorted({1, *pooled.values()})

    def slots(self, case: Case, *, only_one: bool) -> list[Dim]:
        """The slot of the best pick in each joined list, and its first."""
        lists = [each for sizes in self._pieces for each in zip(accumulate(sizes, initial=0), sizes, strict=False)]
        best = []
        for op in self._top_ks:
            picks = self._analysis.shape(op.node.outputs[1])[top_k_axis(op)]
            if best_slot(self._analysis, op) != 0 and case.is_nonnegative(picks - 1):
                best += [
                    start + best_slot(self._analysis, op) * (size // picks)
                    for start, size in lists
                    if size % picks == 0
                ]
        if only_one:
            return best[:1] or [0]
        firsts = [_slot_at(case, start, sum(sizes)) for sizes in self._pieces for start in accumulate(sizes[:-1])]
        return list(dict.fromkeys([*best, 0, *firsts]))

    def picked_rows(self, elements: Elements, picks: Picks, slots: Sequence[Dim]) -> Iterator[Dim]:
        """The keys that some slots of a list stand for."""
        for slot in slots:
            if not elements.case.is_index(slot, extent(picks.slot)):
                continue
            index = elements.read(picks.source.value, picks.source.where(picks.slot, slot).at)
            if not elements.case.is_nonnegative(index):
                index = index + picks.wrap
            for member in self._members(elements, picks.block):
                yield index * picks.block + member - picks.shift

    def ranked_rows(self, elements: Elements) -> Iterator[Dim]:
        """The best pick of each row of a TopK that has been read, taken for a key or for a block of keys."""
        for op in self._top_ks:
            picks = op.node.outputs[1]
            axis = top_k_axis(op)
            rows = [
                with_axis(read.at, axis, best_slot(self._analysis, op))
                for read in elements.reads()
                if read.value is picks
            ]
            for at in dict.fromkeys(rows):
                index = elements.read(picks, at)
                for block in self.blocks:
                    yield from (index * block + member for member in self._members(elements, block))

    def _members(self, elements: Elements, block: int) -> list[Dim]:
        """Of a picked block: the keys that gave a block its score, and the first."""
        if block == 1:
            return [0]
        for op in self._top_ks:
            scores, picks = op.node.outputs
            for read in elements.reads():
                if read.value is picks:
                    elements.read(scores, read.at)
        return [*(each for each in indices_read(elements) if extent(each) == block), 0]
