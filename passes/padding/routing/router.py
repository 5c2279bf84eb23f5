"""The ops that make a list of tokens, and those that put its entries back in their tokens' places."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from passes.padding.marks import Marks, Mixes, are_named_by, slot_of, substituted, symbols_in, tokens_in
from passes.padding.routing.coordinates import chosen, solved
from passes.padding.routing.entrywise import Entrywise
from passes.padding.routing.groups import Groups
from passes.padding.routing.lists import EXACT_TYPES, Listed, Lists, TokenList
from passes.padding.shapes import Shapes
from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.expr import Atom, Dim
from runtime.graph.facts import Index, Unknown, op_name
from runtime.graph.views import with_axis
from runtime.graph.walk import operands, subgraphs
from runtime.ops.independence.dependence import own_index
from runtime.ops.independence.flow import Flow, Reader

_INT64 = ir.DataType.INT64
_SIZES = (("ConstantOfShape", 0), ("Expand", 1), ("Reshape", 1), ("Slice", 2))  # inputs that only set a shape


class Router:
    def __init__(self, flow: Flow, shapes: Shapes) -> None:
        self._flow = flow
        self._shapes = shapes
        self._lists = Lists(flow, shapes)
        self._entrywise = Entrywise(self._lists)
        self._groups = Groups(self._lists)
        self._selections: dict[ir.Value, TokenList] = {}  # by the mask of their NonZero
        self._inverses: dict[ir.Value, TokenList] = {}  # for each coordinate, the position of its entry

    def note_sizes(self, node: ir.Node) -> None:
        """Called for each node that only computes with shapes."""
        for value in filter(self._lists.holds_length, node.outputs):
            self._lists.enter_positional(value)

    def takes(self, read: Reader) -> bool:
        """Whether a node that reads changed rows makes a list, or reads one."""
        node = read.op.node
        if any(value in self._lists.listed or value in self._lists.positional for value in operands(node)):
            return True
        if op_name(node) == "ReduceSum":
            return self._counted(read) is not None
        return op_name(node) == "NonZero" or (op_name(node) == "TopK" and self._sorts_tokens(read))

    def follow(self, read: Reader) -> Marks | None:
        """Gives the marks of the output if the entries are back in their tokens' places."""
        node = read.op.node
        name = op_name(node)
        lists = self._lists
        if subgraphs(node):
            raise Unknown
        sizes = [slot for slot in read.slots() if lists.holds_length(read.value(slot))]
        if any((name, slot) not in _SIZES for slot in sizes):
            is_number = name == "Cast" and read.op.required("to") != ir.DataType.BOOL
            raise Mixes if is_number or name == "TopK" else Unknown
        if any(read.value(slot) in lists.positional for slot in read.slots() if slot not in sizes):
            return self._by_position(read)
        if name in ("ScatterElements", "ScatterND"):
            return self._scatter(read)
        if name == "NonZero":
            self._select(read)
        elif name == "ReduceSum" and (length := self._counted(read)) is not None:
            shape = expr.fixed(read.output_shape())
            self._shapes.revise(node.outputs[0], _INT64, shape, np.full(shape, length, object))
            self.note_sizes(node)
        elif name == "TopK" and len(read.op.shape()) == 1:
            self._sort(read)
        elif not (name == "Concat" and self._groups.join(read)) and not (name == "Reshape" and self._flatten(read)):
            self._entrywise.follow(read)
        return None

    def _sorts_tokens(self, read: Reader) -> bool:
        shape = read.op.shape()
        if len(shape) != 1 or read.output_shape() != shape or not read.op.attr("sorted", 1):
            return False
        marks = tokens_in(self._flow.dependences.get(read.value(0), ()))
        return expr.as_atom(own_index(shape)[0]) in symbols_in(marks)

    def _counted(self, read: Reader) -> Dim | None:
        """The length of a list, if a ReduceSum counts the true elements of the mask from which that was made."""
        cast = read.value(0).producer()
        if cast is None or op_name(cast) != "Cast" or read.op.dtype() != _INT64:
            return None
        (mask,) = operands(cast)
        if self._shapes.analysis.facts[mask].dtype != ir.DataType.BOOL or mask not in self._selections:
            return None
        return self._selections[mask].length if len(read.op.reduced_axes()) == len(read.op.shape()) else None

    def _select(self, read: Reader) -> None:
        """A NonZero. To assign rows by a mask, exporters repeat the mask for each channel and list that too."""
        lists = self._lists
        mask = read.value(0)
        shape = read.op.shape()
        if mask in lists.listed:  # the result would be positions in that list
            raise Mixes
        if not shape or not is_resolved(shape):
            raise Unknown
        source, at = lists.source(mask, casts=False)
        width = shape[-1]
        if isinstance(width, int) and at == own_index(shape)[:-1] and self._shapes.analysis.shape(source) == shape[:-1]:
            entries = self._nonzero(source).widened(width)
        else:
            entries = self._nonzero(mask)
        result = read.op.node.outputs[0]
        self._shapes.revise(result, _INT64, (len(shape), entries.length))
        lists.enter(result, Listed(entries, 1), formula=chosen(entries.coordinates, read.output_index()[0]))

    def _nonzero(self, mask: ir.Value) -> TokenList:
        name = f"{mask.name} != 0"
        self._selections[mask] = self._lists.part(self._lists.of_elements(mask, name), name)
        return self._selections[mask]

    def _flatten(self, read: Reader) -> bool:
        """Whether a Reshape makes one entry of each channel of a list's rows."""
        listed = self._lists.listed.get(read.value(0))
        shape = read.op.shape()
        if listed is None or listed.axis or len(shape) != 2 or not isinstance(shape[1], int) or shape[1] == 1:
            return False
        entries = listed.entries.widened(shape[1])
        if read.output_shape() != (entries.length,):
            return False
        marks = tokens_in(read.element(0, (0, entries.coordinates[-1])))
        self._lists.enter(read.op.node.outputs[0], Listed(entries, 0), marks)
        return True

    def _sort(self, read: Reader) -> None:
        """A TopK of a vector. Sorting a permutation inverts it."""
        lists = self._lists
        node = read.op.node
        if read.output_shape() != read.op.shape() or not read.op.attr("sorted", 1):
            raise Mixes
        if read.value(0) not in lists.listed:
            entries = replace(lists.of_elements(read.value(0), node.outputs[1].name or ""), sort=node)
            lists.enter(node.outputs[0], Listed(entries, 0))
            lists.enter(node.outputs[1], Listed(entries, 0), formula=entries.coordinates[0])
            return
        entries = lists.listed[read.value(0)].entries
        if entries.sort is None or read.formula(0, (0,)) != entries.coordinates[0] or read.op.attr("largest", 1):
            raise Mixes
        self._inverses[node.outputs[1]] = entries
        for value in node.outputs:
            lists.enter_positional(value)

    def _by_position(self, read: Reader) -> Marks | None:
        """A node that reads positions in a list, or counts of its entries."""
        node = read.op.node
        name = op_name(node)
        fact = self._shapes.analysis.facts[node.outputs[0]]
        if fact.view is not None or (name == "Cast" and fact.dtype in EXACT_TYPES):
            for value in node.outputs:
                self._lists.enter_positional(value)
        elif name in ("Gather", "GatherElements", "GatherND"):
            return self._look_up(read)
        elif name == "CumSum":
            self._groups.accumulate(read)
        elif name == "Range":
            self._groups.enumerate(read)
        elif name == "Slice":
            self._groups.slice(read)
        else:
            raise Mixes
        return None

    def _look_up(self, read: Reader) -> Marks | None:
        """A gather by the inverse of a permutation, or by the positions of a run."""
        axis, at, index_at = _gather_indices(read)
        source, source_at = self._lists.source(read.value(1), index_at)
        run = self._groups.run_of(source)
        if run is not None:
            shape = with_axis(read.op.shape(), axis, run.length)
            if read.output_shape() != shape or source_at != (own_index(shape)[axis],):
                raise Unknown
            self._groups.take(read, run, axis)
            return None
        entries = self._inverses.get(source)
        if entries is None or self._lists.listed.get(read.value(0)) != Listed(entries, axis):
            raise Mixes
        return substituted(tokens_in(read.element(0, at)), {expr.as_atom(entries.coordinates[0]): source_at[0]})

    def _scatter(self, read: Reader) -> Marks | None:
        """An element gets the entries whose index names it, and so depends on what decides on those."""
        lists = self._lists
        is_by_element = op_name(read.op.node) == "ScatterElements"
        if is_by_element and self._groups.count(read):
            return None
        if read.value(0) in lists.listed:
            raise Unknown
        listed = lists.listed.get(read.value(1))
        if listed is None:
            raise Mixes
        axis, update_at, targets = _scatter_indices(read)
        if listed.axis != axis:
            raise Unknown
        entries = listed.entries
        if lists.listed.get(read.value(2)) != listed:
            if self._inverts(read, entries, [read.formula(1, index_at) for index_at, _ in targets]):
                return None
            probes = self._entrywise.probes(read.value(2))
            if read.value(2) in lists.listed or expr.mentions(map(slot_of, probes), own_index(read.op.shape(2))[axis]):
                raise Mixes
        marks = tokens_in(read.element(2, update_at))
        solution: dict[Atom | None, Dim] = {}
        for index_at, position in targets:
            marks += tokens_in(read.element(1, index_at))
            solution = solved(read.formula(1, index_at), position, entries.coordinates) | solution
        marks = substituted(marks, solution)
        if not are_named_by(read.output_index(), marks):
            raise Mixes
        return tokens_in(read.element(0, read.output_index())) + marks

    def _inverts(self, read: Reader, entries: TokenList, indices: list[Dim | None]) -> bool:
        """Whether a scatter is `inverse[permutation] = arange(n)`."""
        shape = (entries.length,)
        if entries.sort is None or read.op.attr("reduction", "none") != "none" or indices != [entries.coordinates[0]]:
            return False
        if (read.op.shape(), read.op.shape(2)) != (shape, shape):
            return False
        if read.formula(2, own_index(shape)) != own_index(shape)[0]:
            return False
        self._inverses[read.op.node.outputs[0]] = entries
        self._lists.enter_positional(read.op.node.outputs[0])
        return True


def _gather_indices(read: Reader) -> tuple[int, Index, Index]:
    """The axis of a gather, and for an output element the index into the data, with 0 on it, and into the indices."""
    at = read.output_index()
    rank = len(read.op.shape(1))
    if read.op.node.op_type == "GatherND":
        if read.op.shape(1)[-1] != 1 or read.op.attr("batch_dims", 0):
            raise Unknown
        return 0, (0, *at[rank - 1 :]), (*at[: rank - 1], 0)
    axis = read.op.axis(read.op.attr("axis", 0))
    if read.op.node.op_type == "GatherElements":
        return axis, with_axis(at, axis, 0), at
    return axis, (*at[:axis], 0, *at[axis + rank :]), at[axis : axis + rank]


def _scatter_indices(read: Reader) -> tuple[int, Index, list[tuple[Index, Dim]]]:
    """The axis along which the updates lie, and for an output element the index of an update, with 0 on that axis.

    The list has each element of the indices that sends the update there, and what that must equal.
    """
    at = read.output_index()
    if read.op.node.op_type == "ScatterElements":
        axis = read.op.axis(read.op.attr("axis", 0))
        return axis, with_axis(at, axis, 0), [(with_axis(at, axis, 0), at[axis])]
    depth = read.op.shape(1)[-1]
    if len(read.op.shape(1)) != 2 or not isinstance(depth, int):
        raise Unknown
    return 0, (0, *at[depth:]), [((0, part), at[part]) for part in range(depth)]
