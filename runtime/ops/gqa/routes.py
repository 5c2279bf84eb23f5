"""The ways to run GroupQueryAttention, and the scratch memory of each."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.gqa.geometry import Geometry
from runtime.ops.routing import Region, Route, Target

MAX_SPLITS = 64
WORKGROUP_BYTES = 16 << 10
NORMED, STAGED = ("normed_query", "normed_key"), ("staged_keys", "staged_values")
_LEAST_TILE = 32
_FLOAT = ir.DataType.FLOAT


def flash_shared_bytes(geometry: Geometry) -> int:
    """Tiles of 64 rows for the queries, the keys and the values. A row is padded by 16 bytes against bank conflicts."""
    return 3 * 64 * (2 * (-(-geometry.head_size // 16) * 16) + 16)


def hopper_tiles(geometry: Geometry) -> tuple[int, int]:
    """The keys of a tile, and the pairs of tiles in the ring."""
    return (64, 2) if geometry.head_size > 128 else (128, 2 if geometry.head_size == 128 else 4)


def hopper_shared_bytes(geometry: Geometry) -> int:
    """128 queries and the ring, with room to align them and for the barriers."""
    keys, stages = hopper_tiles(geometry)
    return 2 * geometry.head_size * (128 + 2 * stages * keys) + 1280


def decodes_on_tensor_cores(geometry: Geometry, target: Target) -> bool:
    return geometry.dtype.bitwidth == 16 and target.architecture >= 80 and geometry.head_size % 64 == 0


def decode_head_tiles(geometry: Geometry, target: Target | None = None) -> int:
    """The CUDA blocks that share a group's heads. Without a device, the most on any."""
    wide = target is not None and decodes_on_tensor_cores(geometry, target) and geometry.head_size <= 128
    return -(-geometry.group // (8 if wide else 4))


def _vector_heads(geometry: Geometry, _target: Target) -> str | None:
    if geometry.cache_bits:
        return "the cache is quantized"
    if geometry.head_size % 8 or geometry.head_size > 256:
        return f"head size {geometry.head_size} is not a multiple of 8 up to 256"
    return None


def _flash(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype not in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if flash_shared_bytes(geometry) > target.shared_bytes:
        return "its tiles do not fit in shared memory"
    return _vector_heads(geometry, target)


def _hopper(geometry: Geometry, target: Target) -> str | None:
    if reason := _flash(geometry, target):
        return reason
    if target.architecture != 90:
        return "needs compute capability 9.0"
    fits = geometry.head_size % 64 == 0 and geometry.scale > 0
    return None if fits else "needs a head size that is a multiple of 64, and a positive scale"


def _portable_decode_bytes(geometry: Geometry) -> int:
    return 4 * geometry.group * (geometry.head_size + 64 + 3)


def _fits_workgroup(geometry: Geometry, _target: Target) -> str | None:
    fits = _portable_decode_bytes(geometry) <= WORKGROUP_BYTES
    return None if fits else "a group's queries do not fit in 16 KiB of workgroup memory"


def has_room_to_append(geometry: Geometry) -> bool:
    """Whether the portable decode kernel can also hold the sum over a key head."""
    return _portable_decode_bytes(geometry) + 4 * 32 <= WORKGROUP_BYTES


def portable_decode_turns(geometry: Geometry, keys: int) -> int:
    """The loop turns of an invocation whose workgroup takes `keys` keys."""
    return (keys // 64 + 2) * (geometry.head_size // 128 + geometry.group // 4 + 12)


def _cuda_decode(geometry: Geometry, target: Target) -> str | None:
    return "qk_output needs the queries in memory" if geometry.scores else _vector_heads(geometry, target)


ROUTES: tuple[Route[Geometry], ...] = (
    Route("split_decode", "cuda", _cuda_decode, max_rows=1),
    Route("generic_decode", "cuda", _fits_workgroup, max_rows=1),
    Route("hopper_prefill", "cuda", _hopper),
    Route("flash_prefill", "cuda", _flash),
    Route("generic", "cuda"),
    Route("split_decode", "webgpu", _fits_workgroup, max_rows=1),
    Route("tiled_prefill", "webgpu"),
)


def is_one_launch(route: Route[Geometry]) -> bool:
    """Whether the attention kernel itself rotates, appends and merges."""
    return (route.backend, route.name) == ("cuda", "split_decode")


def max_splits(geometry: Geometry, keys: int, tile: int = _LEAST_TILE) -> int:
    """The count that is taken also depends on the batch and the device, and not monotonically. It is never more."""
    return max(1, min(MAX_SPLITS, -(-min(keys, geometry.window or keys) // tile)))


def split_count(route: Route[Geometry], geometry: Geometry, target: Target, *, batch: int, keys: int, tile: int) -> int:
    """Enough pieces of the cache to occupy the device, but none shorter than a tile."""
    blocks = batch * geometry.kv_heads * (decode_head_tiles(geometry, target) if is_one_launch(route) else 1)
    # With the registers that large heads take on tensor cores, a multiprocessor holds one block.
    alone = is_one_launch(route) and decodes_on_tensor_cores(geometry, target) and geometry.head_size > 64
    return max(
        1,
        min((1 if alone else 2) * target.multiprocessors // blocks, max_splits(geometry, keys, max(tile, _LEAST_TILE))),
    )


def head_norm_regions(tokens: Dim, heads: int, kv_heads: int, size: int) -> list[Region]:
    return [
        Region(name, _FLOAT, tokens * n * size, "preparation")
        for name, n in zip(NORMED, (heads, kv_heads), strict=True)
    ]


def recipe(
    route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, keys: Dim, splits: Dim
) -> list[Region]:
    """`keys` counts the tokens so far or, with a cache that evicts, that cache's rows."""
    g, tokens = geometry, batch * sequence
    regions = head_norm_regions(tokens, g.heads, g.kv_heads, g.head_size) if g.normalises else []
    for name in STAGED if g.evicts else ():  # the cache, and after it the new tokens
        regions.append(Region(name, g.stored, batch * g.kv_heads * (keys + sequence) * g.row_size, "preparation"))
    if is_one_launch(route):
        teams = batch * g.kv_heads * decode_head_tiles(g)
        regions.append(Region("tickets", ir.DataType.INT32, teams, lifetime="persistent", zeroed=True))
    else:
        regions.append(Region("query", g.dtype, tokens * g.heads * g.head_size, "preparation"))
    if route.max_rows == 1:  # sums, then the greatest score and the total weight
        regions.append(Region("partials", _FLOAT, batch * g.heads * splits * (g.head_size + 2)))
    return regions + [Region("scores", _FLOAT, tokens * g.heads * keys)] * bool(g.scores)
