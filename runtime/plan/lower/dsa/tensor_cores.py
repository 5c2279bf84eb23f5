"""The CUDA routes that run on tensor cores, with the kernel sparse_attention.cu."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.ops.dsa import Geometry, routes
from runtime.plan.ir.kernel import Array, Kernel
from runtime.plan.ir.options import Options
from runtime.plan.lower.dsa import one_launch
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.kv_cache import KvCache

_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class SparseAttentionOptions(Options):
    template = "cuda/sparse_attention.cu"

    geometry: Geometry
    splits: int  # the blocks that share a token's candidates
    has_sink: bool  # whether the softmax has the extra logit `sink(h)`
    values_are_keys: bool

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    @property
    def heads_per_block(self) -> int:
        return routes.tensor_core_heads(self.geometry)

    @property
    def element_type(self) -> str:
        return "f16" if self.geometry.dtype == ir.DataType.FLOAT16 else "bf16"


def lower(attention: SparseAttention) -> KvCache:
    """Attention after a launch that has validated the call and stored the new tokens, unless one launch can do all."""
    if one_launch.applies(attention):
        return one_launch.lower(attention)
    call = attention.call
    cache = KvCache(call, attention.prepare())
    functions = attention.candidate_functions()
    arrays = {"prepared": Array(cache.new_tokens.buffer)}
    if not attention.is_split:
        functions |= attention.sink_functions(cache.new_tokens)
        arrays["out"] = Array(attention.out, written=True)
    options = SparseAttentionOptions(
        geometry=call.geometry,
        splits=attention.splits,
        has_sink=attention.has_sink,
        values_are_keys=cache.values_are_keys(),
    )
    kernel = Kernel(
        label=attention.label,
        options=options,
        groups=attention.groups,
        threads=_THREADS,
        functions=functions,
        arrays=arrays,
        sizes={"BATCH": call.tokens},
        shared_bytes=routes.tensor_core_shared_bytes(call.geometry),
    )
    attention.launch(kernel, cache, cache.address_reader)
    return cache
