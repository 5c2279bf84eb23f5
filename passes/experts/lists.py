"""The lists whose lengths the picks decide: what a NonZero finds, and each expert's run of the sorted picks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.axes import Place, follow, input_of, operand, variables
from passes.experts.choice import Choice
from passes.padding.routing.groups import tabulated
from passes.padding.routing.lists import EXACT_TYPES, fill_of, source_of
from passes.padding.shapes import Shapes
from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, op_name, tidy
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS, with_axis


class Run(NamedTuple):
    """The pairs of a token and a slot that went to one expert. They are neighbours after `sort`."""

    sort: ir.Node
    expert: int


class Lists:
    """`analysis` lies over the compiler's own, and gives each list a length that no other has."""

    def __init__(self, shared: Analysis, choice: Choice) -> None:
        self._shapes = Shapes(shared)
        self.analysis = self._shapes.analysis
        self.choice = choice
        self.routed = {choice.picks}  # the values that depend on the picks
        self.found: dict[Dim, ir.Node] = {}  # each NonZero, by the length of its list
        self.sorts: list[ir.Node] = []  # that put all picks in rising order
        self.cuts: dict[ir.Node, Run] = {}  # each Range or Slice that is one run
        self.joins: dict[ir.Node, ir.Node] = {}  # each Concat of all runs in order, with their sort
        self._runs: dict[Dim, Run] = {}  # by their lengths
        self._ends: dict[ir.Value, ir.Node | None] = {}

    def visit(self, node: ir.Node) -> None:
        """Called for each node that depends on the picks, in the order in which they run."""
        self._shapes.update(node)
        self.routed.update(node.outputs)
        op = self.analysis.op(node)
        if any(fact is not None and fact.shape is None for fact in op.inputs):
            return
        name = op_name(node)
        result = node.outputs[0]
        if name == "NonZero":
            length = expr.symbol(f"{UNRESOLVED}entries of {result.name}")
            self.found[length] = node
            self._shapes.revise(result, ir.DataType.INT64, (len(op.shape()), length))
        elif name == "TopK" and self.is_rising_sort(node) and self._holds_all_picks(input_of(node, 0)):
            self.sorts.append(node)
        elif name == "Range" and fill_of(self.analysis, input_of(node, 2)) == 1 and op.dtype() in EXACT_TYPES:
            self._cut(node, input_of(node, 0), input_of(node, 1), (0,), 0)
        elif name == "Slice" and len(node.inputs) > 2 and op.shape(1) == (1,):
            axis, step = (fill_of(self.analysis, input_of(node, slot)) if op.has(slot) else None for slot in (3, 4))
            if (axis is not None or not op.has(3)) and (step == 1 or not op.has(4)):
                self._cut(node, input_of(node, 1), input_of(node, 2), op.shape(), op.axis(int(axis or 0)))
        elif name == "Concat":
            self._join(node, op.axis(op.required("axis")))

    def is_rising_sort(self, node: ir.Node) -> bool:
        """Whether a TopK puts a number for each pair in rising order."""
        op = self.analysis.op(node)
        is_whole = op.shape() == self.analysis.facts[node.outputs[0]].shape == (self.choice.pairs,)
        return is_whole and op.attr("sorted", 1) == 1 and op.attr("largest", 1) == 0

    def _holds_all_picks(self, value: ir.Value) -> bool:
        """Whether a vector is the picks, in their own order."""
        source, at = source_of(self.analysis, value, variables((self.choice.pairs,)))
        if source is not self.choice.picks or self.analysis.shape(value) != (self.choice.pairs,):
            return False
        return (expr.ravel(at, self.analysis.shape(source)),) == variables((self.choice.pairs,))

    def _cut(self, node: ir.Node, start: ir.Value, end: ir.Value, shape: expr.Shape, axis: int) -> None:
        """A Range or a Slice from the end of one run to the end of the next."""
        ends, at = source_of(self.analysis, end)
        if ends not in self._ends:
            self._ends[ends] = self._sort_cut_by(ends)
        sort = self._ends[ends]
        if sort is None or not isinstance(at[0], int):
            return
        run = Run(sort, at[0])
        if run.expert:
            follows = source_of(self.analysis, start) == (ends, (run.expert - 1,))
        else:
            follows = fill_of(self.analysis, start) == 0
        if follows and (node.op_type == "Range" or shape[axis] == self.choice.pairs):
            length = expr.symbol(f"{UNRESOLVED}run {run.expert} of {sort.outputs[1].name}")
            self._runs[length] = run
            self.cuts[node] = run
            self._shapes.revise(node.outputs[0], self.analysis.op(node).dtype(), with_axis(shape, axis, length))

    def _sort_cut_by(self, ends: ir.Value) -> ir.Node | None:
        """The sort of the picks, if `ends` is the running sum of how often each expert is picked."""
        node = ends.producer()
        shape = (self.choice.experts,)
        if len(self.sorts) != 1 or node is None or op_name(node) != "CumSum":
            return None
        op = self.analysis.op(node)
        if op.shape() != shape or op.attr("exclusive", 0) or op.attr("reverse", 0) or op.dtype() not in EXACT_TYPES:
            return None
        counts, at = source_of(self.analysis, input_of(node, 0), variables(shape))
        if at != variables(shape) or self.analysis.shape(counts) != shape:
            return None
        (sort,) = self.sorts
        return sort if self._is_histogram(counts, sort) or self._is_sum_of_marks(counts, sort) else None

    def _is_sum_of_marks(self, counts: ir.Value, sort: ir.Node) -> bool:
        """Whether `counts` is `one_hot(picks).sum()`, or `(picks[..., None] == arange(experts)).sum()`."""
        node = counts.producer()
        if node is None or op_name(node) != "ReduceSum":
            return False
        op = self.analysis.op(node)
        at = variables(op.shape())
        marks, marks_at = source_of(self.analysis, input_of(node, 0), at)
        test = marks.producer()
        if test is None or op.reduced_axes() != list(range(len(at) - 1)) or op.dtype() not in EXACT_TYPES:
            return False
        place = Place(marks, marks_at)
        test_op = self.analysis.op(test)
        if place.op == "OneHot" and test_op.axis(test_op.attr("axis", -1), len(marks_at)) == len(marks_at) - 1:
            values = test_op.fact(2).constant
            is_mark = values is not None and values.tolist() == [0, 1] and marks_at[-1] == at[-1]
            key = Place(input_of(test, 0), marks_at[:-1])
        elif place.op == "Equal":
            key, number = (operand(self.analysis, place, slot) for slot in (0, 1))
            table = self.analysis.facts[number.value].constant
            is_mark = table is not None and table.reshape(-1).tolist() == list(range(self.choice.experts))
            is_mark = is_mark and expr.ravel(number.at, self.analysis.shape(number.value)) == at[-1]
        else:
            return False
        keys, keys_at = source_of(self.analysis, key.value, key.at)
        is_each_once = expr.ravel(keys_at, self.analysis.shape(keys)) == expr.ravel(at[:-1], op.shape()[:-1])
        has_all = expr.product(op.shape()[:-1]) == self.choice.pairs
        return is_mark and is_each_once and has_all and keys in (self.choice.picks, sort.outputs[0])

    def _is_histogram(self, counts: ir.Value, sort: ir.Node) -> bool:
        node = counts.producer()
        if node is None or op_name(node) != "ScatterElements":
            return False
        op = self.analysis.op(node)
        fills = [fill_of(self.analysis, input_of(node, slot)) for slot in (0, 2)]
        if op.attr("reduction") != "add" or fills != [0, 1] or op.dtype() not in EXACT_TYPES:
            return False
        dtype = self.analysis.op(sort).dtype()
        numbers = np.arange(self.choice.experts)
        keys = Fact(dtype, numbers.shape, tidy(numbers, dtype))
        bins = follow(self.analysis, Place(input_of(node, 1), variables(op.shape(1))), VIEWS)
        same = [place.value for place in bins if place.at == variables((self.choice.pairs,))]
        same = [value for value in same if self.analysis.shape(value) == (self.choice.pairs,) == op.shape(1)]
        sources = (sort.outputs[0], input_of(sort, 0))
        tables = [tabulated(self.analysis, value, source, keys) for value in same for source in sources]
        return any(table is not None and np.array_equal(table, numbers) for table in tables)

    def _join(self, node: ir.Node, axis: int) -> None:
        op = self.analysis.op(node)
        runs = [self._runs.get(op.shape(slot)[axis]) for slot in range(len(node.inputs))]
        if runs[0] is not None and runs == [Run(runs[0].sort, expert) for expert in range(self.choice.experts)]:
            self.joins[node] = runs[0].sort
            self._shapes.revise(node.outputs[0], op.dtype(), with_axis(op.shape(), axis, self.choice.pairs))
