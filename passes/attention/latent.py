"""Keys and values that are projected from one latent cache: `q (c Wk) = (q Wk') c`, and `p (c Wv) = (p c) Wv`.

With the projections absorbed into the query and the output, all heads share one row for each token, as key and as
value: the latent, followed by the key channels that they already share.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Core
from passes.attention.projection import Projection, find_projection, times_by_head
from passes.attention.spans import ASSEMBLED, Span, spans_of
from passes.axes import Place, earliest_whole, extent, follow
from passes.builder import Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis


class Part(NamedTuple):
    """A tensor that holds some channels of the shared rows. `place` is indexed by the batch, the key and `channel`."""

    place: Place
    channel: Dim


@dataclass(frozen=True)
class Latent:
    parts: tuple[Part, ...]  # side by side, they are the shared rows
    key_factor: float
    size: Dim
    spans: tuple[Span, ...]  # of a key's channels: those that come from the latent, and then the shared ones
    to_keys: Projection | None  # None where the export has absorbed it already
    to_values: Projection | None

    def query(self, build: Builder, query: ir.Value, dtype: ir.DataType) -> ir.Value:
        """From the original's `[batch, sequence, heads, size]`, the one that meets the shared rows."""
        parts = [build.slice(query, 3, span.start, span.start + span.size) for span in self.spans]
        if self.to_keys:
            parts[0] = times_by_head(build, parts[0], self.to_keys.by_head(build, transposed=True))
        return build.concat([build.cast(part, dtype) for part in parts], 3)

    def output(self, build: Builder, mixed: ir.Value) -> ir.Value:
        """From each head's weighted sum of the shared rows, the original's `[batch, sequence, heads, size]`."""
        latents = build.slice(mixed, 3, 0, self.size)
        return times_by_head(build, latents, self.to_values.by_head(build)) if self.to_values else latents


def find_latent(build: Builder, core: Core) -> Latent:
    """Raises `Miss` with the reason why the heads have to stay expanded."""
    analysis = build.analysis
    axes = core.axes
    if core.past:
        raise Miss("the op caches heads", STAYS)
    values = _end(analysis, core.value)
    to_values = find_projection(build, values, axes.h, core.channel)
    if to_values is None and (expr.mentions(values.at, axes.h) or axes.d == core.channel):
        raise Miss(f"the values come from {_origin(values)}, not from a product with a weight alone", STAYS)
    if to_values and axes.lengths.keys == axes.lengths.sequence:
        raise Miss("without a cache, expanded heads are cheaper", STAYS)
    latent = Part(to_values.source, to_values.channel) if to_values else Part(core.value, core.channel)
    from_latent = []
    shared = {}
    factors = set()
    for span in _key_spans(analysis, core, latent):
        end, d = _key_part(analysis, core, span)
        factors.add(end.factor)
        to_keys = find_projection(build, end, axes.h, d)
        part = Part(to_keys.source, to_keys.channel) if to_keys else Part(replace(end, factor=1.0), d)
        if _is_same(analysis, part, latent):
            from_latent.append((span, to_keys))
        elif expr.mentions(end.at, axes.h):
            raise Miss(f"each head has key channels of its own from {_origin(end)}", STAYS)
        else:
            shared[span] = Part(replace(end, factor=1.0), d)
    if len(from_latent) != 1:
        raise Miss("the keys do not read the latent of the values exactly once", STAYS)
    if len(factors) != 1:
        raise Miss("the parts of a key are scaled differently", STAYS)
    ((span, to_keys),) = from_latent
    parts = [latent, *shared.values()]
    stored = _as_one(analysis, parts, axes) or [_whole(analysis, part, axes) for part in parts]
    return Latent(tuple(stored), factors.pop(), extent(latent.channel), (span, *shared), to_keys, to_values)


def _key_spans(analysis: Analysis, core: Core, latent: Part) -> Iterator[Span]:
    """A piece of the keys that begins with the latent itself is cut after it."""
    size = extent(latent.channel)
    for span in spans_of(analysis, core.key, core.axes.d):
        first = Span(span.start, size)
        if expr.nonnegative(span.size - size - 1) and _is_same(analysis, _key_part(analysis, core, first), latent):
            yield first
            yield Span(span.start + size, span.size - size)
        else:
            yield span


def _key_part(analysis: Analysis, core: Core, span: Span) -> Part:
    place, d = span.of(core.key, core.axes.d, "e")
    return Part(follow(analysis, place, ASSEMBLED)[-1], d)


def _is_same(analysis: Analysis, part: Part, other: Part) -> bool:
    """Whether both are the same elements, whatever their factors."""
    if extent(part.channel) != extent(other.channel):
        return False
    place = replace(part.place.where(part.channel, other.channel), factor=1.0)
    return _end(analysis, place) == _end(analysis, other.place)


def _origin(place: Place) -> str:
    return f"{place.node.op_type} node {place.node.name!r}" if place.op else repr(place.value.name)


def _end(analysis: Analysis, place: Place) -> Place:
    return follow(analysis, place)[-1]


def _whole(analysis: Analysis, part: Part, axes: Axes) -> Part:
    place = earliest_whole(analysis, follow(analysis, part.place), (axes.b, axes.t, part.channel))
    if place is None:
        raise Miss("the latents or the shared keys do not have a row for each key of each request", STAYS)
    return Part(place, part.channel)


def _as_one(analysis: Analysis, parts: list[Part], axes: Axes) -> list[Part] | None:
    """The one tensor that holds all parts side by side, if there is one."""
    channel = expr.index("c", sum(extent(part.channel) for part in parts))
    joined = _end(analysis, parts[0].place).where(parts[0].channel, channel)
    start: Dim = 0
    for part in parts:
        if joined.where(channel, start + part.channel) != _end(analysis, part.place):
            return None
        start = start + extent(part.channel)
    return [Part(joined, channel)] if earliest_whole(analysis, [joined], (axes.b, axes.t, channel)) else None
