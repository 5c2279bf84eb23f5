"""The lowering of each route of GroupQueryAttention, by backend and name."""

from __future__ import annotations

from functools import partial

from runtime.ops import latent
from runtime.plan.lower.gqa import flash_prefill, hopper_prefill, in_place, portable_decode, split_decode, tiled_prefill
from runtime.plan.lower.gqa.call import RouteLowering

ROUTE_LOWERINGS: dict[tuple[str, str], RouteLowering] = {
    **{(each.backend, each.route): partial(in_place.lower_latent, each) for each in latent.KERNELS},
    ("cuda", "in_place_decode"): in_place.lower_decode,
    ("webgpu", "in_place_decode"): in_place.lower_decode,
    ("cuda", "split_decode"): split_decode.lower,
    ("cuda", "generic_decode"): portable_decode.lower,
    ("cuda", "split_verify"): split_decode.lower_verify,
    ("cuda", "hopper_prefill"): hopper_prefill.lower,
    ("cuda", "flash_prefill"): flash_prefill.lower,
    ("cuda", "generic"): tiled_prefill.lower,
    ("webgpu", "split_decode"): portable_decode.lower,
    ("webgpu", "split_verify"): portable_decode.lower_verify,
    ("webgpu", "tiled_prefill"): tiled_prefill.lower,
}
