"""Queries, keys and values as the op takes them: one head size, and keys and values as whole caches.

The graph keeps updating its caches itself. The node is handed them as they are after this step, with the new rows again
as its key and value, so the op's fixed capacity is just the present length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from passes.attention.core import STAYS, TYPES, Core
from passes.attention.latent import Latent, find_latent
from passes.attention.spans import Span, spans_of
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, group_size
from passes.builder import Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim, Symbol
from runtime.graph.inference import Analysis

NOT_SELF_ATTENTION = Miss("the keys are not the queries' own tokens after a past", STAYS)
_NOT_BY_HEAD = Miss("queries, keys or values are not laid out by head", STAYS)


@dataclass(frozen=True)
class Operands:
    """`query` is `[batch, sequence, heads, size]`. Each segment's keys and values are `[batch, kv_heads, rows, size]`.

    `finish` turns the node's output, shaped as the query, into the original's. `sources` are what all are made from.
    """

    query: ir.Value
    keys: list[ir.Value]
    values: list[ir.Value]
    scale: float
    finish: Callable[[ir.Value], ir.Value]
    sources: dict[ir.Value, str]
    latent: Dim = 0


def segments(analysis: Analysis, core: Core) -> list[Span]:
    """The caches that the keys are joined from. The last is the one that has a row for each token."""

    def counts_tokens(size: Dim) -> bool:
        past = size - core.axes.lengths.sequence
        return past >= 0 if isinstance(past, int) else isinstance(expr.as_atom(past), Symbol)

    keys = core.axes.lengths.keys
    sequence = core.axes.lengths.sequence
    spans = spans_of(analysis, core.key, core.axes.t, counts_tokens) if core.axes.t != 0 else [Span(0, keys)]
    main = [span for span in spans if counts_tokens(span.size)]
    if len(main) == 1:
        return [span for span in spans if span is not main[0]] + main
    if not isinstance(keys, int) and not expr.nonnegative(keys - sequence):
        raise NOT_SELF_ATTENTION
    return [Span(0, keys)]


def with_plain_cache(build: Builder, core: Core) -> tuple[Core, dict[ir.Value, ir.Value]]:
    """Spell out the cache of an op that appends by itself. Also gives what stands in for that op's cache outputs."""
    if core.past is None:
        return core, {}
    axes = core.axes
    past = core.past
    places = []
    swaps: dict[ir.Value, ir.Value] = {}
    kv_heads = build.analysis.shape(past.key)[1]
    kv = expr.index("kv", kv_heads)
    group = axes.heads // kv_heads
    for place, d, old, present in (
        (core.key, axes.d, past.key, past.present_key),
        (core.value, core.channel, past.value, past.present_value),
    ):
        new = gather_axes(build, place.where(axes.h, kv * group), [[axes.b], [kv], [axes.s], [d]])
        joined = build.op("Concat", old, new, axis=2)
        places.append(Place(joined, (axes.b, axes.h // group, axes.t, d)))
        swaps |= {present: joined} if present else {}
    return replace(core, key=places[0], value=places[1], past=None), swaps


class _Reader:
    def __init__(self, build: Builder, core: Core) -> None:
        self.build = build
        self.analysis = build.analysis
        self.core = core
        self.axes = core.axes
        self.sources: dict[ir.Value, str] = {}
        dtype = build.facts[core.value.value].dtype
        if dtype not in TYPES:
            raise Miss("the values are not float32, float16 or bfloat16", "export in one of these types")
        self.dtype: ir.DataType = dtype

    def whole(self, chain: Sequence[Place], layout: list[list[Dim]], label: str) -> tuple[ir.Value, float]:
        place = earliest_whole(self.analysis, chain, [axis for group in layout for axis in group])
        value = gather_axes(self.build, place, layout) if place else None
        if place is None or value is None:
            raise _NOT_BY_HEAD
        self.sources.setdefault(place.value, label)
        return value, place.factor

    def query(self) -> tuple[ir.Value, float]:
        place, heads = self.core.split_heads(self.core.query)
        layout = [[self.axes.b], [self.axes.s], heads, [self.axes.d]]
        return self.whole(follow(self.analysis, place, SCALED), layout, "query")

    def direct(self, spans: list[Span], value_row: Dim) -> Operands:
        build = self.build
        core = self.core
        axes = self.axes
        chains = []
        for span in spans:
            (key, row), (value, _) = (span.of(place, axes.t, "u") for place in (core.key, core.value))
            rows = (row, row if value_row == axes.t else value_row)
            chains.append((rows, follow(self.analysis, key, SCALED), follow(self.analysis, value, MOVES)))
        group = group_size(axes.h, *(chain[-1] for _, *pair in chains for chain in pair))
        kv = expr.index("kv", axes.heads // group)
        size = expr.maximum(extent(axes.d), extent(core.channel))
        query, factor = self.query()
        keys = []
        values = []
        factors = set()
        for rows, *pair in chains:
            (key_rows, key_factor), (value_rows, _) = (
                self.whole([p.where(axes.h, kv * group) for p in chain], [[axes.b], [kv], [row], [d]], label)
                for chain, row, d, label in zip(pair, rows, (axes.d, core.channel), ("keys", "values"), strict=True)
            )
            keys.append(build.widen(key_rows, size))
            values.append(build.widen(value_rows, size))
            factors.add(key_factor)
        if len(factors) != 1:
            raise Miss("the caches that the keys come from are scaled differently", STAYS)
        return Operands(
            build.widen(query, size),
            keys,
            values,
            core.scale * factor * factors.pop(),
            lambda output: build.slice(output, 3, 0, extent(core.channel)),
            self.sources,
        )

    def absorbed(self, latent: Latent) -> Operands:
        build = self.build
        axes = self.axes
        query, factor = self.query()
        parts = [
            self.whole([part.place], [[axes.b], [], [axes.t], [part.channel]], "shared keys" if index else "latents")[0]
            for index, part in enumerate(latent.parts)
        ]
        dtype = build.facts[parts[0]].dtype or self.dtype
        rows = build.concat([build.cast(part, dtype) for part in parts], 3)
        return Operands(
            latent.query(build, query, dtype),
            [rows],
            [rows],
            self.core.scale * factor * latent.key_factor,
            partial(latent.output, build),
            self.sources,
            latent.size,
        )


def find_operands(build: Builder, core: Core, spans: list[Span], value_row: Dim) -> Operands:
    if len(spans) == 1 and value_row == core.axes.t:
        with suppress(Miss):
            return _Reader(build, core).absorbed(find_latent(build, core))
    return _Reader(build, core).direct(spans, value_row)
