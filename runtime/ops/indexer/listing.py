"""Recognise the nodes with which the compiler turns lists of keys into an attention's indices and counts.

They are those of `Lister` in `passes/sparse/listing.py`. A list is `[batch, sequence, slots]`, with negative numbers
in the slots that hold no key.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import RESHAPES
from runtime.ops import dsa
from runtime.ops.indexer.elements import fill_of, input_of, made_by, readers

_SLOT_AXIS = 2


class _Differs(Exception):
    """The nodes are not those that are looked for."""


@dataclass(frozen=True)
class Distinct:
    """`nodes` keep one of each key of `source`, and add `shift` to it."""

    source: ir.Value
    shift: ir.Value | None
    nodes: tuple[ir.Node, ...]


@dataclass(frozen=True)
class Part:
    """One of the lists that are joined."""

    keys: ir.Value
    distinct: Distinct | None  # how it is made, if it is made so and its order is immaterial

    @property
    def source(self) -> ir.Value:
        return self.distinct.source if self.distinct else self.keys


@dataclass(frozen=True, kw_only=True)
class Listing:
    """`indices` has the keys of all `parts` in their order, and then the empty slots. `counts` counts the keys."""

    parts: tuple[Part, ...]
    indices: ir.Value
    counts: ir.Value
    compaction: tuple[ir.Node, ...]
    entry: ir.Node  # the one of those that reads the parts, and comes before the others
    is_a_set: bool  # only attentions read it, to which the order of the keys means nothing

    @property
    def nodes(self) -> list[ir.Node]:
        return [*self.compaction, *(node for part in self.parts if part.distinct for node in part.distinct.nodes)]


def read_listing(analysis: Analysis, scatter: ir.Node) -> Listing | None:
    """The listing whose indices a ScatterElements gives."""
    try:
        return _Matcher(analysis).listing(scatter.outputs[0])
    except (_Differs, Unknown):
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise _Differs


def _goes_only_to(value: ir.Value, slot: dsa.Slot) -> bool:
    """Whether nothing reads it but that input of DynamicSparseAttention, perhaps after reshapes."""
    for node in readers(value):
        if node is None:
            return False
        if op_name(node) in RESHAPES:
            if not _goes_only_to(node.outputs[0], slot):
                return False
            continue
        slots = [position for position, each in enumerate(node.inputs) if each is value]
        if op_name(node) != f"{MICROSOFT}.{dsa.OP_TYPE}" or slots != [slot]:
            return False
    return True


class _Matcher:
    """Each method raises `_Differs`, or adds the nodes that it has matched to `_nodes`."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._nodes: list[ir.Node] = []

    def _inputs(self, value: ir.Value, op_type: str, count: int, **attributes: object) -> list[ir.Value]:
        """Of the node that makes `value`. Its attributes must be as given, where it has them."""
        node = made_by(value, op_type)
        if node is None or node.outputs[0] is not value or len(node.inputs) != count or None in node.inputs:
            raise _Differs
        _require(all(self._analysis.op(node).attr(name, wanted) == wanted for name, wanted in attributes.items()))
        self._nodes.append(node)
        return [input_of(node, slot) for slot in range(count)]

    def _is(self, value: ir.Value, number: Dim) -> bool:
        return bool(fill_of(self._analysis, value) == number)

    def _along_slots(self, value: ir.Value, default: int | None) -> None:
        node = value.producer()
        _require(node is not None and self._analysis.op(node).attr("axis", default) in (_SLOT_AXIS, -1))

    def _without(self, value: ir.Value, addend: Dim) -> ir.Value:
        """What `addend` is added to."""
        if addend == 0:
            return value
        rest, number = self._inputs(value, "Add", 2)
        _require(self._is(number, addend))
        return rest

    def _tested(self, is_empty: ir.Value) -> ir.Value:
        keys, zero = self._inputs(is_empty, "Less", 2)
        _require(self._is(zero, 0))
        return keys

    def _emptied(self, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The condition under which a slot is emptied, and the list before that."""
        condition, empty, keys = self._inputs(value, "Where", 3)
        _require(self._is(empty, -1))
        return condition, keys

    def _counts_to(self, value: ir.Value, end: Dim) -> bool:
        fact = self._analysis.facts[value]
        if fact.shape != (end,):
            return False
        if fact.constant is not None:
            return bool((fact.constant == np.arange(fact.constant.size)).all())
        if fact.dtype == ir.DataType.INT32 and (cast := made_by(value, "Cast")):
            value = input_of(cast, 0)
        node = made_by(value, "Range")
        return node is not None and self._is(input_of(node, 0), 0) and self._is(input_of(node, 2), 1)

    def _starts_at(self, value: ir.Value, first: Dim, slots: Dim, source: ir.Value) -> bool:
        """Whether it is a view of `slots` slots of `source`, from slot `first` on."""
        fact = self._analysis.facts[value]
        node = value.producer()
        shape = (*self._analysis.shape(source)[:_SLOT_AXIS], slots)
        if node is None or fact.view is None or node.inputs[0] is not source or fact.shape != shape:
            return False
        b, s, m = (expr.index(name, extent) for name, extent in zip("bsm", shape, strict=True))
        return fact.view((b, s, m)) == (b, s, first + m)

    def _private_nodes(self, *results: ir.Value) -> tuple[ir.Node, ...]:
        """The matched nodes, of whose values nothing else may read any but `results`."""
        nodes = tuple(dict.fromkeys(self._nodes))
        inner = (value for node in nodes for value in node.outputs if value not in results)
        _require(all(readers(value) <= set(nodes) for value in inner))
        return nodes

    def listing(self, indices: ir.Value) -> Listing:
        keys, places, updates = self._inputs(indices, "ScatterElements", 3, reduction="none")
        self._along_slots(indices, None)
        shape = self._analysis.shape(keys)
        _require(keys is updates and len(shape) == 3 and self._analysis.shape(places) == shape)
        _require(self._analysis.facts[keys].dtype == ir.DataType.INT32)
        slots = shape[_SLOT_AXIS]
        is_empty, from_back, from_front = self._inputs(places, "Where", 3)
        so_far = self._without(from_front, -1)
        last, slot = self._inputs(from_back, "Sub", 2)
        _require(self._tested(is_empty) is keys and self._without(last, slots - 1) is so_far)
        ones, axis = self._inputs(so_far, "CumSum", 2, exclusive=0, reverse=0)
        (is_key,) = self._inputs(ones, "Cast", 1, to=ir.DataType.INT32)
        _require(self._inputs(is_key, "Not", 1) == [is_empty])
        _require(self._is(axis, _SLOT_AXIS) and self._counts_to(slot, slots))
        counts = self._last_slot(so_far, slots)

        is_a_set = _goes_only_to(indices, dsa.Slot.INDICES) and _goes_only_to(counts, dsa.Slot.COUNTS)
        lists = self._joined(keys)
        entry = (is_empty if lists == [keys] else keys).producer()
        assert entry is not None
        return Listing(
            parts=tuple(Part(each, self._distinct_or_none(each) if is_a_set else None) for each in lists),
            indices=indices,
            counts=counts,
            compaction=self._private_nodes(indices, counts),
            entry=entry,
            is_a_set=is_a_set,
        )

    def _last_slot(self, so_far: ir.Value, slots: Dim) -> ir.Value:
        for node in so_far.consumers():
            if self._starts_at(node.outputs[0], slots - 1, 1, so_far):
                self._nodes.append(node)
                return node.outputs[0]
        raise _Differs

    def _joined(self, keys: ir.Value) -> list[ir.Value]:
        node = made_by(keys, "Concat")
        if node is None or self._analysis.op(node).attr("axis") != _SLOT_AXIS or not readers(keys) <= {*self._nodes}:
            return [keys]
        return self._inputs(keys, "Concat", len(node.inputs))

    def _distinct_or_none(self, keys: ir.Value) -> Distinct | None:
        if readers(keys) <= {*self._nodes}:
            for is_shifted in (False, True):
                try:
                    return _Matcher(self._analysis).distinct(keys, is_shifted=is_shifted)
                except _Differs:
                    continue
        return None

    def _unshifted(self, keys: ir.Value) -> tuple[ir.Value, ir.Value]:
        is_empty, moved = self._emptied(keys)
        before, shift = self._inputs(moved, "Add", 2)
        start = fill_of(self._analysis, shift)
        _require(self._tested(is_empty) is before and self._analysis.shape(shift) == ())
        _require(isinstance(start, int | expr.Expr) and expr.nonnegative(start))
        return before, shift

    def distinct(self, keys: ir.Value, *, is_shifted: bool) -> Distinct:
        """The keys are sorted, and one that equals its neighbour is dropped."""
        unshifted, shift = self._unshifted(keys) if is_shifted else (keys, None)
        repeats, ordered = self._emptied(unshifted)
        own, neighbours = self._inputs(repeats, "Equal", 2)
        source, _ = self._inputs(ordered, "TopK", 2, sorted=1)
        self._along_slots(ordered, -1)
        shape = self._analysis.shape(source)
        _require(own is ordered and shape == self._analysis.shape(keys) == self._analysis.shape(ordered))
        but_last, _, fill = self._inputs(neighbours, "Pad", 3, mode="constant")
        _require(self._analysis.op(self._nodes[-1]).values(1) == [0, 0, 1, 0, 0, 0] and self._is(fill, -1))
        _require(self._starts_at(but_last, 0, shape[_SLOT_AXIS] - 1, ordered))
        self._nodes += filter(None, [but_last.producer()])
        return Distinct(source, shift, self._private_nodes(keys))
