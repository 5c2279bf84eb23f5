"""The prefill route on the tensor cores of compute capability 8.0 and up."""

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


def lower(call: AttentionCall) -> None:
    geometry = call.geometry
    call.add_rotate_and_append()
    kernel = call.attention_kernel(
        FlashPrefillOptions(geometry=geometry, has_bias=call.has_bias, has_sink=call.has_sink),
        groups=call.batch * geometry.heads * expr.ceil_div(call.sequence, tiling.FLASH_QUERIES),
        threads=_THREADS,
        functions=call.common_functions,
        arrays={
            "keys": Array(call.cache.keys.buffer),
            "values": Array(call.cache.values.buffer),
            "queries": Array(call.queries),
            "out": Array(call.out, written=True),
        },
        shared_bytes=tiling.flash_shared_bytes(geometry),
    )
    call.program.steps.append(kernel)
