"""The prefill route of compute capability 9.0: a persistent kernel on warpgroup matmuls and the copy engine (TMA)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa import tiling
from runtime.plan.ir.kernel import Array
from runtime.plan.ir.scalar import Buffer, Unsupported
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.options import AttentionOptions

_THREADS = 384  # one producer warpgroup and two consumers
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True, kw_only=True)
class Softcap:
    """`limit * tanh(x / limit)`, computed as `limit - span / (exp2(x * exp2_scale) + 1)`."""

    exp2_scale: float
    limit: float
    span: float


@dataclass(frozen=True, kw_only=True)
class HopperPrefillOptions(AttentionOptions):
    """The kernel keeps its scores unscaled, so its constants are in the units of a plain dot product."""

    template = "cuda/hopper_prefill.cu"

    tile_keys: int
    stages: int  # the pairs of a key tile and a value tile in the ring buffer
    bias_is_per_key: bool  # it is the same for all queries, as a padding mask is, so tiles of zeros are cheap to skip

    @property
    def has_window(self) -> bool:
        return self.geometry.window is not None

    @property
    def exp2_scale(self) -> float:
        """Turns a dot product into the argument of a base-2 exponential."""
        return self.geometry.scale * _LOG2_E

    @property
    def inverse_scale(self) -> float:
        return 1 / self.geometry.scale

    @property
    def softcap(self) -> Softcap | None:
        cap = self.geometry.softcap
        scale = self.geometry.scale
        if not cap:
            return None
        return Softcap(exp2_scale=2 * _LOG2_E * scale / cap, limit=cap / scale, span=2 * cap / scale)


def _bias_is_per_key(call: AttentionCall) -> bool:
    b, h, s, t = (expr.index(name, extent) for name, extent in call.score_extents.items())
    return call.bias(b, h, s, t) is call.bias(b, h, 0, t)


def _first_row(call: AttentionCall, buffer: Buffer, row_length: int) -> Dim:
    """That of the request's own part of a buffer."""
    stacking = call.program.stacking
    row, remainder = expr.divide(stacking.start(buffer) if stacking else 0, row_length)
    if remainder != 0:
        raise Unsupported("the copy engine needs each request's part of a buffer to start with a whole row")
    return row


def lower(call: AttentionCall) -> None:
    geometry = call.geometry
    call.add_rotate_and_append()
    tiles = tiling.hopper_tiling(geometry)
    options = HopperPrefillOptions(
        geometry=geometry,
        has_bias=call.has_bias,
        has_sink=call.has_sink,
        tile_keys=tiles.tile_keys,
        stages=tiles.stages,
        bias_is_per_key=_bias_is_per_key(call),
    )
    work_items = call.batch * geometry.heads * expr.ceil_div(call.sequence, tiling.HOPPER_QUERIES)
    cache_tile = (geometry.head_size, tiles.tile_keys)
    query_tile = (geometry.heads * geometry.head_size, tiling.HOPPER_QUERIES)
    kernel = call.attention_kernel(
        options,
        groups=expr.minimum(work_items, call.program.target.multiprocessors),
        threads=_THREADS,
        functions=call.common_functions,
        arrays={
            "keys": Array(call.cache.keys.buffer, tile=cache_tile),
            "values": Array(call.cache.values.buffer, tile=cache_tile),
            "queries": Array(call.queries, tile=query_tile),
            "out": Array(call.out, written=True),
        },
        shared_bytes=tiling.hopper_shared_bytes(geometry),
    )
    first_rows = {
        "FIRST_KEY_ROW": _first_row(call, call.cache.keys.buffer, geometry.head_size),
        "FIRST_VALUE_ROW": _first_row(call, call.cache.values.buffer, geometry.head_size),
        "FIRST_QUERY_ROW": _first_row(call, call.queries, geometry.heads * geometry.head_size),
    }
    call.program.steps.append(replace(kernel, sizes={**kernel.sizes, **first_rows}))
