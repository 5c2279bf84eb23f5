"""Nodes that list each query's keys, valid for the op: in range, causal, visible, unique, compacted and counted.

A list is int32 `[rows, sequence, slots]`, with -1 in the slots that hold no key. A row is a request,
or a group of its heads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from passes.attention.core import MASKED
from passes.builder import Builder
from passes.probing import Lengths
from passes.sparse.folding import Fold
from passes.sparse.selection import INT32, Picks
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.walk import cone


def substituted(build: Builder, value: ir.Value, swaps: Mapping[ir.Value, ir.Value]) -> ir.Value:
    """`value` as it would be if the keys of `swaps` had those values, which may themselves be computed from keys."""
    made: dict[ir.Value, ir.Value] = {}
    for node in cone([value], swaps)[0]:
        inputs = [v and (substituted(build, swaps[v], swaps) if v in swaps else made.get(v, v)) for v in node.inputs]
        if inputs != list(node.inputs):
            copy = build.node(node.op_type, inputs, domain=node.domain, outputs=len(node.outputs), **node.attributes)
            made.update(zip(node.outputs, copy.outputs, strict=True))
    return substituted(build, swaps[value], swaps) if value in swaps else made.get(value, value)


class Lister:
    """`lengths.keys` counts the rows of the main cache, whose last are the queries' own."""

    def __init__(self, build: Builder, lengths: Lengths, groups: int = 1) -> None:
        self._fold = Fold(build, lengths.batch, groups)
        self._build = build
        self._lengths = lengths

    def _number(self, dim: Dim) -> ir.Value:
        return self._build.cast(self._build.scalar(dim), INT32)

    def _range(self, start: Dim, end: Dim) -> ir.Value:
        build = self._build
        return build.cast(build.op("Range", build.scalar(start), build.scalar(end), build.constant(1)), INT32)

    def _plus(self, value: ir.Value, dim: Dim) -> ir.Value:
        return value if dim == 0 else self._build.op("Add", value, self._number(dim))

    def _full(self, value: ir.Value, slots: Dim) -> ir.Value:
        return self._build.expand(value, (self._fold.rows, self._lengths.sequence, slots))

    def _slots(self, keys: ir.Value) -> Dim:
        return self._build.analysis.shape(keys)[-1]

    def _own_rows(self) -> ir.Value:
        sequence = self._lengths.sequence
        keys = self._lengths.keys
        return self._build.reshape(self._range(keys - sequence, keys), (sequence, 1))

    def _unless(self, condition: ir.Value, keys: ir.Value) -> ir.Value:
        return self._build.op("Where", condition, self._number(-1), keys)

    def _is_empty(self, keys: ir.Value) -> ir.Value:
        return self._build.op("Less", keys, self._number(0))

    def picked(self, picks: Picks) -> ir.Value:
        build = self._build
        keys = picks.indices
        if picks.groups != self._fold.groups:
            each = build.analysis.shape(keys)[1:]
            by_group = build.reshape(keys, (self._lengths.batch, picks.groups, *each))
            keys = build.reshape(self._fold.by_head(by_group), (self._fold.rows, *each))
        if picks.wrap != 0:
            keys = build.op("Where", self._is_empty(keys), self._plus(keys, picks.wrap), keys)
        if picks.block > 1:
            batch, sequence, slots = build.analysis.shape(keys)
            firsts = build.op("Mul", build.reshape(keys, (batch, sequence, slots, 1)), self._number(picks.block))
            blocks = build.op("Add", firsts, self._range(0, picks.block))
            keys = build.reshape(blocks, (batch, sequence, slots * picks.block))
        return self._plus(keys, -picks.shift)

    def window(self, reach: int) -> ir.Value:
        return self._full(self._build.op("Add", self._own_rows(), self._range(1 - reach, 1)), reach)

    def everything(self, size: Dim) -> ir.Value:
        return self._full(self._range(0, size), size)

    def inside(self, keys: ir.Value, size: Dim, *, causal: bool) -> ir.Value:
        build = self._build
        beyond = build.op("Greater", keys, self._own_rows() if causal else self._number(size - 1))
        return self._unless(build.op("Or", self._is_empty(keys), beyond), keys)

    def unmasked(self, keys: ir.Value, bias: ir.Value, start: Dim | None) -> ir.Value:
        """`bias` is `[batch, heads, queries, n]`: by key from column `start`, or by slot if that is None."""
        build = self._build
        bias = self._fold.by_head(bias)
        requests, _, queries, width = build.analysis.shape(bias)
        row = build.reshape(build.slice(bias, 1, 0, 1), (requests, queries, width))
        if start is not None and width != 1:
            columns = build.op("Where", self._is_empty(keys), self._number(0), self._plus(keys, start))
            row = build.op("GatherElements", self._full(row, width), columns, axis=2)
        return self._unless(build.op("Less", row, build.constant(MASKED / 2, ir.DataType.FLOAT)), keys)

    def shifted(self, keys: ir.Value, start: Dim) -> ir.Value:
        return keys if start == 0 else self._unless(self._is_empty(keys), self._plus(keys, start))

    def joined(self, lists: Sequence[ir.Value]) -> ir.Value:
        """At least one slot long, which the steps that follow need."""
        spare = [] if expr.nonnegative(sum(map(self._slots, lists)) - 1) else [self._full(self._number(-1), 1)]
        return self._build.concat([*lists, *spare], 2)

    def unique(self, keys: ir.Value) -> ir.Value:
        build = self._build
        slots = self._slots(keys)
        ordered = build.node("TopK", [keys, build.vector([slots])], outputs=2, axis=2).outputs[0]
        before = build.op(
            "Pad", build.slice(ordered, 2, 0, slots - 1), build.vector([0, 0, 1, 0, 0, 0]), self._number(-1)
        )
        return self._unless(build.op("Equal", ordered, before), ordered)

    def compacted(self, keys: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The op's indices and counts. Keys move to the front in their order, and empty slots fill in from the back."""
        build = self._build
        slots = self._slots(keys)
        empty = self._is_empty(keys)
        so_far = build.op("CumSum", build.cast(build.op("Not", empty), INT32), build.constant(2))
        from_back = build.op("Sub", self._plus(so_far, slots - 1), self._range(0, slots))
        moved = build.op(
            "ScatterElements", keys, build.op("Where", empty, from_back, self._plus(so_far, -1)), keys, axis=2
        )
        tokens = self._fold.rows * self._lengths.sequence
        return build.reshape(moved, (tokens, slots)), build.reshape(build.slice(so_far, 2, slots - 1, slots), (tokens,))
