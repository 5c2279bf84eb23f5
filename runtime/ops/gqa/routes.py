"""The ways to run GroupQueryAttention, and the scratch memory of each."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.gqa.geometry import Geometry
from runtime.ops.routing import DECODE, Region, Route, Target

MAX_SPLITS = 64
_DECODE_HEADS = 4  # heads of a group that one CUDA block keeps in registers
WORKGROUP_BYTES = 16 << 10


def flash_shared_bytes(geometry: Geometry) -> int:
    """Tiles of 64 rows for the queries, the keys and the values. A row is padded by 16 bytes against bank conflicts."""
    return 3 * 64 * (2 * (-(-geometry.head_size // 16) * 16) + 16)


def decode_head_tiles(geometry: Geometry) -> int:
    return -(-geometry.group // _DECODE_HEADS)


def _vector_heads(geometry: Geometry, _target: Target) -> str | None:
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


def _fits_workgroup(geometry: Geometry, _target: Target) -> str | None:
    fits = 4 * geometry.group * (geometry.head_size + 64 + 3) <= WORKGROUP_BYTES
    return None if fits else "a group's queries do not fit in 16 KiB of workgroup memory"


ROUTES: tuple[Route[Geometry], ...] = (
    Route("split_decode", "cuda", when=DECODE, obstacle=_vector_heads),
    Route("flash_prefill", "cuda", obstacle=_flash),
    Route("generic", "cuda"),
    Route("split_decode", "webgpu", when=DECODE, obstacle=_fits_workgroup),
    Route("tiled_prefill", "webgpu"),
)


def split_count(geometry: Geometry, target: Target, *, batch: int, context: int, tile: int) -> int:
    """Enough pieces of the cache to occupy the device twice over, but none shorter than a tile."""
    blocks = batch * geometry.kv_heads * (decode_head_tiles(geometry) if target.backend == "cuda" else 1)
    return max(1, min(MAX_SPLITS, 2 * target.multiprocessors // blocks, -(-context // tile)))


def recipe(route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, splits: Dim) -> list[Region]:
    query = Region("query", geometry.dtype, batch * sequence * geometry.heads * geometry.head_size)
    if route.name != "split_decode":
        return [query]
    rows = batch * geometry.heads * splits
    partials = Region("partials", ir.DataType.FLOAT, rows * (geometry.head_size + 2))  # sums, then maximum and weight
    if route.backend == "webgpu":
        return [query, partials]
    tickets = Region("tickets", ir.DataType.INT32, batch * geometry.kv_heads * decode_head_tiles(geometry), True)
    return [partials, tickets]
