"""Following one element back through moves, also those that the picks steer.

Where an entry stands in a list is never computed. Its position is a symbol, which only the same list can turn back into
the token and the slot that it stands for.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passes.axes import MOVES, Place, input_of, operand, step_back
from passes.experts.choice import Unreadable
from passes.experts.lists import Lists, Run
from passes.padding.routing.coordinates import integer_formula
from passes.padding.routing.lists import fill_of
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index
from runtime.graph.views import with_axis
from runtime.ops.independence.dependence import describe

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


class NeedsExpert(Exception):
    """The graph has nodes for each expert here, so the element must be read once for each."""


class Hit(NamedTuple):
    """The expert at a fixed place of a NonZero's list."""

    node: ir.Node
    place: int


def unreadable(place: Place) -> Unreadable:
    node = place.value.producer()
    return Unreadable(f"the proof cannot read {describe(node) if node else repr(place.value.name)}")


class Elements:
    """The elements that one term of the output reads. With `case`, the pick in question is known to be that expert."""

    def __init__(self, lists: Lists, case: int | None = None) -> None:
        self.lists = lists
        self.analysis = lists.analysis
        self.choice = lists.choice
        self.case = case
        self.case_slots: set[Dim] = set()  # those whose pick was taken to be `case`
        self.picked: dict[Dim, Dim] = {}  # for the symbol of a pick, its slot
        self.hits: dict[Dim, Hit] = {}
        self.splits: dict[Dim, int] = {}  # the lengths of lists that a Split accepts
        self.types: set[ir.DataType] = set()  # to which the numbers were cast on the way
        self._variables = 0
        self._positions: dict[Hashable, Dim] = {}
        self._entries: dict[Dim, tuple[Hashable, Index]] = {}  # by position: the list, and what the entry stands for
        self._chains: dict[Place, list[Place]] = {}

    def variable(self, extent: Dim) -> Dim:
        self._variables += 1
        return expr.index(f"v{self._variables}", extent)

    def position(self, of_list: Hashable, length: Dim, entry: Index) -> Dim:
        if (of_list, entry) not in self._positions:
            position = expr.index(f"position{len(self._positions)}", length)
            self._positions[of_list, entry] = position
            self._entries[position] = (of_list, entry)
        return self._positions[of_list, entry]

    def _entry(self, of_list: Hashable, position: Dim) -> Index | None:
        found, entry = self._entries.get(position, (None, ()))
        return entry if found == of_list else None

    def pick(self, pair: Dim) -> Dim:
        """The expert of a pair, which is numbered `token * slots + slot`. Only the token in question has one."""
        choice = self.choice
        slot = pair - choice.token * choice.slots
        if not expr.nonnegative(slot) or not expr.nonnegative(choice.slots - 1 - slot):
            raise Unreadable("a token's result depends on the picks of another")
        if self.case is not None:
            self.case_slots.add(slot)
            return self.case
        expert = expr.index(f"pick {slot}", choice.experts)
        self.picked[expert] = slot
        return expert

    def chain(self, place: Place) -> list[Place]:
        """`place`, then each earlier place that holds the same number, but for rounding."""
        if place not in self._chains:
            chain = [place]
            while (earlier := self._step(chain[-1])) is not None:
                chain.append(earlier)
            self._chains[place] = chain
        return self._chains[place]

    def source(self, place: Place) -> Place:
        return self.chain(place)[-1]

    def operand(self, place: Place, slot: int) -> Place:
        return operand(self.analysis, place, slot)

    def number(self, place: Place) -> float | None:
        """The element, if it is a constant that does not vary with the index."""
        place = self.source(place)
        array = self.analysis.facts[place.value].constant
        if array is not None and array.size > 1 and all(isinstance(position, int) for position in place.at):
            return float(array[place.at])
        return fill_of(self.analysis, place.value)

    def _step(self, place: Place) -> Place | None:
        if not place.op:
            return None
        node = place.node
        dtype = self.analysis.facts[place.value].dtype
        if node in self.lists.cuts:
            return self._in_whole_list(place) if place.op == "Slice" else None
        if node in self.lists.joins:
            return self._in_run(place)
        if (earlier := step_back(self.analysis, place, MOVES, dtype)) is not None:
            if place.op == "Cast" and dtype is not None:
                self.types.add(dtype)
            if place.op == "Split":
                self._note_split(node)
            return earlier
        try:
            if place.op in ("Gather", "GatherElements", "GatherND"):
                return self._gathered(place)
            if place.op in ("ScatterElements", "ScatterND"):
                return self._permuted(place)
        except Unreadable:  # such as the lookup of an embedding
            pass
        return None

    def _note_split(self, node: ir.Node) -> None:
        op = self.analysis.op(node)
        axis = op.axis(op.attr("axis", 0))
        total = sum(self.analysis.shape(value)[axis] for value in node.outputs)
        if isinstance(total, int):
            self.splits[op.shape()[axis]] = total

    def _in_run(self, place: Place) -> Place | None:
        op = self.analysis.op(place.node)
        axis = op.axis(op.required("axis"))
        sort = self.lists.joins[place.node]
        entry = self._entry(sort, place.at[axis])
        if entry is None:
            return None
        expert = self.pick(entry[0])
        if not isinstance(expert, int):
            raise NeedsExpert
        position = self.position(Run(sort, expert), op.shape(expert)[axis], (place.at[axis],))
        return Place(input_of(place.node, expert), with_axis(place.at, axis, position))

    def _in_whole_list(self, place: Place) -> Place | None:
        op = self.analysis.op(place.node)
        axis = op.axis(op.values(3)[0] if op.has(3) else 0)
        entry = self._entry(self.lists.cuts[place.node], place.at[axis])
        return None if entry is None else Place(input_of(place.node, 0), with_axis(place.at, axis, entry[0]))

    def _gathered(self, place: Place) -> Place:
        op = self.analysis.op(place.node)
        at = place.at
        rank = len(op.shape(1))

        def looked_up(index_at: Index) -> Dim:
            found = self.integer(Place(input_of(place.node, 1), index_at))
            if not expr.nonnegative(found):
                raise unreadable(place)
            return found

        if place.op == "GatherND":
            depth = op.shape(1)[-1]
            batch = op.attr("batch_dims", 0)
            if not isinstance(depth, int):
                raise unreadable(place)
            found = [looked_up((*at[: rank - 1], part)) for part in range(depth)]
            return Place(input_of(place.node, 0), (*at[:batch], *found, *at[rank - 1 :]))
        axis = op.axis(op.attr("axis", 0))
        if place.op == "GatherElements":
            return Place(input_of(place.node, 0), with_axis(at, axis, looked_up(at)))
        return Place(input_of(place.node, 0), (*at[:axis], looked_up(at[axis : axis + rank]), *at[axis + rank :]))

    def target(self, scatter: Place, position: Dim) -> Dim:
        """The row to which a scatter along the first axis sends the update at `position`."""
        op = self.analysis.op(scatter.node)
        indices = input_of(scatter.node, 1)
        if op.shape(2)[1:] != op.shape()[1:]:
            raise unreadable(scatter)
        if scatter.op == "ScatterND" and op.shape(1) == (op.shape(2)[0], 1):
            return self.integer(Place(indices, (position, 0)))
        if scatter.op == "ScatterElements" and op.axis(op.attr("axis", 0)) == 0 and op.shape(1) == op.shape(2):
            return self.integer(Place(indices, (position, *map(self.variable, op.shape(1)[1:]))))
        raise unreadable(scatter)

    def _permuted(self, place: Place) -> Place | None:
        """A scatter that undoes a sort writes each row once."""
        op = self.analysis.op(place.node)
        pairs = self.choice.pairs
        if op.attr("reduction", "none") != "none" or op.shape()[:1] != (pairs,) or op.shape(2)[:1] != (pairs,):
            return None
        for sort in self.lists.sorts:
            pair = self.variable(pairs)
            if self.target(place, self.position(sort, pairs, (pair,))) == pair:
                return Place(input_of(place.node, 2), with_axis(place.at, 0, self.position(sort, pairs, place.at[:1])))
        return None

    def integer(self, place: Place) -> Dim:
        """An index or a truth value."""
        place = self.source(place)
        fact = self.analysis.facts[place.value]
        if fact.dtype not in (*_INDEX_TYPES, ir.DataType.BOOL) or fact.shape is None:
            raise unreadable(place)
        if place.value is self.choice.picks:
            return self.pick(expr.ravel(place.at, fact.shape))
        if fact.contents is not None and fact.contents.size == 1:
            found = fact.contents.item()
            return found if isinstance(found, expr.Expr) else int(found)
        if (number := self.number(place)) is not None:
            return int(number)
        if fact.constant is not None and np.array_equal(fact.constant.reshape(-1), np.arange(fact.constant.size)):
            offset: Dim = expr.ravel(place.at, fact.shape)
            return offset
        found = self._listed(place) if place.op in ("NonZero", "Range", "TopK") else self._computed(place)
        if found is None:
            raise unreadable(place)
        return found

    def _listed(self, place: Place) -> Dim | None:
        node = place.node
        if place.op == "NonZero":
            axis, position = place.at
            entry = self._entry(node, position)
            if entry is None and isinstance(position, int) and self.analysis.shape(place.value)[0] == 1:
                expert = expr.index(f"hit {position} of {place.value.name}", self.choice.experts)
                self.hits[expert] = Hit(node, position)
                return expert
            return entry[axis] if entry is not None and isinstance(axis, int) else None
        if node in self.lists.cuts:
            entry = self._entry(self.lists.cuts[node], place.at[0])
            return None if entry is None else entry[0]
        if place.op == "Range":
            first, step = (self.integer(Place(input_of(node, slot), ())) for slot in (0, 2))
            value: Dim = first + step * place.at[0]
            return value
        if node in self.lists.sorts and (entry := self._entry(node, place.at[0])) is not None:
            return entry[0] if place.value is node.outputs[1] else self.pick(entry[0])
        return self._inverse(place)

    def _inverse(self, place: Place) -> Dim | None:
        """Sorting the order of a sort gives each pair's position in it."""
        pairs = self.choice.pairs
        if place.value is place.node.outputs[1] and self.lists.is_rising_sort(place.node):
            for sort in self.lists.sorts:
                pair = self.variable(pairs)
                if self.integer(Place(input_of(place.node, 0), (self.position(sort, pairs, (pair,)),))) == pair:
                    return self.position(sort, pairs, place.at)
        return None

    def _computed(self, place: Place) -> Dim | None:
        if place.op not in ("Add", "And", "Cast", "Clip", "Div", "Equal", "Less", "Mod", "Mul", "Sub", "Where"):
            return None
        operands = [self._integer_or_none(place, slot) for slot in range(len(place.node.inputs))]
        first = operands[0]
        if place.op == "Cast":
            is_truth = self.analysis.facts[place.value].dtype == ir.DataType.BOOL
            return first if not is_truth or first in (0, 1) else None
        if place.op == "Clip":
            return self._unclipped(place, operands)
        if place.op not in ("Add", "Mul", "Sub"):
            return integer_formula(place.op, operands)
        second = operands[1]
        if first is None or second is None:
            return None
        return {"Add": first + second, "Mul": first * second, "Sub": first - second}[place.op]

    def _unclipped(self, place: Place, operands: list[Dim | None]) -> Dim | None:
        """The operand of a Clip that changes nothing."""
        value = operands[0]
        for slot, sign in ((1, 1), (2, -1)):
            if value is not None and self.analysis.op(place.node).has(slot):
                bound = operands[slot]
                if bound is None or not expr.nonnegative((value - bound) * sign):
                    return None
        return value

    def _integer_or_none(self, place: Place, slot: int) -> Dim | None:
        try:
            return self.integer(self.operand(place, slot)) if self.analysis.op(place.node).has(slot) else None
        except Unreadable:
            return None
