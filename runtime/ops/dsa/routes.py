"""The ways to run DynamicSparseAttention, and the scratch memory of each."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.dsa.geometry import Geometry
from runtime.ops.gqa.routes import MAX_SPLITS, WORKGROUP_BYTES, head_norm_regions
from runtime.ops.routing import Region, Route, Target

TILE = 64  # candidates that a workgroup takes at once
_SPLIT_TOKENS = 128  # more tokens than these occupy a device without being split
FEW_TOKENS = 8  # their faults are compared where they are needed, without a launch
_STAGED_INDICES = 4096
_SUMS = 160  # that a CUDA thread can keep in registers


def on_tensor_cores(route: Route[Geometry]) -> bool:
    return route.backend == "cuda" and route.name != "generic"


def heads_at_once(route: Route[Geometry], geometry: Geometry) -> int:
    """The heads of a group that share one load of a row: all of them, as far as a workgroup can hold them."""
    group, size = geometry.group, geometry.head_size
    if on_tensor_cores(route):
        return 16 * max(min(-(-group // 16), _SUMS * 8 // max(size, 256), 4), 1)
    room = min((WORKGROUP_BYTES - 4 * TILE) // (4 * (size + TILE + 2)), 16)
    return max((heads for heads in range(1, room + 1) if group % heads == 0), default=0)


def tile_bytes(geometry: Geometry) -> int:
    """Queries, keys, values and scores in shared memory. Rows are padded against bank conflicts."""
    heads = heads_at_once(ROUTES[0], geometry)
    return (heads + 2 * TILE) * (2 * (-(-geometry.head_size // 16) * 16) + 16) + 4 * heads * (TILE + 8)


def _tensor_cores(geometry: Geometry, target: Target) -> str | None:
    obstacles = {
        "tensor cores need float16 or bfloat16": geometry.dtype.bitwidth != 16,
        "the cache or the output has another type than the queries": not (
            geometry.dtype == geometry.cache_dtype == geometry.output_dtype
        ),
        "needs compute capability 8.0": target.architecture < 80,
        f"head size {geometry.head_size} is not a multiple of 8": geometry.head_size % 8 != 0,
        "its tiles do not fit in shared memory": tile_bytes(geometry) > target.shared_bytes,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _fits_workgroup(geometry: Geometry, _target: Target) -> str | None:
    return None if heads_at_once(ROUTES[-1], geometry) else "a query does not fit in 16 KiB of workgroup memory"


ROUTES: tuple[Route[Geometry], ...] = (
    Route("split_decode", "cuda", max_rows=1, obstacle=_tensor_cores),
    Route("grouped_prefill", "cuda", obstacle=_tensor_cores),
    Route("generic", "cuda", obstacle=_fits_workgroup),
    Route("split_decode", "webgpu", max_rows=1, obstacle=_fits_workgroup),
    Route("grouped_prefill", "webgpu", obstacle=_fits_workgroup),
)


def checks_while_attending(route: Route[Geometry], geometry: Geometry, *, tokens: int, selected: int) -> bool:
    """Whether validation can run beside a split attention, whose blocks must then compute their own queries."""
    few = geometry.group <= 16 and geometry.group * geometry.head_size <= 3072
    return on_tensor_cores(route) and few and tokens <= FEW_TOKENS and 0 < selected <= _STAGED_INDICES


def teams(route: Route[Geometry], geometry: Geometry) -> int:
    """The workgroups that serve one token, before any split."""
    return geometry.kv_heads * -(-geometry.group // heads_at_once(route, geometry))


def max_splits(geometry: Geometry, selected: int) -> int:
    return max(1, min(MAX_SPLITS, -(-(selected + geometry.window) // TILE)))


def split_count(route: Route[Geometry], geometry: Geometry, target: Target, *, tokens: int, selected: int) -> int:
    """Enough shares of the candidates to occupy the device, but none shorter than a tile."""
    if route.name == "grouped_prefill" or tokens > _SPLIT_TOKENS:
        return 1
    # A single token is over sooner with a block on each multiprocessor, which leaves half as much to merge.
    blocks = target.multiprocessors * (1 if on_tensor_cores(route) and tokens == 1 else 2)
    wanted = blocks // (max(tokens, 1) * teams(route, geometry))
    return max(1, min(wanted, max_splits(geometry, selected)))


def recipe(
    route: Route[Geometry], geometry: Geometry, *, batch: Dim, sequence: Dim, selected: Dim, splits: Dim
) -> list[Region]:
    """`prepared` holds the new queries, keys and values, then any cache scales and sinks.

    `candidates` holds the call's first fault, each token's fault, each token's count, and each token's rows.
    """
    g, tokens = geometry, batch * sequence
    numbers = (tokens * (g.heads + 2 * g.kv_heads) + 2 * g.kv_heads * g.quantized) * g.head_size + g.heads
    regions = [
        Region("prepared", g.dtype if on_tensor_cores(route) else ir.DataType.FLOAT, numbers, "preparation"),
        Region("candidates", ir.DataType.INT32, 1 + tokens * (2 + selected + g.window), "preparation"),
        *(head_norm_regions(tokens, g.heads, g.kv_heads, g.head_size) if g.normalises else ()),
        *[Region("bad_scales", ir.DataType.INT32, 1, "preparation")] * g.quantized,
    ]
    if route.name == "grouped_prefill" or splits == 1:
        return regions
    rows = expr.minimum(tokens, _SPLIT_TOKENS) * g.heads * splits
    return [*regions, Region("partials", ir.DataType.FLOAT, rows * (g.head_size + 2))]
