"""Fuse every attention of a graph: recognise, emit, check, and only then replace.

A piece that does not fit the op (a rotary embedding, a cache update, a guard on the output) stays outside it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.attention.cache import Cache, find_cache, is_projected, keep_outside, latent_cache
from passes.attention.core import STAYS, TYPES, Core
from passes.attention.emit import Attention, emit, node_appends, results
from passes.attention.from_operator import OPERATORS
from passes.attention.latent import Latent, find_latent
from passes.attention.mask import MaskReader
from passes.attention.multi_head import Kind, MultiHeadFusion
from passes.attention.reading import anchors, cores, first_fit, sink_of
from passes.attention.rotary import RotaryFinder
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, scatter_axes, types_along
from passes.builder import Builder
from passes.check import Checker, Verdict
from passes.log import Miss, Record
from passes.outcomes import Outcomes, Rewrite
from passes.padding.rows import Demand, FusedRows, fuse_as_demanded
from passes.probing import SCENARIOS, Probe, Prober, Scenario
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Unknown, op_name
from runtime.graph.walk import ancestors, operands
from runtime.ops import mha
from runtime.ops.gqa import OP_TYPE, Geometry
from runtime.ops.heads import head_facts

_FLOAT = ir.DataType.FLOAT
_WIDEST_CHECKED = 1024  # a wider window rests on its proof alone, since a probe past it takes much memory
_HEAD_MULTIPLE = 8
_ROTARY_HEAD_MULTIPLE = 16
_CACHES = {
    "none": "without a cache",
    "growing": "with a growing cache",
    "static": "with a static cache, whose rows past the last token come back as zeros",
    "outside": "over a cache that the graph keeps updating itself",
}


class _Kept(Exception):
    """An attention is to stay as it is, and that is no miss."""


class _MultiHeadMiss(Miss):
    """The op that was tried is MultiHeadAttention."""


class AttentionFusion:
    """`leaks` names the anchors that must keep the rows of padding tokens, and says why.

    Without `writes_multi_head`, what only MultiHeadAttention can take stays as it is, and has no record.
    """

    def __init__(
        self,
        build: Builder,
        prober: Prober,
        checker: Checker,
        leaks: Mapping[str, Demand],
        *,
        assume_unpadded: bool,
        writes_multi_head: bool = True,
    ) -> None:
        self.fused_rows: list[FusedRows] = []
        self._leaks = leaks
        self._build = build
        self._analysis = build.analysis
        self._checker = checker
        self._masks = MaskReader(build, prober)
        self._multi_head = MultiHeadFusion(build, prober, checker, self._masks, assume_unpadded=assume_unpadded)
        self._writes_multi_head = writes_multi_head
        self._rotary = RotaryFinder(build, prober)
        self._assume_unpadded = assume_unpadded
        self._outcomes = Outcomes(build, "attention", OP_TYPE, STAYS)
        self._order = {node: position for position, node in enumerate(build.graph)}

    def run(
        self, progress: Callable[[list[ir.Node]], Iterable[ir.Node]], taken: Collection[ir.Node]
    ) -> Iterator[Record]:
        """`taken` are the anchors that another fusion has answered for."""
        graph = self._build.graph
        for anchor in progress([node for node in anchors(self._build) if node not in taken]):
            with suppress(_Kept):
                yield self._fuse(anchor)
        for node in graph.all_nodes():
            if node.graph is not graph and node not in taken and op_name(node) in ("Softmax", *OPERATORS):
                miss = Miss("it is inside the body of an If, Loop or Scan", "export the decoder with a past, unmerged")
                yield self._outcomes.missed(node, miss)

    def _fuse(self, anchor: ir.Node) -> Record:
        def fuse(exact: bool) -> Record:
            return first_fit(cores(self._build, anchor), partial(self._fuse_core, anchor, exact=exact))

        try:
            return fuse_as_demanded(self._leaks.get(anchor.name or ""), fuse)
        except _MultiHeadMiss as miss:
            return self._multi_head.outcomes.missed(anchor, miss)
        except Miss as miss:
            return self._outcomes.missed(anchor, miss)

    def _fuse_core(self, anchor: ir.Node, core: Core, *, exact: bool) -> Record:
        lengths = core.axes.lengths
        if not self._build.can_compute(lengths.batch, lengths.sequence, lengths.keys):
            raise Unknown
        if core.inner_heads != 1:
            raise Miss("the queries lie between two axes of heads", STAYS)
        kind = self._multi_head.kind_of(core)
        if kind is None or (kind is Kind.LEARNED_BIAS and not self._writes_multi_head):
            return self._as_group_query(anchor, core, exact=exact)
        if anchor.op_type == mha.OP_TYPE or not self._writes_multi_head:
            raise _Kept
        if kind is Kind.LEARNED_BIAS:  # an unproved bias comes last, since it may need a node in float32
            with suppress(Miss):
                return self._multi_head.fuse(anchor, core, kind, may_pass=False)
            with suppress(Miss):
                return self._as_group_query(anchor, core, exact=exact)
        try:
            return self._multi_head.fuse(anchor, core, kind, may_pass=True)
        except Miss as miss:
            raise _MultiHeadMiss(miss.reason, miss.hint) from None

    def _as_group_query(self, anchor: ir.Node, core: Core, *, exact: bool) -> Record:
        """A cached latent is absorbed if it can be. Otherwise the node reads the heads that are projected from it."""
        try:
            absorbed = self._replace(anchor, core, self._complete(core, find_latent(self._build, core), exact=exact))
            if absorbed["status"] == "fused":
                return absorbed
            reason = f"with the projections absorbed, {absorbed['reason']}"
        except Miss as miss:
            reason = miss.reason
        attention = self._complete(core, None, exact=exact)
        if is_projected(self._build, core):
            attention = replace(attention, expanded_because=reason)
        return self._replace(anchor, core, attention)

    def _complete(self, core: Core, latent: Latent | None, *, exact: bool) -> Attention:
        build = self._build
        axes = core.axes
        cache = latent_cache(build, latent, axes) if latent else find_cache(build, core)
        size = _head_size(cache)
        dtype = self._node_type(cache)
        if not core.past and node_appends(cache, size) and self._feeds_itself(core, cache):
            cache = keep_outside(build, cache, axes)
        mask = self._masks.read(axes, core.terms, core.guards, cache.slots, core.causal, dtype, exact=exact)
        if dtype != _FLOAT and (mask.needs_float32 or not self._has_inputs_of(dtype, core)):
            dtype = _FLOAT
            cache = self._for_float32(core, cache, size)
            mask = self._masks.read(axes, core.terms, core.guards, cache.slots, core.causal, exact=exact)
        if not mask.causal and cache.kind != "none":
            reason = (
                "the mask may let queries see later keys, which onnxruntime's kernel refuses for a batch with a cache: "
                f"{mask.not_causal or 'it shows every key'}"
            )
            raise Miss(reason, "export without a cache to fuse a mask that is not causal")
        if self._assume_unpadded:
            mask = replace(mask, padding=None)
        geometry = Geometry(dtype, axes.heads, cache.kv_heads, size, 1.0, mask.causal, mask.window, core.softcap)
        output = core.result(mask.idle_guards)
        attention = Attention(
            axes, geometry, core.query, cache, mask, output, core.channel, sink_of(build, core), latent
        )
        return self._with_sources(attention, core.scale * cache.key_factor)

    def _node_type(self, cache: Cache) -> ir.DataType:
        dtype, *others = (self._build.facts[stream.new.value].dtype for stream in cache.streams)
        if dtype is None or dtype not in TYPES or (cache.kind != "none" and set(others) - {dtype}):
            raise Miss("keys and values are not both float32, float16 or bfloat16", "export in one of these types")
        return dtype

    def _has_inputs_of(self, dtype: ir.DataType, core: Core) -> bool:
        """Whether a node of the keys' type rounds neither the queries nor the values."""
        return all(dtype in types_along(self._analysis, place) for place in (core.query, core.value))

    def _for_float32(self, core: Core, cache: Cache, head_size: int) -> Cache:
        """A node in float32 cannot update a 16-bit cache."""
        if not node_appends(cache, head_size):
            return cache
        if core.past or cache.kind == "static":
            reason = "the queries or the bias are more precise than the cache, and the op has one type"
            raise Miss(reason, "export the queries, the bias and the cache in one type")
        return keep_outside(self._build, cache, core.axes)

    def _earliest(self, attention: Attention, place: Place, head: Dim, d: Dim, through: frozenset[str]) -> Place:
        axes = attention.axes
        chain = follow(self._analysis, place, through, attention.geometry.dtype)
        found = earliest_whole(self._analysis, chain, (axes.b, head, axes.s, d))
        if found is None:
            raise Miss("queries, keys or values are not laid out by head", STAYS)
        return found

    def _with_sources(self, attention: Attention, scale: float) -> Attention:
        """Trace queries, keys and values back as far as they go, through the rotary embedding if it fits."""
        axes = attention.axes
        attention = replace(attention, query=self._earliest(attention, attention.query, axes.h, axes.d, SCALED))
        try:
            attention = self._with_rotary(attention)
        except Miss as miss:
            attention = replace(attention, rotary_outside=miss.reason)
        cache = attention.cache
        streams = tuple(
            replace(stream, new=self._earliest(attention, stream.new, cache.kv, stream.channel, MOVES))
            for stream in cache.streams
        )
        geometry = replace(attention.geometry, scale=scale * attention.query.factor)
        return replace(attention, geometry=geometry, cache=replace(cache, streams=streams))

    def _with_rotary(self, attention: Attention) -> Attention:
        axes = attention.axes
        cache = attention.cache
        geometry = attention.geometry
        if cache.is_latent:
            return attention
        key, value = cache.streams
        rotary = self._rotary.find(replace(attention.query, factor=1.0), key.new, axes, cache.kv, geometry)
        if rotary is None:
            return attention
        if cache.kind == "growing" and not node_appends(cache, geometry.head_size):
            raise Miss("the graph appends the rotated keys to its cache itself", STAYS)
        if geometry.head_size % _ROTARY_HEAD_MULTIPLE:
            raise Miss(f"the padded head size is not a multiple of {_ROTARY_HEAD_MULTIPLE}", STAYS)
        query = replace(rotary.query, factor=attention.query.factor)
        return replace(
            attention,
            geometry=replace(geometry, rotary=rotary.channels, interleaved=rotary.interleaved),
            query=self._earliest(attention, query, axes.h, axes.d, SCALED),
            cache=replace(cache, streams=(replace(key, new=rotary.key), value)),
            tables=(rotary.cos, rotary.sin),
        )

    def _feeds_itself(self, core: Core, cache: Cache) -> bool:
        """Whether an input of the node is computed from the cache that the node would put out."""
        presents = {stream.present.value for stream in cache.streams if stream.present}
        first = min(self._order.get(value.producer(), 0) for value in presents)  # type: ignore[arg-type]

        def earlier(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            return [] if node is None or self._order.get(node, first) < first else operands(node)

        inputs = (core.query.value, *(stream.new.value for stream in cache.streams))
        return any(not presents.isdisjoint(ancestors(value, earlier)) for value in inputs)

    def _replace(self, anchor: ir.Node, core: Core, attention: Attention) -> Record:
        build = self._build
        cache = attention.cache
        node = emit(build, attention)
        swaps = results(build, attention, node)
        fresh = [scatter_axes(build, value, layout, place) for place, value, layout in swaps]
        old = []
        new = []
        for (place, _, layout), value in zip(swaps, fresh, strict=True):
            old.append(gather_axes(build, place, [[axis] for axis in layout]) or place.value)
            new.append(gather_axes(build, replace(place, value=value), [[axis] for axis in layout]) or value)
        boundary = {each: label for value, label in _boundary(attention).items() for each in core.sources_of(value)}
        for value in list(boundary):
            if (add := value.producer()) and add.op_type == "Add" and add not in self._order:
                boundary[operands(add)[0]] = boundary.pop(value)  # the old op adds this projection bias itself
        verdict = self._check(attention, old, new, list(boundary))
        stand_ins = {place.value: value for (place, _, _), value in zip(swaps, fresh, strict=True)}
        requires = attention.mask.premises.requirements()
        after = [swaps[0].value, *node.outputs[1:]]
        rewrite = Rewrite(node, stand_ins, boundary, list(stand_ins), after, _proved(attention), requires)
        facts = _facts(attention)
        if not verdict.failure:
            self.fused_rows.append(_rows(node, anchor, attention))
        return self._outcomes.conclude(
            anchor, rewrite, verdict, f"{facts['mask']} attention {_CACHES[cache.kind]}", facts
        )

    def _check(
        self, attention: Attention, old: list[ir.Value], new: list[ir.Value], boundary: list[ir.Value]
    ) -> Verdict:
        scenarios = [scenario for scenario in SCENARIOS if not (scenario.padded and self._assume_unpadded)]
        if (window := attention.geometry.window) and window <= _WIDEST_CHECKED:
            cached = attention.cache.kind != "none"
            scenarios.append(Scenario("past the window", 1, 2 if cached else window + 3, window + 1))

        def specified(probe: Probe, slot: int, result: np.ndarray) -> np.ndarray:
            if slot:  # rows of a static cache past the new tokens are unspecified
                return result[:, :, : probe.past + probe.sequence]
            return result[probe.real_queries] if attention.mask.causal and attention.mask.left_out else result

        return self._checker.compare(old, new, boundary, attention.axes.lengths, scenarios, specified)


def _head_size(cache: Cache) -> int:
    """That of the node: the larger of a key's and a value's, up to a multiple that onnxruntime's kernel takes."""
    sizes = [sum(extent(stream.channel) for stream in side) for side in (cache.keys, cache.values)]
    if expr.symbols(*sizes):
        raise Miss("the heads have no fixed size", "export with fixed heads")
    return math.ceil(max(expr.fixed(sizes)) / _HEAD_MULTIPLE) * _HEAD_MULTIPLE


def _rows(node: ir.Node, anchor: ir.Node, attention: Attention) -> FusedRows:
    return FusedRows(
        node=node,
        anchor=anchor.name or "",
        lengths=attention.axes.lengths,
        slots=attention.cache.slots,
        changes=attention.mask.left_out,
        hides=lambda padding: padding in attention.mask.hides,
        equal_pasts=attention.mask.equal_pasts,
    )


def _boundary(attention: Attention) -> dict[ir.Value, str]:
    """The activations from which both the old region and the new one start, each with a label."""
    found = {attention.query.value: "query"}
    for label, stream in zip(attention.cache.names, attention.cache.streams, strict=True):
        if stream.past_source:
            found[stream.past_source] = f"past {label}"
        if attention.cache.kind != "outside":
            found[stream.new.value] = label
    return {value: label for value, label in found.items() if not value.is_initializer()}


def _proved(attention: Attention) -> list[str]:
    proved = ["the graph computes softmax(scale * q k + bias) v, head by head", *attention.mask.proved]
    if attention.cache.kind == "static":
        proved.append("the new tokens are written to consecutive slots of the cache")
    if attention.latent:
        proved.append("all heads' keys and values are linear in one row for each token")
    if attention.tables is not None:
        proved.append("queries and keys are rotated by the same cosines and sines")
    if attention.mask.idle_guards:
        proved.append("what is set to zero after the Softmax belongs to hidden keys or to padding")
    return proved


def _facts(attention: Attention) -> dict[str, Any]:
    geometry = attention.geometry
    mask = attention.mask
    bias = "general" if mask.bias else None
    rotary = "interleaved" if geometry.interleaved else "half"
    key_size = extent(attention.axes.d)
    value_size = extent(attention.channel)
    is_as_declared = attention.latent is None and key_size == value_size == geometry.head_size
    return {
        **head_facts(geometry),
        "key_head_size": None if is_as_declared else key_size,
        "value_head_size": None if is_as_declared else value_size,
        "latent": attention.latent and attention.latent.size,
        "expanded_because": attention.expanded_because,
        "mask": "causal" if mask.causal else "bidirectional",
        "window": mask.window,
        "bias": "key padding" if mask.padding else bias,
        "cache": attention.cache.kind,
        "rotary": rotary if geometry.rotary else None,
        "rotary_size": geometry.rotary,
        "rotary_outside": attention.rotary_outside,
        "bias_because": mask.not_plain and str(mask.not_plain),
        "softcap": geometry.softcap,
        "sinks": attention.sink is not None,
    }
