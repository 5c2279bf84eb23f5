"""An attention that stays unfused mixes tokens, and may still be proved to keep padding away from the real ones."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from passes.attention.core import Core
from passes.attention.mask import MaskReader
from passes.attention.mask_claims import Padding
from passes.attention.reading import cores, is_anchor
from passes.axes import Place, extent, storage_order
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Prober
from passes.proof.premises import Premises
from runtime.graph import expr
from runtime.graph.facts import Unknown
from runtime.ops.independence.dependence import Tokens, own_index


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

    def hiding(self, node: ir.Node) -> Hiding | None:
        """The attention around `node`, if there is one and no real query of it sees padding."""
        for core in cores(self._build, node) if is_anchor(self._analysis, node) else ():
            with suppress(Miss, Unknown):
                if isinstance(core, Core) and (found := self._read(core)):
                    return found
        return None

    def _read(self, core: Core) -> Hiding | None:
        axes = core.axes
        mask = self._masks.read(axes, core.terms, core.guards, None, core.causal)
        if self._padding not in mask.hides or not self._premises.include(mask.premises):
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

    def _by_key(self, cache: ir.Value) -> tuple[Place, Tokens]:
        at = own_index(self._analysis.shape(cache))
        return Place(cache, at), Tokens(at[0], at[2])
