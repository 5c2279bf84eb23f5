"""Prove that the order of a TopK's results is immaterial: they reach only lists of keys, and each on its own.

A slot of a list is followed back to the results. It must read them at one rank, of its own row, and must depend on
that rank in no other way. Another order of the results then only moves the list's slots.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.op_table import REDUCTIONS
from runtime.graph.views import VIEWS, with_axis
from runtime.ops.indexer.elements import POINTWISE, fill_of, input_of, operand_index, readers, summed_extent
from runtime.ops.indexer.listing import Listing

_FOLLOWED = POINTWISE | {*VIEWS, *REDUCTIONS, "Concat", "GatherElements"}
_MAX_CUTS = 16  # of one list


@dataclass(frozen=True, kw_only=True)
class Uses:
    """All that reads a TopK's results: `nodes` lead from them to `listings`."""

    nodes: frozenset[ir.Node]
    listings: tuple[Listing, ...]


class _OrderMatters(Exception):
    pass


class _Straddles(Exception):
    """A run of slots lies in several pieces of a Concat. `slot` is the first of one of them."""

    def __init__(self, slot: Dim) -> None:
        self.slot = slot


class _Spreads(Exception):
    """A run of slots reads the results, so it must be seen as a block of slots for each rank."""


def slotwise_uses(analysis: Analysis, top_k: ir.Node, listings: Mapping[ir.Node, Listing]) -> Uses | None:
    """None unless the proof succeeds. `listings` has each listing under all of its nodes."""
    nodes: dict[ir.Node, None] = {}
    reached: dict[Listing, None] = {}
    values = list(top_k.outputs)
    for value in values:
        for node in readers(value):
            if node is None or node.graph is not top_k.graph:
                return None
            if node in listings:
                reached[listings[node]] = None
            elif op_name(node) not in _FOLLOWED:
                return None
            elif node not in nodes:
                nodes[node] = None
                values += node.outputs
    prover = _Prover(analysis, top_k, set(values))
    try:
        for part in (part for listing in reached for part in listing.parts):
            prover.prove(part.source)
    except (_OrderMatters, Unknown):
        return None
    return Uses(nodes=frozenset(nodes), listings=tuple(reached))


def tells_scores_apart(analysis: Analysis, best: ir.Value) -> bool:
    """Whether what reads a TopK's values may learn more of a finite score than that no mask has replaced it."""
    dtype = analysis.facts[best].dtype
    assert dtype is not None
    for node in readers(best):
        if node is None:
            return True
        if op_name(node) in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
            limits = [fill_of(analysis, value) for value in node.inputs if value is not best]
            if len(limits) != 1 or not isinstance(limits[0], float | np.floating) or limits[0] > dtype.min:
                return True
        elif op_name(node) != "IsInf":
            return True
    return False


class _Prover:
    def __init__(self, analysis: Analysis, top_k: ir.Node, dependent: set[ir.Value]) -> None:
        self._analysis = analysis
        self._top_k = top_k
        self._dependent = dependent
        *self._row_shape, self._k = analysis.shape(top_k.outputs[0])
        # Of the run of slots that is being followed.
        self._row: Dim = 0
        self._slot: Dim = 0
        self._rank: Dim | None = None
        self._seen: set[tuple[ir.Value, Index]] = set()

    def prove(self, keys: ir.Value) -> None:
        self._prove_run(keys, 0, self._analysis.shape(keys)[-1], _MAX_CUTS)

    def _prove_run(self, keys: ir.Value, first: Dim, end: Dim, cuts: int) -> None:
        """For the slots of a list from `first` up to `end`."""
        try:
            try:
                self._follow(keys, first + expr.index("m", end - first), None)
            except _Spreads:
                block, rest = expr.divide(end - first, self._k)
                if rest != 0 or not isinstance(block, int):
                    raise _OrderMatters from None
                rank = expr.index("rank", self._k)
                self._follow(keys, first + rank * block + expr.index("j", block), rank)
        except _Straddles as straddle:
            cut = straddle.slot
            if not cuts or cut in (first, end) or not expr.nonnegative(cut - first) or not expr.nonnegative(end - cut):
                raise _OrderMatters from None
            self._prove_run(keys, first, cut, cuts // 2)
            self._prove_run(keys, cut, end, cuts // 2)

    def _follow(self, keys: ir.Value, slot: Dim, rank: Dim | None) -> None:
        batch, sequence, _ = self._analysis.shape(keys)
        at = (expr.index("b", batch), expr.index("s", sequence))
        self._row = expr.ravel(at, (batch, sequence))
        self._slot = slot
        self._rank = rank
        self._seen = set()
        self._visit(keys, (*at, slot))

    def _visit(self, value: ir.Value, at: Index) -> None:
        if (value, at) in self._seen:
            return
        self._seen.add((value, at))
        if value not in self._dependent:
            is_filled = fill_of(self._analysis, value) is not None
            if self._rank is None or is_filled or not expr.mentions(at, self._rank):
                return
        node = value.producer()
        if node is self._top_k:
            if self._rank is None:
                raise _Spreads
            if at[-1] != self._rank or expr.ravel(at[:-1], self._row_shape) != self._row:
                raise _OrderMatters
        elif node is None:
            raise _OrderMatters
        elif self._is_extreme_of_list(node) and not expr.mentions(at, self._slot):
            keys = input_of(node, 0)
            _Prover(self._analysis, self._top_k, self._dependent).prove(keys)
        else:
            for slot, index in self._reads(node, value, at):
                self._visit(input_of(node, slot), index)

    def _is_extreme_of_list(self, node: ir.Node) -> bool:
        """Whether it is the greatest or the least slot of a list, which no order changes."""
        if op_name(node) not in ("ReduceMax", "ReduceMin") or node.inputs[0] not in self._dependent:
            return False
        op = self._analysis.op(node)
        return len(op.shape()) == 3 and op.reduced_axes() == [2] and op.shape()[:2] == tuple(self._row_shape)

    def _reads(self, node: ir.Node, value: ir.Value, at: Index) -> Sequence[tuple[int, Index]]:
        """The operands that go into `value[at]`, each with its index."""
        op = self._analysis.op(node)
        fact = self._analysis.facts[value]
        name = op_name(node)
        if name == "ConstantOfShape":
            return []
        if fact.view is not None:
            return [(0, fact.view(at))]
        if name in POINTWISE:
            return [(slot, operand_index(op, fact, slot, at)) for slot in range(len(node.inputs)) if op.has(slot)]
        if name in REDUCTIONS and len(op.reduced_axes()) == 1:
            return [(0, operand_index(op, fact, 0, at, expr.index(f"u{len(self._seen)}", summed_extent(op))))]
        if name == "Concat":
            return [self._piece(node, at)]
        if name in ("Gather", "GatherElements") and node.inputs[0] not in self._dependent:
            axis = op.axis(op.attr("axis", 0))
            if name == "GatherElements":
                return [(0, with_axis(at, axis, 0)), (1, at)]
            end = axis + len(op.shape(1))
            return [(0, (*at[:axis], 0, *at[end:])), (1, at[axis:end])]
        raise _OrderMatters

    def _piece(self, concat: ir.Node, at: Index) -> tuple[int, Index]:
        op = self._analysis.op(concat)
        axis = op.axis(op.attr("axis"))
        starts = [0, *accumulate(op.shape(slot)[axis] for slot in range(len(concat.inputs)))]
        for slot, start in enumerate(starts[:-1]):
            if expr.nonnegative(starts[slot + 1] - 1 - at[axis]):
                return slot, with_axis(at, axis, at[axis] - start)
            if not expr.nonnegative(at[axis] - starts[slot + 1]):
                cut = self._slot - at[axis] + starts[slot + 1]
                if any(symbol.end is not None for symbol in expr.symbols(cut)):
                    break
                raise _Straddles(cut)
        raise _OrderMatters
