"""Where keys and values come from: how many heads share them, and how the cache grows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.attention.core import STAYS, Axes, Core
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, group_size, input_of
from passes.builder import INT64, Builder
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.views import with_axis
from runtime.graph.walk import ancestors, operands

_SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


@dataclass(frozen=True)
class Stream:
    """Keys or values. `new` is indexed by `(b, kv, s, d)`; `past` is `[batch, kv_heads, length, size]`.

    `present`, indexed by `(b, kv, t, d)`, is the tensor of the graph that the fused node's output stands in for.
    """

    new: Place
    past: ir.Value | None = None
    present: Place | None = None
    past_source: ir.Value | None = None
    slots: ir.Value | None = None  # of a static cache: where the new tokens go, `[batch or 1, sequence or 1]`


@dataclass(frozen=True)
class Cache:
    kind: str  # growing, static, none, or outside (the graph keeps the cache, and the node is handed slices of it)
    kv: Dim  # the index variable of key heads
    key: Stream
    value: Stream
    key_factor: float

    @property
    def kv_heads(self) -> int:
        return expr.fixed([extent(self.kv)])[0]


def find_cache(build: Builder, core: Core) -> Cache:
    analysis = build.analysis
    axes = core.axes
    chains = [follow(analysis, core.key, MOVES if core.past else SCALED), follow(analysis, core.value)]
    if any(expr.mentions(chain[0].at, axes.s) for chain in chains) and not core.past:
        raise Miss("each query has keys of its own", STAYS)
    group = group_size(axes.h, *(chain[0 if core.past else -1] for chain in chains))
    kv = expr.index("kv", axes.heads // group)
    chains = [[place.where(axes.h, kv * group) for place in chain] for chain in chains]
    whole = (axes.b, kv, axes.t, axes.d)
    if past := core.past:
        pairs = ((past.key, past.present_key), (past.value, past.present_value))
        key, value = (
            Stream(chain[0], old, Place(new, whole) if new else None, old)
            for chain, (old, new) in zip(chains, pairs, strict=True)
        )
        return Cache("growing", kv, key, value, 1.0)
    stored = [earliest_whole(analysis, chain, whole) for chain in chains]
    if stored[0] is None or stored[1] is None:
        raise Miss("keys or values are shared across the batch, or not laid out by head", "export with a plain cache")
    factor = stored[0].factor
    places = [replace(stored[0], factor=1.0), stored[1]]
    if axes.lengths.keys == axes.lengths.sequence:
        key, value = (Stream(place.where(axes.t, axes.s)) for place in places)
        return Cache("none", kv, key, value, factor)
    for kind, read in (("growing", _appended), ("static", _scattered)):
        first, second = (read(build, place, axes, kv) for place in places)
        if first and second and first.slots is second.slots:
            return Cache(kind, kv, first, second, factor)
    if not _ends_with_new_tokens(axes) and (miss := _static_obstacle(build, places, axes, kv)):
        raise miss
    key, value = (_sliced(build, place, axes, kv) for place in places)
    return Cache("outside", kv, key, value, factor)


def keep_outside(build: Builder, cache: Cache, axes: Axes) -> Cache:
    """The same attention with the graph's own cache update left in place."""
    if cache.kind == "static" and not _ends_with_new_tokens(axes):
        raise Miss("the attention's other inputs are computed from the static cache that it would update", STAYS)
    key, value = (_sliced(build, stream.present or stream.new, axes, cache.kv) for stream in (cache.key, cache.value))
    return replace(cache, kind="outside", key=key, value=value)


def _stream(build: Builder, place: Place, axes: Axes, kv: Dim, length: Dim, new: Place) -> Stream | None:
    """The node at `place` updates its first input, which holds `length` tokens, with `new`."""
    old = expr.index("p", length)
    layout = (axes.b, kv, old, axes.d)
    chain = follow(build.analysis, replace(place.where(axes.t, old), value=input_of(place.node, 0)))
    source = earliest_whole(build.analysis, [p for p in chain if _dtype(build, p) == _dtype(build, place)], layout)
    past = source and gather_axes(build, source, [[axis] for axis in layout])
    return Stream(new, past, place, source.value) if source and past else None


def _dtype(build: Builder, place: Place) -> ir.DataType | None:
    return build.facts[place.value].dtype


def _appended(build: Builder, place: Place, axes: Axes, kv: Dim) -> Stream | None:
    if place.op != "Concat" or len(place.node.inputs) != 2:
        return None
    op = build.analysis.op(place.node)
    axis = op.axis(op.attr("axis"))
    if place.at[axis] != axes.t or op.shape(1)[axis] != axes.lengths.sequence:
        return None
    return _stream(
        build, place, axes, kv, op.shape(0)[axis], Place(input_of(place.node, 1), with_axis(place.at, axis, axes.s))
    )


def _scattered(build: Builder, place: Place, axes: Axes, kv: Dim) -> Stream | None:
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
    stream = _stream(build, place, axes, kv, axes.lengths.keys, Place(input_of(node, updates), at))
    return stream and replace(stream, slots=build.cast(written, INT64))


def _ends_with_new_tokens(axes: Axes) -> bool:
    """Whether there are always enough keys for the last ones to stand for the queries' own tokens."""
    return expr.nonnegative(axes.lengths.keys - axes.lengths.sequence)


def _static_obstacle(build: Builder, places: list[Place], axes: Axes, kv: Dim) -> Miss | None:
    """Why the op cannot update the static cache from which the keys and values come, if they come from one."""
    writes = [_cache_write(build, place, axes) for place in places]
    for name, place, write in zip(("keys", "values"), places, writes, strict=True):
        if write is None or _scattered(build, place, axes, kv):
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


def _cache_write(build: Builder, place: Place, axes: Axes) -> ir.Node | None:
    """The nearest scatter that leads to `place` through tensors with an axis for the keys."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        inputs = operands(node) if node else []
        return [each for each in inputs if axes.lengths.keys in (build.facts[each].shape or ())]

    producers = (value.producer() for value in ancestors(place.value, sources))
    return next((node for node in producers if node and node.op_type in _SCATTERS), None)


def _named(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name!r}"


def _sliced(build: Builder, place: Place, axes: Axes, kv: Dim) -> Stream:
    past = axes.lengths.keys - axes.lengths.sequence
    whole = gather_axes(build, place, [[axes.b], [kv], [axes.t], [axes.d]])
    if whole is None or not _ends_with_new_tokens(axes):
        reason = "the keys are not the queries' own tokens after a past, as in cross-attention"
        raise Miss(reason, "none needed: GroupQueryAttention on onnxruntime is self-attention only")
    new = Place(build.slice(whole, 2, past, axes.lengths.keys), (axes.b, kv, axes.s, axes.d))
    return Stream(new, build.slice(whole, 2, 0, past), past_source=place.value)
