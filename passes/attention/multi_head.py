"""Fuse cross-attention, and attention with a learned bias, into MultiHeadAttention.

The node is given all keys and values, so a cache stays in the graph, and whatever hides a key goes into its bias.
No row changes, not even one of padding.
"""

from __future__ import annotations

from dataclasses import replace
from enum import StrEnum

import onnx_ir as ir

from passes.attention.cache import is_cross_attention
from passes.attention.core import STAYS, TYPES, Core, Term
from passes.attention.emit import score_bias
from passes.attention.mask import Mask, MaskReader
from passes.axes import MOVES, SCALED, Place, extent, follow, gather_axes, scatter_axes, storage_order, types_along
from passes.builder import Builder, by_slot
from passes.check import Checker
from passes.log import Miss, Record
from passes.outcomes import Outcomes, Rewrite
from passes.probing import SCENARIOS, Prober, Scenario
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.graph.walk import cone, operands
from runtime.ops.gqa import Geometry
from runtime.ops.heads import head_facts
from runtime.ops.mha import OP_TYPE, Slot, padded_head_size

_FLOAT = ir.DataType.FLOAT
_FEW_KEYS = Scenario("more queries than keys", 2, 9, -4)


class Kind(StrEnum):
    """Why an attention suits this op."""

    CROSS = "cross-attention"
    COMPUTED_BIAS = "attention with a bias from activations"
    LEARNED_BIAS = "attention with a learned bias"  # which GroupQueryAttention can take too


class MultiHeadFusion:
    def __init__(
        self, build: Builder, prober: Prober, checker: Checker, masks: MaskReader, *, assume_unpadded: bool
    ) -> None:
        self.outcomes = Outcomes(build, "attention", OP_TYPE, STAYS)
        self._build = build
        self._analysis = build.analysis
        self._prober = prober
        self._checker = checker
        self._masks = masks
        self._assume_unpadded = assume_unpadded

    def kind_of(self, core: Core) -> Kind | None:
        """None for an attention that is left to GroupQueryAttention."""
        if core.past or core.causal:
            return None
        if is_cross_attention(self._build, core):
            return Kind.CROSS
        if any(self._prober.is_activation(term.place.value) for term in core.terms):
            return Kind.COMPUTED_BIAS
        interface = self._prober.interface
        can_generate = interface.obstacle() is None and interface.named("state")  # which needs the other op's proofs
        if not can_generate and any(self._is_looked_up(term, core.axes.heads) for term in core.terms):
            return Kind.LEARNED_BIAS
        return None

    def _is_looked_up(self, term: Term, heads: int) -> bool:
        """Whether it is read from a table of weights with a column for each head."""
        sources = (operands(node)[0] for node in cone([term.place.value]).nodes if node.op_type == "Gather")
        tables = (self._build.facts[source] for source in sources if source.is_initializer())
        return any(table.dtype in TYPES and (table.shape or ())[1:] == (heads,) for table in tables)

    def fuse(self, anchor: ir.Node, core: Core, kind: Kind, *, may_pass: bool) -> Record:
        """With `may_pass`, a bias of which nothing can be proved is passed on as it is."""
        build = self._build
        axes = core.axes
        if core.softcap or core.sink:
            raise Miss(f"{OP_TYPE} has no softcap and no sinks", STAYS)
        if any(expr.mentions(place.at, axes.s) for place in (core.key, core.value)):
            raise Miss("each query has keys of its own", STAYS)
        sizes = (extent(axes.d), extent(core.channel))
        if expr.symbols(*sizes):
            raise Miss("the heads have no fixed size", "export with fixed heads")
        size = padded_head_size(*expr.fixed(sizes))
        # An op of the standard gives zeros to a query that sees no key, which a Softmax does not.
        dtype, mask = self._type_and_mask(core, may_pass=may_pass and anchor.op_type == "Softmax")
        output = core.result(mask.idle_guards)

        query = self._source(core.query, (axes.b, axes.h, axes.s, axes.d), SCALED, dtype)
        key = self._source(core.key, (axes.b, axes.h, axes.t, axes.d), SCALED, dtype)
        value = self._source(core.value, (axes.b, axes.h, axes.t, core.channel), MOVES, dtype)
        scale = core.scale * query.factor * key.factor
        if not scale:  # which the op reads as its default
            raise Miss("the scores are scaled by 0", STAYS)
        geometry = Geometry(dtype, axes.heads, axes.heads, size, scale, causal=False)
        by_token = self._is_by_token(core, key, axes.d) and self._is_by_token(core, value, core.channel)
        inputs = {
            Slot.QUERY: self._operand(core, geometry, query, axes.s, axes.d, by_token=True),
            Slot.KEY: self._operand(core, geometry, key, axes.t, axes.d, by_token=by_token),
            Slot.VALUE: self._operand(core, geometry, value, axes.t, core.channel, by_token=by_token),
            Slot.BIAS: score_bias(build, mask, axes.lengths, dtype),
        }
        node = build.node(OP_TYPE, by_slot(inputs), domain=MICROSOFT, num_heads=axes.heads, scale=scale)
        result = node.outputs[0]
        if sizes[1] != size:
            heads = build.reshape(result, (axes.lengths.batch, axes.lengths.sequence, axes.heads, size))
            result = build.slice(heads, 3, 0, sizes[1])
        fresh = scatter_axes(build, result, (axes.b, axes.s, axes.h, core.channel), output)

        sources = {query.value: "query", key.value: "key", value.value: "value"}
        sources |= {each.place.value: "bias" for each in core.terms if self._prober.is_activation(each.place.value)}
        boundary = {each: label for source, label in sources.items() for each in core.sources_of(source)}
        boundary = {each: label for each, label in boundary.items() if not each.is_initializer()}
        scenarios = [scenario for scenario in SCENARIOS if not (scenario.padded and self._assume_unpadded)]
        if kind is Kind.CROSS:
            scenarios.append(_FEW_KEYS)
        lengths = replace(axes.lengths, are_aligned=kind is not Kind.CROSS)
        verdict = self._checker.compare([output.value], [fresh], list(boundary), lengths, scenarios)
        proved = ["the graph computes softmax(scale * q k + bias) v, head by head", *mask.proved]
        if mask.idle_guards:
            proved.append("what is set to zero after the Softmax belongs to hidden keys")
        requires = mask.premises.requirements()
        rewrite = Rewrite(node, {output.value: fresh}, boundary, [output.value], [result], proved, requires)
        return self.outcomes.conclude(anchor, rewrite, verdict, kind.value, _facts(geometry, sizes, mask, kind))

    def _type_and_mask(self, core: Core, *, may_pass: bool) -> tuple[ir.DataType, Mask]:
        """The values' type, or float32 if that would round the queries, the keys or the bias."""
        own, *others = (types_along(self._analysis, place) for place in (core.value, core.query, core.key))
        if not own or own[0] not in TYPES:
            raise Miss("the values are not float32, float16 or bfloat16", "export in one of these types")
        dtype = next((each for each in own[::-1] if each in TYPES and all(each in types for types in others)), _FLOAT)
        mask = self._masks.read_unaligned(core.axes, core.terms, core.guards, dtype, may_pass=may_pass)
        if self._assume_unpadded:
            mask = replace(mask, padding=None)
        return _FLOAT if mask.needs_float32 else dtype, mask

    def _source(self, place: Place, axes: tuple[Dim, ...], through: frozenset[str], dtype: ir.DataType) -> Place:
        """The earliest tensor that holds the operand, with the same elements for all requests or heads if need be."""
        for each in reversed(follow(self._analysis, place, through, dtype)):
            if storage_order(self._analysis, each, axes) is not None:
                return each
        raise Miss("queries, keys or values are not laid out by head", STAYS)

    def _is_by_token(self, core: Core, place: Place, channel: Dim) -> bool:
        axes = core.axes
        order = storage_order(self._analysis, place, (axes.b, axes.h, axes.t, channel)) or []
        return [axis for axis in order if axis in (axes.h, axes.t)] != [axes.h, axes.t]

    def _operand(
        self, core: Core, geometry: Geometry, place: Place, token: Dim, channel: Dim, *, by_token: bool
    ) -> ir.Value:
        """As `[batch, tokens, heads * size]`, or else as `[batch, heads, tokens, size]`."""
        build = self._build
        b = core.axes.b
        h = core.axes.h
        merged = (extent(b), extent(token), geometry.heads * geometry.head_size)
        if by_token:
            value = gather_axes(build, place, [[b], [token], [h, channel]])
            if value is not None and self._analysis.shape(value) == merged:
                return build.cast(value, geometry.dtype)
        order = (b, token, h, channel) if by_token else (b, h, token, channel)
        value = gather_axes(build, place, [[axis] for axis in order])
        assert value is not None
        value = build.expand(build.cast(value, geometry.dtype), [extent(axis) for axis in order])
        value = build.widen(value, geometry.head_size)
        return build.reshape(value, merged) if by_token else value


def _facts(geometry: Geometry, sizes: tuple[Dim, Dim], mask: Mask, kind: Kind) -> Record:
    is_padded = set(sizes) != {geometry.head_size}
    bias = "general" if mask.bias else None
    return {
        **head_facts(geometry),
        "key_head_size": sizes[0] if is_padded else None,
        "value_head_size": sizes[1] if is_padded else None,
        "cross": kind is Kind.CROSS,
        "bias": "key padding" if mask.padding else bias,
    }
