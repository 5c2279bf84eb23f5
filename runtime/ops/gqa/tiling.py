"""The tile sizes and the shared memory of each attention kernel. Routes test them, and lowerings launch with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from runtime.ops.gqa.geometry import Geometry
from runtime.ops.hopper import RING_SPARE_BYTES
from runtime.ops.routing import Target

DECODE_THREADS = 256  # of a block of split_decode.cu
FLASH_QUERIES = 64  # of a block of flash_prefill.cu
HOPPER_QUERIES = 128  # of a work item of hopper_prefill.cu
VERIFY_TOKENS = 8  # the most new tokens of a request for which decode kernels serve
PORTABLE_DECODE_KEYS = 64  # of a tile of split_decode.wgsl


@dataclass(frozen=True, kw_only=True)
class DecodeTiling:
    """How a decode kernel divides its work, which decides into how many splits the KV cache is cut."""

    tile_keys: int  # the keys that a block has in flight
    head_tiles: int = 1  # the blocks that divide a group's query heads between them
    blocks_per_multiprocessor: int = 2


@dataclass(frozen=True, kw_only=True)
class HopperTiling:
    tile_keys: int
    stages: int  # the pairs of a key tile and a value tile in the ring buffer


def flash_shared_bytes(geometry: Geometry) -> int:
    """Tiles of 64 rows for the queries, the keys and the values. A row is padded by 16 bytes against bank conflicts."""
    channels = math.ceil(geometry.head_size / 16) * 16
    return 3 * FLASH_QUERIES * (2 * channels + 16)


def hopper_tiling(geometry: Geometry) -> HopperTiling:
    if geometry.head_size > 128:
        return HopperTiling(tile_keys=64, stages=2)
    if geometry.head_size == 128:
        return HopperTiling(tile_keys=128, stages=2)
    return HopperTiling(tile_keys=128, stages=4)


def hopper_shared_bytes(geometry: Geometry) -> int:
    """The queries and the ring buffer, with room to align them and for the barriers."""
    tiling = hopper_tiling(geometry)
    rows = HOPPER_QUERIES + 2 * tiling.stages * tiling.tile_keys
    return 2 * geometry.head_size * rows + RING_SPARE_BYTES


def decodes_on_tensor_cores(geometry: Geometry, target: Target) -> bool:
    return geometry.dtype.bitwidth == 16 and target.architecture >= 80 and geometry.head_size % 64 == 0


def max_head_tiles(group: int) -> int:
    """An upper bound on `head_tiles` over all devices: a block takes at least four heads of a group."""
    return math.ceil(group / 4)


def cuda_decode_tiling(geometry: Geometry, target: Target) -> DecodeTiling:
    """A block has 16 keys in flight for each warp on tensor cores, and else 128 bytes for each thread."""
    if not decodes_on_tensor_cores(geometry, target):
        lanes_per_key = 1 << math.ceil(math.log2(geometry.head_size / 8))
        tile_keys = DECODE_THREADS // lanes_per_key * 64 // geometry.dtype.bitwidth
        return DecodeTiling(tile_keys=tile_keys, head_tiles=max_head_tiles(geometry.group))
    return DecodeTiling(
        tile_keys=DECODE_THREADS // 2,
        head_tiles=math.ceil(geometry.group / 8) if geometry.head_size <= 128 else max_head_tiles(geometry.group),
        # With the registers that large heads take, a multiprocessor holds one block.
        blocks_per_multiprocessor=1 if geometry.head_size > 64 else 2,
    )


def cuda_verify_tiling(geometry: Geometry, target: Target) -> DecodeTiling:
    """The queries of all new tokens count as the heads of one group."""
    return cuda_decode_tiling(replace(geometry, heads=geometry.heads * VERIFY_TOKENS), target)


def portable_verify_tiling(_geometry: Geometry, _target: Target) -> DecodeTiling:
    """Each new token has workgroups of its own."""
    return DecodeTiling(tile_keys=PORTABLE_DECODE_KEYS, head_tiles=VERIFY_TOKENS, blocks_per_multiprocessor=4)


def portable_decode_tiling(_geometry: Geometry, _target: Target) -> DecodeTiling:
    return DecodeTiling(tile_keys=PORTABLE_DECODE_KEYS)


def portable_decode_shared_bytes(geometry: Geometry, *, appends: bool = False) -> int:
    """A kernel that appends the new key also needs room for the sum over that key's head, in 32 parts."""
    floats = geometry.group * (geometry.head_size + PORTABLE_DECODE_KEYS + 3)
    if appends:
        floats += 32
    return 4 * floats
