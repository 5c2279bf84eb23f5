"""A sorted list that is cut into one run for each expert, at the running sum of a histogram of its keys.

Padding moves the cuts, but each entry still falls into the run of its own key.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.padding.marks import Mixes, tokens_in
from passes.padding.routing.lists import EXACT_TYPES, Listed, Lists, TokenList
from runtime.graph.facts import Fact, Unknown, op_name, tidy
from runtime.graph.inference import Analysis
from runtime.graph.views import with_axis
from runtime.graph.walk import operands
from runtime.ops.independence.flow import Reader

_BINNING_OPS = ("Add", "Cast", "Clip", "Div", "Floor", "Max", "Min", "Mul", "Sub")


class _Run(NamedTuple):
    whole: TokenList
    ends: ir.Value  # of all runs
    number: int


class Groups:
    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._analysis = lists.shapes.analysis
        self._histograms: dict[ir.Value, TokenList] = {}
        self._ends: dict[ir.Value, TokenList] = {}
        self._runs: dict[TokenList, _Run] = {}
        self._ranges: dict[ir.Value, TokenList] = {}  # the positions of a run's entries in the whole list

    def count(self, read: Reader) -> bool:
        """Whether a ScatterElements is a histogram whose bins rise along a sorted list."""
        lists = self._lists
        listed = lists.listed.get(read.value(1))
        is_count = read.op.attr("reduction") == "add" and (lists.fill(read.value(0)), lists.fill(read.value(2))) == (
            0,
            1,
        )
        if listed is None or not is_count or len(read.op.shape()) != 1 or read.op.dtype() not in EXACT_TYPES:
            return False
        bins = self._bins(read.value(1), listed.entries)
        if bins is None or bins[0] < 0 or (np.diff(bins) < 0).any():
            return False
        self._histograms[read.op.node.outputs[0]] = listed.entries
        lists.enter_positional(read.op.node.outputs[0])
        return True

    def accumulate(self, read: Reader) -> None:
        """A CumSum of counts."""
        source, at = self._lists.source(read.value(0))
        if source not in self._histograms:
            raise Mixes
        if read.op.attr("exclusive", 0) or read.op.attr("reverse", 0):
            raise Unknown
        if at != read.output_index() or read.op.shape() != self._analysis.shape(source):
            raise Unknown
        self._ends[read.op.node.outputs[0]] = self._histograms[source]
        self._lists.enter_positional(read.op.node.outputs[0])

    def enumerate(self, read: Reader) -> None:
        """A Range from one cut to the next."""
        if self._lists.fill(read.value(2)) != 1:
            raise Unknown
        entries = self._between(read.value(0), read.value(1))
        result = read.op.node.outputs[0]
        self._lists.shapes.revise(result, read.op.dtype(), (entries.length,))
        self._ranges[result] = entries
        self._lists.enter_positional(result)

    def slice(self, read: Reader) -> None:
        """A Slice from one cut to the next."""
        axes = read.op.ints(3) or [0]
        if len(axes) != 1 or read.op.ints(4) not in (None, [1]):
            raise Unknown
        self.take(read, self._between(read.value(1), read.value(2)), read.op.axis(axes[0]))

    def run_of(self, positions: ir.Value) -> TokenList | None:
        return self._ranges.get(positions)

    def take(self, read: Reader, entries: TokenList, axis: int) -> None:
        """The node keeps one run of its first input."""
        if self._lists.listed.get(read.value(0)) != Listed(self._runs[entries].whole, axis):
            raise Mixes
        result = read.op.node.outputs[0]
        self._lists.shapes.revise(result, read.op.dtype(), with_axis(read.op.shape(), axis, entries.length))
        at = with_axis(read.output_index(), axis, 0)
        self._lists.enter(result, Listed(entries, axis), tokens_in(read.element(0, at)), read.formula(0, at))

    def join(self, read: Reader) -> bool:
        """Whether a Concat puts all runs together again, in order."""
        axis = read.op.axis(read.op.required("axis"))
        parts = [self._lists.listed.get(read.value(slot)) for slot in read.slots()]
        runs = [self._runs.get(part.entries) if part and part.axis == axis else None for part in parts]
        first = runs[0]
        if first is None or self._analysis.shape(first.ends) != (len(runs),):
            return False
        if runs != [first._replace(number=number) for number in range(len(runs))]:
            return False
        result = read.op.node.outputs[0]
        self._lists.shapes.revise(result, read.op.dtype(), with_axis(read.op.shape(), axis, first.whole.length))
        at = with_axis(read.output_index(), axis, 0)
        marks = tokens_in(tuple(each for slot in read.slots() for each in read.element(slot, at)))
        self._lists.enter(result, Listed(first.whole, axis), marks)
        return True

    def _between(self, start: ir.Value, end: ir.Value) -> TokenList:
        ends, at = self._lists.source(end)
        if ends not in self._ends or not isinstance(at[0], int):
            raise Unknown
        number = at[0]
        follows = self._lists.source(start) == (ends, (number - 1,)) if number else self._lists.fill(start) == 0
        if not follows:
            raise Unknown
        entries = self._lists.part(self._ends[ends], f"run {number} of {ends.name}")
        self._runs[entries] = _Run(self._ends[ends], ends, number)
        return entries

    def _bins(self, value: ir.Value, entries: TokenList) -> np.ndarray | None:
        """What `value` is for each possible key, in the list's order."""
        if entries.sort is None or (keys := self._keys(entries.sort)) is None:
            return None
        return tabulated(self._analysis, value, entries.sort.outputs[0], keys)

    def _keys(self, sort: ir.Node) -> Fact | None:
        """All that there can be, if they are the numbers of a fixed set of experts."""
        op = self._analysis.op(sort)
        source, _ = self._lists.source(operands(sort)[0])
        node = source.producer()
        if node is None or (op_name(node), source.index()) not in (("TopK", 1), ("ArgMax", 0)):
            return None
        choice = self._analysis.op(node)
        experts = choice.shape()[choice.axis(choice.attr("axis", -1 if node.op_type == "TopK" else 0))]
        if not isinstance(experts, int):
            return None
        keys = np.arange(experts)
        return Fact(op.dtype(), (experts,), tidy(keys[::-1] if op.attr("largest", 1) else keys, op.dtype()))


def tabulated(analysis: Analysis, value: ir.Value, source: ir.Value, keys: Fact) -> np.ndarray | None:
    """What `value` is if `source` holds `keys`, provided that it is computed from that alone, element by element."""
    facts = analysis.facts
    chain: list[ir.Node] = []
    while value is not source:
        node = value.producer()
        if node is None or op_name(node) not in _BINNING_OPS:
            return None
        varying = [each for each in operands(node) if facts[each].constant is None or facts[each].shape]
        if len(varying) != 1:
            return None
        chain.insert(0, node)
        value = varying[0]
    known = {each: facts[each] for node in chain for each in operands(node)}
    table = replace(analysis, facts=known | {value: keys})
    for node in chain:
        table.add(node)
    return table.facts[chain[-1].outputs[0] if chain else value].constant
