"""Write a recognised attention as one GroupQueryAttention node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import onnx_ir as ir

from passes.attention.cache import Cache, Stream
from passes.attention.core import Axes
from passes.attention.latent import Latent
from passes.attention.mask import Mask
from passes.attention.mask_claims import Padding
from passes.axes import Place, extent, gather_axes
from passes.builder import Builder, by_slot
from passes.probing import Lengths
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.ops.gqa import OP_TYPE, Geometry, Slot

_INT32 = ir.DataType.INT32


@dataclass(frozen=True)
class Attention:
    """Everything that the node needs. The tables are `[batch or 1, sequence, pairs]`."""

    axes: Axes
    geometry: Geometry
    query: Place
    cache: Cache
    mask: Mask
    output: Place
    channel: Dim  # the index variable of the output's channels
    sink: ir.Value | None
    latent: Latent | None = None
    tables: tuple[ir.Value, ir.Value] | None = None
    rotary_outside: str | None = None  # why a rotary embedding stays outside the node
    expanded_because: str | None = None  # why a cached latent is projected to heads in every call


class Result(NamedTuple):
    """`value`, stored in the order of `layout`, stands in for `place`."""

    place: Place
    value: ir.Value
    layout: tuple[Dim, ...]


def node_appends(cache: Cache, head_size: int) -> bool:
    """Whether the node's own caches are the graph's. Growing ones that it takes joined or padded are not."""
    is_as_stored = not cache.is_latent and all(extent(stream.channel) == head_size for stream in cache.streams)
    return cache.kind == "static" or (cache.kind == "growing" and is_as_stored)


def emit(build: Builder, attention: Attention) -> ir.Node:
    axes = attention.axes
    geometry = attention.geometry
    cache = attention.cache
    batch = axes.lengths.batch
    sequence = axes.lengths.sequence
    keys = axes.lengths.keys
    inputs: dict[Slot, ir.Value | None] = {Slot.SINK: attention.sink and build.cast(attention.sink, geometry.dtype)}
    inputs[Slot.QUERY] = _query(build, attention)
    inputs[Slot.KEY] = _new_rows(build, attention, cache.keys)
    inputs[Slot.VALUE] = _new_rows(build, attention, cache.values)

    last = build.vector([keys - 1])
    if cache.slots is not None:
        first = build.slice(cache.slots, 1, 0, 1)
        last = build.op("Add", build.reshape(first, build.analysis.shape(first)[:1]), build.vector([sequence - 1]))
    inputs[Slot.SEQLENS_K] = build.expand(build.cast(last, _INT32), [batch])
    inputs[Slot.TOTAL] = build.cast(build.scalar(keys), _INT32)
    if geometry.causal:
        # query_seqlens makes onnxruntime take batched chunks and read every position id. It needs a past, if empty.
        inputs[Slot.QUERY_SEQLENS] = build.expand(build.cast(build.vector([sequence]), _INT32), [batch])
        inputs[Slot.PAST_KEY] = _past_rows(build, attention, cache.keys)
        inputs[Slot.PAST_VALUE] = _past_rows(build, attention, cache.values)
    if attention.tables is not None:
        inputs |= _rotary_inputs(build, attention, attention.tables)
    inputs[Slot.BIAS] = score_bias(build, attention.mask, axes.lengths, geometry.dtype)

    attributes: dict[str, float] = {
        "num_heads": geometry.heads,
        "kv_num_heads": geometry.kv_heads,
        "scale": geometry.scale,
    }
    optional = {
        "local_window_size": geometry.window,
        "softcap": geometry.softcap,
        "do_rotary": int(bool(geometry.rotary)),
        "rotary_interleaved": int(geometry.interleaved),
    }
    attributes |= {name: value for name, value in optional.items() if value}
    if not geometry.causal:
        attributes["causal"] = 0
    return build.node(OP_TYPE, by_slot(inputs), domain=MICROSOFT, outputs=3, **attributes)


def results(build: Builder, attention: Attention, node: ir.Node) -> list[Result]:
    """The attention's output, and then the caches that the graph no longer updates itself."""
    axes = attention.axes
    cache = attention.cache
    size = attention.geometry.head_size
    output = node.outputs[0]
    if attention.latent or extent(attention.channel) != size:
        heads = build.reshape(output, (axes.lengths.batch, axes.lengths.sequence, axes.heads, size))
        if attention.latent:
            output = attention.latent.output(build, heads)
        else:
            output = build.slice(heads, 3, 0, extent(attention.channel))
    found = [Result(attention.output, output, (axes.b, axes.s, axes.h, attention.channel))]
    sides = [cache.streams] if cache.is_latent else [cache.keys, cache.values]
    for streams, present in zip(sides, node.outputs[1:], strict=False):
        end: Dim = 0
        for stream in streams:
            start = end
            end = start + extent(stream.channel)
            layout = (axes.b, cache.kv, axes.t, stream.channel)
            if stream.present and node_appends(cache, size):
                found.append(Result(stream.present, build.slice(present, 3, start, end), layout))
            elif stream.present and stream.past and stream.present.op != "Concat":  # the old op appended by itself
                new = _gathered(build, stream.new, [[axes.b], [cache.kv], [axes.s], [stream.channel]])
                new = build.cast(new, build.facts[stream.past].dtype or attention.geometry.dtype)
                found.append(Result(stream.present, build.concat([stream.past, new], 2), layout))
    return found


def _gathered(build: Builder, place: Place, layout: list[list[Dim]]) -> ir.Value:
    value = gather_axes(build, place, layout)
    assert value is not None
    return value


def _packed(build: Builder, attention: Attention, parts: Sequence[ir.Value]) -> ir.Value:
    """Parts of `[batch, sequence, heads, channels]` as the node's `[batch, sequence, heads * head size]`."""
    rows = _side_by_side(build, attention.geometry, parts)
    batch, sequence, heads, size = build.analysis.shape(rows)
    return build.reshape(rows, (batch, sequence, heads * size))


def _side_by_side(build: Builder, geometry: Geometry, parts: Sequence[ir.Value]) -> ir.Value:
    return build.widen(build.concat([build.cast(part, geometry.dtype) for part in parts], 3), geometry.head_size)


def _query(build: Builder, attention: Attention) -> ir.Value:
    axes = attention.axes
    dtype = attention.geometry.dtype
    if attention.latent is None and extent(axes.d) == attention.geometry.head_size:
        return build.cast(_gathered(build, attention.query, [[axes.b], [axes.s], [axes.h, axes.d]]), dtype)
    query = _gathered(build, attention.query, [[axes.b], [axes.s], [axes.h], [axes.d]])
    return _packed(build, attention, [attention.latent.query(build, query, dtype) if attention.latent else query])


def _new_rows(build: Builder, attention: Attention, streams: Sequence[Stream]) -> ir.Value:
    axes = attention.axes
    kv = attention.cache.kv
    first = streams[0]
    if extent(first.channel) == attention.geometry.head_size:
        rows = _gathered(build, first.new, [[axes.b], [axes.s], [kv, first.channel]])
        return build.cast(rows, attention.geometry.dtype)
    parts = [_gathered(build, stream.new, [[axes.b], [axes.s], [kv], [stream.channel]]) for stream in streams]
    return _packed(build, attention, parts)


def _past_rows(build: Builder, attention: Attention, streams: Sequence[Stream]) -> ir.Value:
    geometry = attention.geometry
    if pasts := [stream.past for stream in streams if stream.past]:
        return _side_by_side(build, geometry, pasts)
    empty = (attention.axes.lengths.batch, geometry.kv_heads, 0, geometry.head_size)
    return build.expand(build.constant(0, geometry.dtype), empty)


def _rotary_inputs(build: Builder, attention: Attention, tables: tuple[ir.Value, ir.Value]) -> dict[Slot, ir.Value]:
    """Row `spare + b * sequence + s` serves token `(b, s)`. onnxruntime wants at least as many rows as keys.

    The spare rows come first, so that onnxruntime refuses positions that are fed for too few tokens.
    """
    lengths = attention.axes.lengths
    inputs = {}
    requests, sequence, pairs = build.analysis.dims.broadcast(*map(build.analysis.shape, tables))
    spare = lengths.keys if attention.cache.kind == "static" else lengths.keys - sequence
    for slot, table in zip((Slot.COS, Slot.SIN), tables, strict=True):
        rows = build.reshape(build.expand(table, (requests, sequence, pairs)), (requests * sequence, pairs))
        rows = build.cast(rows, attention.geometry.dtype)
        inputs[slot] = rows if spare == 0 else build.op("Pad", rows, build.vector([spare, 0, 0, 0]))
    counting = build.op("Range", build.scalar(spare), build.scalar(spare + requests * sequence), build.constant(1))
    inputs[Slot.POSITIONS] = build.expand(build.reshape(counting, (requests, sequence)), (lengths.batch, sequence))
    return inputs


def score_bias(build: Builder, mask: Mask, lengths: Lengths, dtype: ir.DataType) -> ir.Value | None:
    """What is left of a mask, as `[batch or 1, heads or 1, queries, keys]`."""
    if mask.padding is not None:
        by_key = _padding_bias(build, mask.padding, lengths, dtype)
        requests, length = build.analysis.shape(by_key)
        bias = build.reshape(by_key, (requests, 1, 1, length))
    elif mask.bias is not None and mask.may_hide_all:
        bias = build.cast(mask.bias, dtype)
    elif mask.bias is not None:
        # Under -inf a padding row would be NaN, which the next layer's keys would carry into the real rows.
        finite = build.op("Max", mask.bias, build.constant(_lowest(dtype), ir.DataType.FLOAT))
        bias = build.cast(finite, dtype)
    else:
        return None
    return build.expand(bias, (*build.analysis.shape(bias)[:2], lengths.sequence, lengths.keys))


def _lowest(dtype: ir.DataType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy()).min)


def _marks(build: Builder, padding: Padding, lengths: Lengths) -> ir.Value:
    """The padding mask as `[batch or 1, keys]`."""
    marks = padding.mask
    if build.analysis.shape(marks)[0] != 1:
        marks = build.slice(marks, 0, 0, lengths.batch)
    if padding.beyond is not None:
        assert padding.mask.dtype is not None
        mark = build.constant(padding.beyond, padding.mask.dtype)
        marks = build.concat([marks, build.expand(mark, (build.analysis.shape(marks)[0], lengths.keys))], 1)
    return build.slice(marks, 1, 0, lengths.keys)


def _padding_bias(build: Builder, padding: Padding, lengths: Lengths, dtype: ir.DataType) -> ir.Value:
    """0 for each real key, and the lowest number for padding."""
    marks = _marks(build, padding, lengths)
    lowest = _lowest(dtype)
    if padding.marks == "nonzero":
        is_real = build.cast(marks, ir.DataType.BOOL)
    else:
        assert padding.mask.dtype is not None
        is_real = build.op("Equal", marks, build.constant(1, padding.mask.dtype))
    if padding.marks != "binary":
        return build.op("Where", is_real, build.constant(0, dtype), build.constant(lowest, dtype))
    # Any mark but 0 and 1 gives an index that is out of range, which makes onnxruntime refuse the call.
    otherwise = build.op("Where", build.cast(marks, ir.DataType.BOOL), build.constant(2), build.constant(0))
    return build.op(
        "Gather", build.constant([lowest, 0], dtype), build.op("Where", is_real, build.constant(1), otherwise)
    )
