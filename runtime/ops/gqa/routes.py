"""The ways to run GroupQueryAttention, the scratch memory of each, and their description in a node's metadata."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.gqa.geometry import Geometry
from runtime.ops.routing import ALIGNMENT, METADATA_VERSION, Region, Route, Target, aligned

MAX_SPLITS = 64
_DECODE_HEADS = 4  # heads of a group that one CUDA block keeps in registers
_WORKGROUP_BYTES = 16 << 10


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
    fits = 4 * geometry.group * (geometry.head_size + 64 + 3) <= _WORKGROUP_BYTES
    return None if fits else "a group's queries do not fit in 16 KiB of workgroup memory"


ROUTES: tuple[Route[Geometry], ...] = (
    Route("split_decode", "cuda", decode_only=True, obstacle=_vector_heads),
    Route("flash_prefill", "cuda", decode_only=False, obstacle=_flash),
    Route("generic", "cuda", decode_only=False),
    Route("split_decode", "webgpu", decode_only=True, obstacle=_fits_workgroup),
    Route("tiled_prefill", "webgpu", decode_only=False),
)
NAMES = tuple(dict.fromkeys(route.name for route in ROUTES))


def sort_routes(geometry: Geometry, target: Target) -> tuple[list[Route[Geometry]], dict[str, str]]:
    """A backend's candidates, best first, and the others with the reason."""
    candidates, ruled_out = [], {}
    for route in ROUTES:
        if route.backend == target.backend:
            unsupported = geometry.unsupported and f"no kernel takes {geometry.unsupported}"
            if reason := unsupported or route.obstacle(geometry, target):
                ruled_out[route.name] = reason
            else:
                candidates.append(route)
    return candidates, ruled_out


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


def describe(
    geometry: Geometry, *, pinned: str | None, max_batch: int, max_context: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The route metadata and the recipe metadata of a node."""
    routes: dict[str, Any] = {}
    recipes: dict[str, Any] = {}
    limits = {"batch": max_batch, "sequence": max_context, "splits": MAX_SPLITS}
    for backend in ("cuda", "webgpu"):
        target = Target(backend, float16=backend == "cuda")  # an adapter without float16 needs the most room
        candidates, ruled_out = sort_routes(geometry, target)
        routes[backend] = {
            "candidates": [
                {"name": r.name, "when": "sequence == 1" if r.decode_only else "always"} for r in candidates
            ],
            "ruled_out": ruled_out,
        }
        recipes[backend] = {}
        for route in candidates:
            sizes: dict[str, Dim] = {name: expr.symbol(name, 1) for name in limits}
            regions = recipe(route, geometry, **sizes | ({"sequence": 1} if route.decode_only else {}))
            recipes[backend][route.name] = {
                "regions": [
                    {
                        "name": r.name,
                        "bytes": str(r.size(target)),
                        "lifetime": "persistent" if r.persistent else "transient",
                    }
                    for r in regions
                ],
                "bound": sum(aligned(expr.interval(region.size(target), limits)[1]) for region in regions),
            }
    routes["cpu"] = {"candidates": [{"name": "onnxruntime", "when": "always"}], "ruled_out": {}}
    return (
        {"version": METADATA_VERSION, "pinned": pinned, "backends": routes},
        {"version": METADATA_VERSION, "alignment": ALIGNMENT, "limits": limits, "backends": recipes},
    )
