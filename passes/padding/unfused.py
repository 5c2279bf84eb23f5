"""An attention that stays as it came mixes tokens, and may still be proved to keep padding away from the real ones."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from passes.attention.core import Axes, Core, Term
from passes.attention.from_operator import OPERATORS
from passes.attention.mask import Mask, MaskReader
from passes.attention.mask_claims import Padding
from passes.attention.reading import cores, is_anchor
from passes.axes import Place, extent, input_of, storage_order
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Prober
from passes.proof.premises import Premises
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Unknown, op_name
from runtime.graph.views import broadcast_index
from runtime.ops import gqa
from runtime.ops.gqa import Slot
from runtime.ops.independence.dependence import Tokens, own_index
from runtime.ops.independence.flow import Reader


@dataclass(frozen=True)
class Hiding:
    """If each of the `inputs` belongs to its token and the `others` to none, so do the `results` to theirs."""

    output: ir.Value
    inputs: list[tuple[Place, Tokens]]
    others: list[ir.Value]
    results: dict[ir.Value, Tokens]


class UnfusedAttentions:
    """`premises` are those that the fused nodes require already."""

    def __init__(self, build: Builder, prober: Prober, padding: Padding, premises: Premises) -> None:
        self._build = build
        self._analysis = build.analysis
        self._masks = MaskReader(build, prober)
        self._padding = padding
        self._premises = premises

    def is_known_operator(self, read: Reader) -> bool:
        """Whether a node is a whole attention of a form that can be read. Unless it hides padding, that is a leak."""
        node = read.op.node
        if op_name(node) in OPERATORS:
            return any(isinstance(core, Core) for core in cores(self._build, node))
        return _appends_all(read)

    def hiding(self, read: Reader) -> Hiding | None:
        """The attention around a node, if there is one and no real query of it sees padding."""
        node = read.op.node
        with suppress(Miss, Unknown):
            if _appends_all(read) and read.op.has(Slot.BIAS):
                return self._read_fused(read)
        for core in cores(self._build, node) if is_anchor(self._analysis, node) else ():
            with suppress(Miss, Unknown):
                if isinstance(core, Core) and (found := self._read(core)):
                    return found
        return None

    def _read(self, core: Core) -> Hiding | None:
        axes = core.axes
        mask = self._masks.read(axes, core.terms, core.guards, None, core.causal)
        if not self._hides(mask):
            return None
        output = core.result(mask.idle_guards)
        order = storage_order(self._analysis, output, (axes.b, axes.h, axes.s, core.channel))
        if order is None:
            return None
        shape = self._analysis.shape(output.value)
        positions = expr.unravel(expr.ravel(own_index(shape), shape), [extent(axis) for axis in order])
        index = {expr.as_atom(axis): position for axis, position in zip(order, positions, strict=True)}
        slot = axes.lengths.keys - axes.lengths.sequence + axes.s
        results = {output.value: Tokens(expr.substitute(axes.b, index), expr.substitute(slot, index))}

        query = Tokens(axes.b, slot)
        key = query if core.past else Tokens(axes.b, axes.t)
        inputs = [(core.query, query), (core.key, key), (core.value, key)]
        if past := core.past:
            inputs += [self._by_key(cache) for cache in (past.key, past.value)]
            results |= {cache: self._by_key(cache)[1] for cache in (past.present_key, past.present_value) if cache}
        others = [place.value for place in (*(term.place for term in core.terms), core.sink) if place]
        return Hiding(output.value, inputs, others, results)

    def _read_fused(self, read: Reader) -> Hiding | None:
        op = read.op
        geometry = gqa.geometry_of(op)
        batch, sequence, _ = op.shape()
        past = _past_length(read)
        axes = Axes.of(batch, geometry.heads, sequence, past + sequence, geometry.head_size)
        at = (axes.b, axes.h, axes.s, axes.t)
        bias = Place(input_of(op.node, Slot.BIAS), broadcast_index(at, tuple(map(extent, at)), op.shape(Slot.BIAS)))
        if not self._hides(self._masks.read(axes, [Term(bias)], [], None, geometry.causal)):
            return None
        inputs = []
        others = []
        for slot in read.slots():
            if slot in (Slot.QUERY, Slot.KEY, Slot.VALUE):
                inputs.append(self._by_token(read.value(slot), past))
            elif slot in (Slot.PAST_KEY, Slot.PAST_VALUE):
                inputs.append(self._by_key(read.value(slot)))
            else:
                others.append(read.value(slot))
        output, *presents = op.node.outputs[:3]
        results = {output: self._by_token(output, past)[1]} | {each: self._by_key(each)[1] for each in presents}
        return Hiding(output, inputs, others, results)

    def _hides(self, mask: Mask) -> bool:
        return self._padding in mask.hides and self._premises.include(mask.premises)

    def _by_token(self, value: ir.Value, past: Dim) -> tuple[Place, Tokens]:
        at = own_index(self._analysis.shape(value))
        return Place(value, at), Tokens(at[0], past + at[1])

    def _by_key(self, cache: ir.Value) -> tuple[Place, Tokens]:
        at = own_index(self._analysis.shape(cache))
        return Place(cache, at), Tokens(at[0], at[2])


def _past_length(read: Reader) -> Dim:
    return read.op.shape(Slot.PAST_KEY)[2] if read.op.has(Slot.PAST_KEY) else 0


def _appends_all(read: Reader) -> bool:
    """Whether a node is a GroupQueryAttention that puts all new tokens of each request after all of its past."""
    op = read.op
    if op_name(op.node) != f"{MICROSOFT}.{gqa.OP_TYPE}":
        return False
    geometry = gqa.geometry_of(op)
    if geometry.evicts or geometry.shares_kv:
        return False
    sequence = op.shape()[1]
    keys = _past_length(read) + sequence
    lengths = {Slot.SEQLENS_K: keys - 1, Slot.TOTAL: keys, Slot.QUERY_SEQLENS: sequence}
    return all(read.formula(slot, own_index(op.shape(slot))) == lengths[slot] for slot in lengths if op.has(slot))
