"""Queries, keys and values as the op takes them: one head size, and keys and values as whole caches.

The graph keeps updating its caches itself. The node is handed them as they are after this step, with the new rows again
as its key and value, so the op's fixed capacity is just the present length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import onnx_ir as ir

from passes.attention.core import STAYS, TYPES, Core
from passes.axes import (
    MOVES,
    SCALED,
    Place,
    earliest_whole,
    extent,
    follow,
    gather_axes,
    group_size,
    input_of,
    overwritten_rows,
)
from passes.builder import Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim, Symbol
from runtime.graph.inference import Analysis
from runtime.graph.walk import cone

_ASSEMBLED = SCALED | {"ScatterND"}
NOT_SELF_ATTENTION = Miss("the keys are not the queries' own tokens after a past", STAYS)
_NOT_BY_HEAD = Miss("queries, keys or values are not laid out by head", STAYS)


@dataclass(frozen=True)
class Span:
    """A run of an axis."""

    start: Dim
    size: Dim

    def of(self, place: Place, axis: Dim, name: str) -> tuple[Place, Dim]:
        """`place` on this run of `axis` alone, and the variable that counts within the run."""
        inner = expr.index(name, self.size)
        return place.where(axis, self.start + inner), inner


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


def _spans(analysis: Analysis, place: Place, axis: Dim, is_whole: Callable[[Dim], bool]) -> list[Span]:
    """The pieces that `place` is put together from along `axis`."""
    end = follow(analysis, place, _ASSEMBLED)[-1]
    size = extent(axis)
    cuts = []
    if end.op == "Concat" and not is_whole(size):
        op = analysis.op(end.node)
        if end.at[along := op.axis(op.attr("axis"))] == axis and analysis.shape(end.value)[along] == size:
            cuts = list(accumulate(op.shape(slot)[along] for slot in range(len(op.inputs) - 1)))
    elif end.op == "ScatterND" and end.at[0] == axis and (rows := overwritten_rows(analysis, end.node)):
        cuts = [cut for cut in (rows.start, rows.stop) if isinstance(size, int) and 0 < cut < size]
    spans = [Span(start, stop - start) for start, stop in pairwise([0, *cuts, size]) if stop != start]
    if len(spans) < 2:
        return [Span(0, size)]
    return [
        Span(span.start + inner.start, inner.size)
        for span in spans
        for inner in _spans(analysis, *span.of(place, axis, "piece"), is_whole)
    ]


def segments(analysis: Analysis, core: Core) -> list[Span]:
    """The caches that the keys are joined from. The last is the one that has a row for each token."""

    def counts_tokens(size: Dim) -> bool:
        past = size - core.axes.lengths.sequence
        return past >= 0 if isinstance(past, int) else isinstance(expr.as_atom(past), Symbol)

    keys = core.axes.lengths.keys
    sequence = core.axes.lengths.sequence
    spans = _spans(analysis, core.key, core.axes.t, counts_tokens) if core.axes.t != 0 else [Span(0, keys)]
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

    def widened(self, value: ir.Value, size: Dim) -> ir.Value:
        spare = size - self.analysis.shape(value)[-1]
        return self.build.op("Pad", value, self.build.vector([0] * 7 + [spare])) if spare else value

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
            keys.append(self.widened(key_rows, size))
            values.append(self.widened(value_rows, size))
            factors.add(key_factor)
        if len(factors) != 1:
            raise Miss("the caches that the keys come from are scaled differently", STAYS)
        return Operands(
            self.widened(query, size),
            keys,
            values,
            core.scale * factor * factors.pop(),
            lambda output: build.slice(output, 3, 0, extent(core.channel)),
            self.sources,
        )

    def _projection(self, place: Place, d: Dim) -> tuple[Place, Dim, ir.Value] | None:
        """If each head reads columns of `latent @ weight`: the latent, its channel, and `[heads, latent, columns]`."""
        if place.op != "MatMul" or expr.mentions(place.at[:-1], self.axes.h, d):
            return None
        build = self.build
        weight = input_of(place.node, 1)
        shape = self.analysis.shape(weight)
        stride, start = expr.divide(place.at[-1] - d, self.axes.h or 1)
        constant = all(source.is_initializer() for source in cone([weight])[1])
        if not constant or len(shape) != 2 or not isinstance(start, int) or shape[1] != stride * self.axes.heads:
            return None
        if start < 0 or not expr.nonnegative(stride - start - extent(d)):
            return None
        columns = build.slice(build.reshape(weight, (shape[0], self.axes.heads, stride)), 2, start, start + extent(d))
        channel = expr.index("c", shape[0])
        return Place(input_of(place.node, 0), (*place.at[:-1], channel)), channel, build.transpose(columns, (1, 0, 2))

    def _by_head(self, rows: ir.Value, weight: ir.Value) -> ir.Value:
        """`[batch, sequence, heads, n]` times `[heads, n, m]`."""
        build = self.build
        batch, sequence, heads, width = self.analysis.shape(rows)
        stacked = build.transpose(build.reshape(rows, (batch * sequence, heads, width)), (1, 0, 2))
        dtype = build.facts[weight].dtype or self.dtype
        product = build.transpose(build.op("MatMul", build.cast(stacked, dtype), weight), (1, 0, 2))
        return build.reshape(product, (batch, sequence, heads, self.analysis.shape(weight)[2]))

    def absorbed(self) -> Operands | None:
        """Keys and values that are projected from one latent cache: `q (c Wk) = (q Wk') c`, and `p (c Wv) = (p c) Wv`.

        All heads then share the latent, followed by the key channels that they already share, as key and as value.
        """
        build = self.build
        core = self.core
        axes = self.axes
        projected = self._projection(follow(self.analysis, core.value)[-1], core.channel)
        if projected is None or axes.lengths.keys == axes.lengths.sequence:
            return None
        latent, channel, value_weight = projected

        def shared(place: Place, d: Dim, label: str) -> ir.Value:
            return self.whole(follow(self.analysis, place), [[axes.b], [], [axes.t], [d]], label)[0]

        query, factor = self.query()
        queries: list[ir.Value] = []
        keys = [shared(latent, channel, "latents")]
        factors = set()
        for span in _spans(self.analysis, core.key, axes.d, lambda _: False):
            place, d = span.of(core.key, axes.d, "e")
            end = follow(self.analysis, place, _ASSEMBLED)[-1]
            part = build.slice(query, 3, span.start, span.start + span.size)
            projected = self._projection(end, d)
            factors.add(end.factor)
            if projected and projected[0] == latent:
                queries.insert(0, self._by_head(part, build.transpose(projected[2], (0, 2, 1))))
            elif projected or expr.mentions(end.at, axes.h):
                return None
            else:
                queries.append(part)
                keys.append(shared(end, d, "shared keys"))
        if len(factors) != 1 or len(queries) != len(keys):
            return None
        dtype = build.facts[keys[0]].dtype or self.dtype
        query, rows = (build.concat([build.cast(part, dtype) for part in parts], 3) for parts in (queries, keys))

        def finish(output: ir.Value) -> ir.Value:
            return self._by_head(build.slice(output, 3, 0, extent(channel)), value_weight)

        return Operands(
            query, [rows], [rows], core.scale * factor * factors.pop(), finish, self.sources, extent(channel)
        )


def find_operands(build: Builder, core: Core, spans: list[Span], value_row: Dim) -> Operands:
    absorbed = _Reader(build, core).absorbed() if len(spans) == 1 and value_row == core.axes.t else None
    return absorbed or _Reader(build, core).direct(spans, value_row)
