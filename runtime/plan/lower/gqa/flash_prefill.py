"""The prefill routes on the tensor cores of compute capability 8.0 and up."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.ops.gqa import tiling
from runtime.plan.ir.kernel import Array
from runtime.plan.lower.gqa.call import AttentionCall
from runtime.plan.lower.gqa.options import AttentionOptions

_THREADS = 128  # a warp for every 16 queries


@dataclass(frozen=True, kw_only=True)
class FlashPrefillOptions(AttentionOptions):
    template = "cuda/flash_prefill.cu"

    resident_tiles: int  # of 64 keys, that shared memory holds at once; or 0 if they pass through it
    bias_is_per_key: bool


def lower_short(call: AttentionCall) -> None:
    """An encoder's few keys are all loaded at once, as the time goes into waiting for them."""
    tiles = -(-call.program.bound(call.lengths.max_keys) // tiling.FLASH_QUERIES)
    fits = tiles <= tiling.SHORT_TILES and not call.cache.is_paged
    lower(call, resident_tiles=tiles if fits else 0)


def lower(call: AttentionCall, resident_tiles: int = 0) -> None:
    geometry = call.geometry
    call.add_rotate_and_append()
    options = FlashPrefillOptions(
        geometry=geometry,
        has_bias=call.has_bias,
        has_sink=call.has_sink,
        resident_tiles=resident_tiles,
        bias_is_per_key=call.has_bias and call.bias_is_per_key,
    )
    kernel = call.attention_kernel(
        options,
        groups=call.batch * geometry.heads * expr.ceil_div(call.sequence, tiling.FLASH_QUERIES),
        threads=_THREADS,
        functions=call.common_functions,
        arrays={
            "keys": Array(call.cache.keys.buffer),
            "values": Array(call.cache.values.buffer),
            "queries": Array(call.queries),
            "out": Array(call.out, written=True),
        },
        shared_bytes=tiling.flash_shared_bytes(geometry, resident_tiles or 1),
    )
    call.program.steps.append(kernel)
