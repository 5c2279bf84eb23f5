"""Keys and values that are projected from one latent cache: `q (c Wk) = (q Wk') c`, and `p (c Wv) = (p c) Wv`.

With the projections absorbed into the query and the output, all heads share one row for each token, as key and as
value: the latent, followed by the key channels that they already share.
"""

from __future__ import annotations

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
    projected: Span  # the channels of a key that `to_keys` makes
    shared: tuple[Span, ...]  # the others, in the order of the rows
    to_keys: Projection
    to_values: Projection

    @property
    def size(self) -> Dim:
        return extent(self.to_values.channel)

    def query(self, build: Builder, query: ir.Value, dtype: ir.DataType) -> ir.Value:
        """From the original's `[batch, sequence, heads, size]`, the one that meets the shared rows."""
        spans = (self.projected, *self.shared)
        first, *others = (build.slice(query, 3, span.start, span.start + span.size) for span in spans)
        absorbed = times_by_head(build, first, self.to_keys.by_head(build, transposed=True))
        return build.concat([build.cast(part, dtype) for part in (absorbed, *others)], 3)

    def output(self, build: Builder, mixed: ir.Value) -> ir.Value:
        """From each head's weighted sum of the shared rows, the original's `[batch, sequence, heads, size]`."""
        return times_by_head(build, build.slice(mixed, 3, 0, self.size), self.to_values.by_head(build))


def find_latent(analysis: Analysis, core: Core) -> Latent:
    """Raises `Miss` with the reason why the heads have to stay expanded."""
    axes = core.axes
    if core.past or axes.lengths.keys == axes.lengths.sequence:
        raise Miss("no latent is cached", STAYS)
    values = follow(analysis, core.value)[-1]
    to_values = find_projection(analysis, values, axes.h, core.channel)
    if to_values is None:
        raise Miss(f"the values come from {_origin(values)}, not from a plain MatMul with a weight", STAYS)
    latent = Part(to_values.source, to_values.channel)
    parts = [latent]
    projected = []
    shared = []
    factors = set()
    for span in spans_of(analysis, core.key, axes.d):
        place, d = span.of(core.key, axes.d, "e")
        end = follow(analysis, place, ASSEMBLED)[-1]
        factors.add(end.factor)
        to_keys = find_projection(analysis, end, axes.h, d)
        if to_keys and _end(analysis, to_keys.source) == _end(analysis, latent.place):
            projected.append((span, to_keys))
        elif expr.mentions(end.at, axes.h):
            raise Miss(f"each head has key channels of its own from {_origin(end)}", STAYS)
        else:
            shared.append(span)
            parts.append(Part(replace(end, factor=1.0), d))
    if len(projected) != 1:
        raise Miss("the keys are not one projection of the latent that the values come from", STAYS)
    if len(factors) != 1:
        raise Miss("the parts of a key are scaled differently", STAYS)
    ((span, to_keys),) = projected
    stored = _as_one(analysis, parts, axes) or [_whole(analysis, part, axes) for part in parts]
    return Latent(tuple(stored), factors.pop(), span, tuple(shared), to_keys, to_values)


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
