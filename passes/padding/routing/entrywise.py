"""Prove that an op treats each entry of a list alone, and alike wherever in the list it stands."""

from __future__ import annotations

import onnx_ir as ir

from passes.padding.marks import Marks, Mixes, are_named_by, slot_of, tokens_in
from passes.padding.routing.coordinates import entry_formula
from passes.padding.routing.lists import Listed, Lists, TokenList
from passes.padding.rules import reads_of
from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.facts import Index, Unknown
from runtime.graph.walk import operands
from runtime.ops.independence.dependence import Tokens, own_index
from runtime.ops.independence.flow import Flow, Reader

# The rules pass on `Tokens` as they move elements, so two rows that no request has serve as probes.
_ENTRY = -1  # its slot is a position in the list
_OTHER = -2  # its slot is an index into a value that is not listed
_BY_POSITION = ("MRotaryEmbedding", "Pad", "Range", "RotaryEmbedding", "TensorScatter", "Trilu")
_SCALED_BY_AXIS = ("DequantizeLinear", "QuantizeLinear")


class Entrywise:
    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._probes = Flow(lists.flow.step, ragged=True)

    def follow(self, read: Reader) -> None:
        node = read.op.node
        if node.op_type in _BY_POSITION or (node.op_type in _SCALED_BY_AXIS and expr.product(read.op.shape(1)) != 1):
            raise Unknown
        if node.op_type in ("GatherElements", "GatherND") and read.value(1) not in self._lists.listed:
            raise Unknown
        found = {self._lists.listed[value].entries for value in operands(node) if value in self._lists.listed}
        if len(found) > 1:
            raise Mixes
        for value in operands(node):
            self._probes.dependences[value] = self.probes(value)
        for slot, value in enumerate(node.outputs):
            if value.name:
                listed = self._place(read, slot, *found) if found else self._place_fill(read)
                marks = tokens_in(reads_of(read, slot))
                at = read.output_index(slot)
                if not are_named_by((*at[: listed.axis], *at[listed.axis + 1 :], *listed.entries.coordinates), marks):
                    raise Mixes
                self._lists.enter(value, listed, marks, entry_formula(read, slot))

    def probes(self, value: ir.Value) -> tuple[Tokens, ...]:
        """One for the axis of the list, or else one for each index with which the value may vary."""
        lists = self._lists
        if value in lists.listed:
            return (Tokens(_ENTRY, own_index(lists.shapes.analysis.shape(value))[lists.listed[value].axis]),)
        if lists.fill(value) is not None:
            return ()
        return tuple(Tokens(_OTHER, position) for position in lists.source(value)[1])

    def _place(self, read: Reader, slot: int, entries: TokenList) -> Listed:
        at = read.output_index(slot)
        shape = read.output_shape(slot)
        probes = tokens_in(reads_of(Reader(self._probes, read.op), slot))
        of_entries = tuple(each for each in probes if each.row == _ENTRY)
        positions = set(map(slot_of, of_entries))
        axes = [axis for axis, position in enumerate(at) if positions == {position} and shape[axis] == entries.length]
        if not axes:
            raise Mixes if _goes_by_position(read, at, of_entries) else Unknown
        axis = axes[0]
        if expr.mentions([slot_of(each) for each in probes if each.row == _OTHER], at[axis]):
            raise Mixes
        if not is_resolved((*shape[:axis], *shape[axis + 1 :])):
            raise Unknown
        return Listed(entries, axis)

    def _place_fill(self, read: Reader) -> Listed:
        """Of a tensor that has only its length from a list."""
        shape = read.output_shape()
        axes = [axis for axis, extent in enumerate(shape) if not is_resolved((extent,))]
        if len(axes) != 1 or shape[axes[0]] not in self._lists.by_length:
            raise Unknown
        probes = tokens_in(reads_of(Reader(self._probes, read.op), 0))
        if expr.mentions(map(slot_of, probes), read.output_index()[axes[0]]):
            raise Mixes
        return Listed(self._lists.by_length[shape[axes[0]]], axes[0])


def _goes_by_position(read: Reader, at: Index, of_entries: Marks) -> bool:
    """Whether an op reads several entries at once, picks some by their position, or groups them by it."""
    if len(of_entries) > 1 or not are_named_by(at, of_entries) or read.op.node.op_type in ("Gather", "Slice"):
        return True
    return sum(expr.mentions(map(slot_of, of_entries), position) for position in at) > 1
