"""Write a recognised attention as one GroupQueryAttention node."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import onnx_ir as ir

from passes.attention.cache import Cache
from passes.attention.core import Axes
from passes.attention.mask import Mask
from passes.attention.mask_claims import Padding
from passes.axes import Place, gather_axes
from passes.builder import Builder, by_slot
from passes.probing import Lengths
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
    tables: tuple[ir.Value, ir.Value] | None
    sink: ir.Value | None
    rotary_outside: str | None = None  # why a rotary embedding stays outside the node


def emit(build: Builder, attention: Attention) -> ir.Node:
    axes = attention.axes
    geometry = attention.geometry
    cache = attention.cache
    batch = axes.lengths.batch
    sequence = axes.lengths.sequence
    keys = axes.lengths.keys
    inputs: dict[Slot, ir.Value | None] = {Slot.SINK: attention.sink and build.cast(attention.sink, geometry.dtype)}
    for slot, place, head in (
        (Slot.QUERY, attention.query, axes.h),
        (Slot.KEY, cache.key.new, cache.kv),
        (Slot.VALUE, cache.value.new, cache.kv),
    ):
        value = gather_axes(build, place, [[axes.b], [axes.s], [head, axes.d]])
        assert value is not None
        inputs[slot] = build.cast(value, geometry.dtype)

    last = build.vector([keys - 1])
    if cache.key.slots is not None:
        first = build.slice(cache.key.slots, 1, 0, 1)
        last = build.op("Add", build.reshape(first, build.analysis.shape(first)[:1]), build.vector([sequence - 1]))
    inputs[Slot.SEQLENS_K] = build.expand(build.cast(last, _INT32), [batch])
    inputs[Slot.TOTAL] = build.cast(build.scalar(keys), _INT32)
    if geometry.causal:
        # query_seqlens makes onnxruntime take batched chunks and read every position id. It needs a past, if empty.
        inputs[Slot.QUERY_SEQLENS] = build.expand(build.cast(build.vector([sequence]), _INT32), [batch])
        for slot, stream in ((Slot.PAST_KEY, cache.key), (Slot.PAST_VALUE, cache.value)):
            empty = (batch, geometry.kv_heads, 0, geometry.head_size)
            past = stream.past or build.expand(build.constant(0, geometry.dtype), empty)
            inputs[slot] = build.cast(past, geometry.dtype)
    if attention.tables is not None:
        inputs |= _rotary_inputs(build, attention, attention.tables)
    inputs[Slot.BIAS] = _bias(build, attention)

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


def _bias(build: Builder, attention: Attention) -> ir.Value | None:
    mask = attention.mask
    lengths = attention.axes.lengths
    dtype = attention.geometry.dtype
    if mask.padding is not None:
        by_key = _padding_bias(build, mask.padding, lengths, dtype)
        requests, length = build.analysis.shape(by_key)
        bias = build.reshape(by_key, (requests, 1, 1, length))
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
