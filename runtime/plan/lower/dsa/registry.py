"""The lowering of each route of DynamicSparseAttention, by backend and route name."""

from __future__ import annotations

from collections.abc import Callable

from runtime.ops.latent import KERNELS
from runtime.plan.lower.dsa import latent, portable, tensor_cores
from runtime.plan.lower.dsa.attention import SparseAttention
from runtime.plan.lower.dsa.kv_cache import KvCache

# A lowering adds its route's launches, and returns the KV cache with the new tokens that are to be appended to it.
ROUTE_LOWERINGS: dict[tuple[str, str], Callable[[SparseAttention], KvCache]] = {
    **{(each.backend, each.route): latent.lower for each in KERNELS},
    ("cuda", "split_decode"): tensor_cores.lower,
    ("cuda", "split_verify"): tensor_cores.lower,
    ("cuda", "grouped_prefill"): tensor_cores.lower,
    ("cuda", "generic"): portable.lower,
    ("webgpu", "split_decode"): portable.lower,
    ("webgpu", "split_verify"): portable.lower,
    ("webgpu", "grouped_prefill"): portable.lower,
}
