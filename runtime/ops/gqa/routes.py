"""The ways to run GroupQueryAttention, and the scratch memory of each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops import latent
from runtime.ops.gqa import tiling
from runtime.ops.gqa.geometry import Geometry
from runtime.ops.latent import LatentKernel
from runtime.ops.routing import Region, Route, Target

MAX_SPLITS = 64
WORKGROUP_BYTES = (16 << 10) - 16  # the rest is for `as_uniform`, in webgpu/frame.wgsl
_MIN_SPLIT_KEYS = 32
_MAX_PREFILL_SPLITS = 8
_MIN_PREFILL_SPLIT_KEYS = 512
_FLOAT = ir.DataType.FLOAT

# Names of regions.
NORMED_QUERY = "normed_query"
NORMED_KEY = "normed_key"
NORMED = (NORMED_QUERY, NORMED_KEY)
STAGED_KEYS = "staged_keys"
STAGED_VALUES = "staged_values"


def query_region(geometry: Geometry, batch: Dim, sequence: Dim) -> Region:
    """The rotated queries, which a kernel writes before the attention kernel runs."""
    return Region("query", geometry.dtype, batch * sequence * geometry.heads * geometry.head_size, "preparation")


def ticket_region(batch: Dim, kv_heads: int, group: int) -> Region:
    """Counters of finished splits, by which the last block knows that it is to merge them."""
    count = batch * kv_heads * tiling.max_head_tiles(group)
    return Region("tickets", ir.DataType.INT32, count, lifetime="persistent", zeroed=True)


@dataclass(frozen=True, kw_only=True)
class AttentionRoute(Route[Geometry]):
    # What the route needs besides the regions that `recipe` gives to all, from the batch and the sequence length.
    own_region: Callable[[Geometry, Dim, Dim], Region] | None = query_region
    # Given if the route splits the KV cache between blocks, whose partial results are then merged.
    decode_tiling: Callable[[Geometry, Target], tiling.DecodeTiling] | None = None
    splits_short_prompts: bool = False  # it does the same for a few new tokens, which would not occupy the device
    latent: LatentKernel | None = None


def _vector_load_obstacle(geometry: Geometry) -> str | None:
    """The CUDA kernels read the cache as it is stored, eight channels at a time."""
    if geometry.cache_bits:
        return "the cache is quantized"
    if geometry.head_size % 8 or geometry.head_size > 256:
        return f"head size {geometry.head_size} is not a multiple of 8 up to 256"
    return None


def _cuda_decode_obstacle(geometry: Geometry, target: Target) -> str | None:
    if target.architecture < 70:
        return "needs compute capability 7.0"
    if geometry.qk_output:
        return "qk_output needs the queries in memory"
    return _vector_load_obstacle(geometry)


def _portable_decode_obstacle(geometry: Geometry, _target: Target) -> str | None:
    if tiling.portable_decode_shared_bytes(geometry) > WORKGROUP_BYTES:
        return "a group's queries do not fit in 16 KiB of workgroup memory"
    return None


def _cuda_verify_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.head_size * geometry.dtype.bitwidth > 4096:
        return "the new tokens do not fit in shared memory"
    return _verify_obstacle(geometry) or _cuda_decode_obstacle(geometry, target)


def _portable_verify_obstacle(geometry: Geometry, target: Target) -> str | None:
    return _verify_obstacle(geometry) or _portable_decode_obstacle(geometry, target)


def _verify_obstacle(geometry: Geometry) -> str | None:
    return None if geometry.causal else "the attention is not causal"


def _flash_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if tiling.flash_shared_bytes(geometry) > target.shared_bytes:
        return "its tiles do not fit in shared memory"
    return _vector_load_obstacle(geometry)


def _hopper_obstacle(geometry: Geometry, target: Target) -> str | None:
    if reason := _flash_obstacle(geometry, target):
        return reason
    if target.architecture != 90:
        return "needs compute capability 9.0"
    if target.page_tokens and target.page_tokens % tiling.hopper_tiling(geometry).tile_keys:
        return "a page does not hold whole tiles of keys"
    if geometry.head_size % 64 == 0 and geometry.scale > 0:
        return None
    return "needs a head size that is a multiple of 64, and a positive scale"


def _in_place_obstacle(geometry: Geometry, target: Target) -> str | None:
    if not geometry.cache_outside:
        return "the node appends to the cache"
    return _portable_decode_obstacle(geometry, target)


def _in_place_decode(backend: str) -> AttentionRoute:
    return AttentionRoute(
        "in_place_decode",
        backend,
        _in_place_obstacle,
        max_rows=1,
        own_region=None,
        decode_tiling=tiling.portable_decode_tiling,
    )


ROUTES: tuple[AttentionRoute, ...] = (
    *(AttentionRoute(each.route, each.backend, each.obstacle, own_region=None, latent=each) for each in latent.KERNELS),
    _in_place_decode("cuda"),
    _in_place_decode("webgpu"),
    AttentionRoute(
        "split_decode",
        "cuda",
        _cuda_decode_obstacle,
        max_rows=1,
        own_region=lambda geometry, batch, _sequence: ticket_region(batch, geometry.kv_heads, geometry.group),
        decode_tiling=tiling.cuda_decode_tiling,
    ),
    AttentionRoute(
        "generic_decode", "cuda", _portable_decode_obstacle, max_rows=1, decode_tiling=tiling.portable_decode_tiling
    ),
    AttentionRoute(
        "split_verify",
        "cuda",
        _cuda_verify_obstacle,
        max_rows=tiling.VERIFY_TOKENS,
        own_region=lambda geometry, batch, _sequence: ticket_region(
            batch, geometry.kv_heads, geometry.group * tiling.VERIFY_TOKENS
        ),
        decode_tiling=tiling.cuda_verify_tiling,
    ),
    AttentionRoute("hopper_prefill", "cuda", _hopper_obstacle, splits_short_prompts=True),
    AttentionRoute("flash_prefill", "cuda", _flash_obstacle),
    AttentionRoute("generic", "cuda"),
    AttentionRoute(
        "split_decode", "webgpu", _portable_decode_obstacle, max_rows=1, decode_tiling=tiling.portable_decode_tiling
    ),
    AttentionRoute(
        "split_verify",
        "webgpu",
        _portable_verify_obstacle,
        max_rows=tiling.VERIFY_TOKENS,
        decode_tiling=tiling.portable_verify_tiling,
    ),
    AttentionRoute("tiled_prefill", "webgpu"),
)


def portable_decode_iterations(geometry: Geometry, keys: int) -> int:
    """An upper bound on the loop iterations of an invocation whose workgroup takes `keys` keys."""
    tiles = keys // tiling.PORTABLE_DECODE_KEYS + 2
    return tiles * (geometry.head_size // 128 + geometry.group // 4 + 12)


def max_splits(geometry: Geometry, keys: int, tile_keys: int = _MIN_SPLIT_KEYS) -> int:
    """An upper bound on `split_count`, which also depends on the batch and the device, and not monotonically."""
    visible_keys = min(keys, geometry.window or keys)
    return max(1, min(MAX_SPLITS, math.ceil(visible_keys / tile_keys)))


def split_count(
    route: AttentionRoute, geometry: Geometry, target: Target, *, batch: int, keys: int, sequence: int = 1
) -> int:
    """Enough splits of the KV cache to occupy the device, but none shorter than a tile."""
    if route.splits_short_prompts and sequence <= tiling.HOPPER_QUERIES:
        to_fill_device = target.multiprocessors // (batch * geometry.heads)
        return max(1, min(to_fill_device, max_splits(geometry, keys, _MIN_PREFILL_SPLIT_KEYS), _MAX_PREFILL_SPLITS))
    if route.decode_tiling is None:
        return 1
    tiles = route.decode_tiling(geometry, target)
    blocks_per_split = batch * geometry.kv_heads * tiles.head_tiles
    to_fill_device = tiles.blocks_per_multiprocessor * target.multiprocessors // blocks_per_split
    limit = max_splits(geometry, keys, max(tiles.tile_keys, _MIN_SPLIT_KEYS))
    return max(1, min(to_fill_device, limit))


def head_norm_regions(tokens: Dim, heads: int, kv_heads: int, size: int) -> list[Region]:
    """The queries and the new keys after their RMS norm."""
    return [
        Region(NORMED_QUERY, _FLOAT, tokens * heads * size, "preparation"),
        Region(NORMED_KEY, _FLOAT, tokens * kv_heads * size, "preparation"),
    ]


def recipe(
    route: AttentionRoute, geometry: Geometry, *, batch: Dim, sequence: Dim, keys: Dim, splits: Dim
) -> list[Region]:
    """`keys` counts the tokens so far or, with a cache that evicts, that cache's rows."""
    tokens = batch * sequence
    regions = []
    if geometry.has_qk_norm:
        regions += head_norm_regions(tokens, geometry.heads, geometry.kv_heads, geometry.head_size)
    if geometry.evicts:
        # A copy of the cache, with the new tokens after it.
        count = batch * geometry.kv_heads * (keys + sequence) * geometry.row_size
        regions.append(Region(STAGED_KEYS, geometry.stored_dtype, count, "preparation"))
        regions.append(Region(STAGED_VALUES, geometry.stored_dtype, count, "preparation"))
    if route.own_region:
        regions.append(route.own_region(geometry, batch, sequence))
    if route.latent:
        regions += latent.partials_regions(geometry, tokens, splits)
    if route.decode_tiling:
        # For each query and split: the weighted sum of values, the maximum score and the softmax denominator.
        queries = batch * expr.minimum(sequence, route.max_rows or 1)
        regions.append(Region("partials", _FLOAT, queries * geometry.heads * splits * (geometry.head_size + 2)))
    if route.splits_short_prompts and splits != 1:  # the same, for each query
        rows = batch * expr.minimum(sequence, tiling.HOPPER_QUERIES) * expr.minimum(splits, _MAX_PREFILL_SPLITS)
        regions.append(Region("partials", _FLOAT, rows * geometry.heads * (geometry.head_size + 2)))
    if geometry.qk_output:
        regions.append(Region("scores", _FLOAT, tokens * geometry.heads * keys))
    return regions
