"""Where keys and values come from: how many heads share them, and how the cache grows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Core
from passes.attention.latent import Latent, Part
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, group_size, input_of
from passes.builder import INT64, Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis
from runtime.graph.walk import ancestors, operands

_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")
_PRODUCTS = ("MatMul", "MatMulNBits", "MatMulInteger", "Einsum", "Gemm")


@dataclass(frozen=True)
class Stream:
    """Keys, values, or a part of a latent's row. `new` is indexed by `(b, kv, s, channel)`.

    `past` is `[batch, kv_heads, length, size]`. `present`, indexed by `(b, kv, t, channel)`, is the updated cache.
    """

    channel: Dim
    new: Place
    past: ir.Value | None = None
    present: Place | None = None
    past_source: ir.Value | None = None
    slots: ir.Value | None = None  # of a static cache: where the new tokens go, `[batch or 1, sequence or 1]`


@dataclass(frozen=True)
class Cache:
    """`streams` are the keys and the values. Those of a latent cache lie side by side, and then serve as both."""

    kind: str  # growing, static, none, or outside (the graph keeps the cache, and the node is handed slices of it)
    kv: Dim  # the index variable of key heads
    streams: tuple[Stream, ...]
    key_factor: float
    is_latent: bool = False

    @property
    def kv_heads(self) -> int:
        return expr.fixed([extent(self.kv)])[0]

    @property
    def slots(self) -> ir.Value | None:
        return self.streams[0].slots

    @property
    def keys(self) -> tuple[Stream, ...]:
        return self.streams if self.is_latent else self.streams[:1]

    @property
    def values(self) -> tuple[Stream, ...]:
        return self.streams if self.is_latent else self.streams[1:]

    @property
    def names(self) -> list[str]:
        return ["latent", *["shared key"] * (len(self.streams) - 1)] if self.is_latent else ["key", "value"]


def find_cache(build: Builder, core: Core) -> Cache:
    analysis = build.analysis
    axes = core.axes
    chains = [follow(analysis, core.key, MOVES if core.past else SCALED), follow(analysis, core.value)]
    if any(expr.mentions(chain[0].at, axes.s) for chain in chains) and not core.past:
        raise Miss("each query has keys of its own", STAYS)
    group = group_size(axes.h, *(chain[0 if core.past else -1] for chain in chains))
    kv = expr.index("kv", axes.heads // group)
    chains = [[place.where(axes.h, kv * group) for place in chain] for chain in chains]
    channels = (axes.d, core.channel)
    if past := core.past:
        pairs = ((past.key, past.present_key), (past.value, past.present_value))
        streams = tuple(
            Stream(d, chain[0], old, Place(new, (axes.b, kv, axes.t, d)) if new else None, old)
            for chain, d, (old, new) in zip(chains, channels, pairs, strict=True)
        )
        return Cache("growing", kv, streams, 1.0)
    key, value = (
        earliest_whole(analysis, chain, (axes.b, kv, axes.t, d)) for chain, d in zip(chains, channels, strict=True)
    )
    if key is None or value is None:
        raise Miss("keys or values are shared across the batch, or not laid out by head", "export with a plain cache")
    parts = [Part(replace(key, factor=1.0), axes.d), Part(value, core.channel)]
    kind, streams = _updates(build, parts, axes, kv)
    return Cache(kind, kv, streams, key.factor)


def latent_cache(build: Builder, latent: Latent, axes: Axes) -> Cache:
    kind, streams = _updates(build, latent.parts, axes, 0)
    return Cache(kind, 0, streams, latent.key_factor, is_latent=True)


def keep_outside(build: Builder, cache: Cache, axes: Axes) -> Cache:
    """The same attention with the graph's own cache update left in place."""
    if cache.kind == "static" and not _ends_with_new_tokens(axes):
        raise Miss("the attention's other inputs are computed from the static cache that it would update", STAYS)
    parts = [Part(stream.present or stream.new, stream.channel) for stream in cache.streams]
    return replace(cache, kind="outside", streams=tuple(_sliced(build, part, axes, cache.kv) for part in parts))


def is_projected(build: Builder, core: Core) -> bool:
    """Whether the values of earlier tokens are multiplied by a matrix on their way from the cache."""
    lengths = core.axes.lengths
    has_past = core.past is None and lengths.keys != lengths.sequence
    return has_past and _nearest(build, core.value, core.axes, _PRODUCTS) is not None


def is_cross_attention(build: Builder, core: Core) -> bool:
    """Whether the keys are another sequence's, and not the queries' own tokens after a past."""
    axes = core.axes
    lengths = axes.lengths
    if lengths.keys == lengths.sequence:
        return False
    places = (core.key, core.value)
    if any(_nearest(build, place, axes, _SCATTERS) for place in places):
        return False
    if not _ends_with_new_tokens(axes):
        return True
    grows_with_queries = not expr.symbols(lengths.keys).isdisjoint(expr.symbols(lengths.sequence))
    return not grows_with_queries and not any(_nearest(build, place, axes, ("Concat",)) for place in places)


def _updates(build: Builder, parts: Sequence[Part], axes: Axes, kv: Dim) -> tuple[str, tuple[Stream, ...]]:
    """The kind of cache that the parts are, and how each is updated."""
    if axes.lengths.keys == axes.lengths.sequence:
        return "none", tuple(Stream(part.channel, part.place.where(axes.t, axes.s)) for part in parts)
    for kind, read in (("growing", _appended), ("static", _scattered)):
        streams = tuple(filter(None, (read(build, part, axes, kv) for part in parts)))
        if len(streams) == len(parts) and all(stream.slots is streams[0].slots for stream in streams):
            return kind, streams
    if not _ends_with_new_tokens(axes) and (miss := _static_obstacle(build, [parts[0], parts[-1]], axes, kv)):
        raise miss
    return "outside", tuple(_sliced(build, part, axes, kv) for part in parts)


def _stream(build: Builder, part: Part, axes: Axes, kv: Dim, length: Dim, new: Place) -> Stream | None:
    """The node that makes `part` updates its first input, which holds `length` tokens, with `new`."""
    place = part.place
    old = expr.index("p", length)
    layout = (axes.b, kv, old, part.channel)
    chain = follow(build.analysis, replace(place.where(axes.t, old), value=input_of(place.node, 0)))
    source = earliest_whole(build.analysis, [p for p in chain if _dtype(build, p) == _dtype(build, place)], layout)
    past = source and gather_axes(build, source, [[axis] for axis in layout])
    return Stream(part.channel, new, past, place, source.value) if source and past else None


def _dtype(build: Builder, place: Place) -> ir.DataType | None:
    return build.facts[place.value].dtype


def _appended(build: Builder, part: Part, axes: Axes, kv: Dim) -> Stream | None:
    place = part.place
    if place.op != "Concat" or len(place.node.inputs) != 2:
        return None
    op = build.analysis.op(place.node)
    axis = op.axis(op.attr("axis"))
    if place.at[axis] != axes.t or op.shape(1)[axis] != axes.lengths.sequence:
        return None
    return _stream(
        build, part, axes, kv, op.shape(0)[axis], Place(input_of(place.node, 1), with_axis(place.at, axis, axes.s))
    )


def _scattered(build: Builder, part: Part, axes: Axes, kv: Dim) -> Stream | None:
    place = part.place
    if place.op not in _SCATTERS:
        return None
    node = place.node
    op = build.analysis.op(node)
    axis = op.axis(op.attr("axis", -2 if place.op == "TensorScatter" else 0))
    at = with_axis(place.at, axis, axes.s)
    updates = 1 if place.op == "TensorScatter" else 2
    if place.at[axis] != axes.t or op.shape(updates) != with_axis(op.shape(), axis, axes.lengths.sequence):
        return None
    if op.attr("reduction", "none") != "none" or op.attr("mode", "linear") != "linear":
        return None
    if place.op == "ScatterND" and op.shape(1) != (axes.lengths.sequence, 1):
        return None
    if place.op == "TensorScatter":
        if place.at[0] != axes.b:
            return None
        slots = Place(input_of(node, 2), (axes.b,)) if op.has(2) else Place(build.constant([0]), (0,))
    else:
        slots = Place(input_of(node, 1), (axes.s, 0) if place.op == "ScatterND" else at)
    found = (gather_axes(build, p, [[axes.b], [axes.s]]) for p in reversed(follow(build.analysis, slots)))
    written = next((value for value in found if value is not None), None)
    if written is None or (place.op != "TensorScatter" and build.analysis.shape(written)[1] != axes.lengths.sequence):
        return None
    stream = _stream(build, part, axes, kv, axes.lengths.keys, Place(input_of(node, updates), at))
    return stream and replace(stream, slots=build.cast(written, INT64))


def _ends_with_new_tokens(axes: Axes) -> bool:
    """Whether there are always enough keys for the last ones to stand for the queries' own tokens."""
    return expr.nonnegative(axes.lengths.keys - axes.lengths.sequence)


def _static_obstacle(build: Builder, parts: Sequence[Part], axes: Axes, kv: Dim) -> Miss | None:
    """Why the op cannot update the static cache from which the keys and values come, if they come from one."""
    writes = [_nearest(build, part.place, axes, _SCATTERS) for part in parts]
    for name, part, write in zip(("keys", "values"), parts, writes, strict=True):
        place = part.place
        if write is None or _scattered(build, part, axes, kv):
            continue
        if write is place.node:
            return Miss(f"{_named(write)} writes the {name} to a static cache in a way that the op cannot", STAYS)
        reason = f"the {name} pass through {_named(place.node)} after {_named(write)} writes them to a static cache"
        return Miss(reason, f"change the {name} before they are written to the cache")
    first, second = writes
    if first and second:
        return Miss(f"{_named(first)} and {_named(second)} may write keys and values to different slots", STAYS)
    if write := first or second:
        return Miss(f"{_named(write)} writes a static cache for only one of the keys and the values", STAYS)
    return None


def _nearest(build: Builder, place: Place, axes: Axes, op_types: Collection[str]) -> ir.Node | None:
    """The nearest such op that leads to `place` through tensors with an axis for the keys."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        inputs = operands(node) if node else []
        return [each for each in inputs if axes.lengths.keys in (build.facts[each].shape or ())]

    producers = (value.producer() for value in ancestors(place.value, sources))
    return next((node for node in producers if node and node.op_type in op_types), None)


def _named(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name!r}"


def _sliced(build: Builder, part: Part, axes: Axes, kv: Dim) -> Stream:
    past = axes.lengths.keys - axes.lengths.sequence
    whole = gather_axes(build, part.place, [[axes.b], [kv], [axes.t], [part.channel]])
    if whole is None or not _ends_with_new_tokens(axes):
        raise Miss("the keys are not the queries' own tokens after a past", STAYS)
    new = Place(build.slice(whole, 2, past, axes.lengths.keys), (axes.b, kv, axes.s, part.channel))
    return Stream(part.channel, new, build.slice(whole, 2, 0, past), past_source=part.place.value)
