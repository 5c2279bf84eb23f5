"""The ways to run DynamicSparseAttention, and the scratch memory of each.

A token's candidates are the rows that it attends to: its local window, if the op has one, and then those it selects.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops import latent
from runtime.ops.dsa.geometry import Geometry
from runtime.ops.gqa.routes import MAX_SPLITS, WORKGROUP_BYTES, head_norm_regions, ticket_region
from runtime.ops.gqa.tiling import DECODE_THREADS, VERIFY_TOKENS
from runtime.ops.latent import LatentKernel
from runtime.ops.routing import Region, Route, Target

FEW_TOKENS = 8  # up to this many, a kernel that needs the status compares the tokens' faults itself, without a launch
_TILE_ROWS = 64  # the candidates that a workgroup takes at once
_MAX_STAGED_INDICES = 4096  # that a validating block of the decode kernel holds in shared memory
_MAX_ACCUMULATORS = 160  # that a CUDA thread can keep in registers


@dataclass(frozen=True, kw_only=True)
class SparseRoute(Route[Geometry]):
    on_tensor_cores: bool = False  # if so, it takes the new tokens in their own type, and heads in tiles of 16
    can_split: bool  # whether several workgroups may share a token's candidates, with a merge after them
    latent: LatentKernel | None = None


def tensor_core_heads(geometry: Geometry) -> int:
    """The heads of a group that one block of the tensor-core kernel takes: up to four tiles of 16."""
    needed_tiles = -(-geometry.group // 16)
    tiles_in_registers = _MAX_ACCUMULATORS * 8 // max(geometry.head_size, 256)
    return 16 * max(min(needed_tiles, tiles_in_registers, 4), 1)


def _portable_heads(geometry: Geometry) -> int:
    """The largest divisor of the group, up to 16, whose heads fit in workgroup memory. It is 0 if no head fits."""
    row_list_bytes = 4 * _TILE_ROWS
    head_bytes = 4 * (geometry.head_size + _TILE_ROWS + 2)
    max_heads = min((WORKGROUP_BYTES - row_list_bytes) // head_bytes, 16)
    return max((heads for heads in range(1, max_heads + 1) if geometry.group % heads == 0), default=0)


def tensor_core_shared_bytes(geometry: Geometry) -> int:
    """Queries, keys, values and scores in shared memory. Rows are padded against bank conflicts."""
    heads = tensor_core_heads(geometry)
    padded_size = -(-geometry.head_size // 16) * 16
    row_bytes = 2 * padded_size + 16
    score_bytes = 4 * heads * (_TILE_ROWS + 8)
    return (heads + 2 * _TILE_ROWS) * row_bytes + score_bytes


def _tensor_core_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype.bitwidth != 16:
        return "tensor cores need float16 or bfloat16"
    if not geometry.dtype == geometry.cache_dtype == geometry.output_dtype:
        return "the cache or the output has another type than the queries"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if geometry.head_size % 8:
        return f"head size {geometry.head_size} is not a multiple of 8"
    if tensor_core_shared_bytes(geometry) > target.shared_bytes:
        return "its tiles do not fit in shared memory"
    return None


def _portable_obstacle(geometry: Geometry, _target: Target) -> str | None:
    return None if _portable_heads(geometry) else "a query does not fit in 16 KiB of workgroup memory"


ROUTES: tuple[SparseRoute, ...] = (
    *(SparseRoute(each.route, each.backend, each.obstacle, can_split=True, latent=each) for each in latent.KERNELS),
    SparseRoute("split_decode", "cuda", _tensor_core_obstacle, max_rows=1, on_tensor_cores=True, can_split=True),
    SparseRoute(
        "split_verify", "cuda", _tensor_core_obstacle, max_rows=VERIFY_TOKENS, on_tensor_cores=True, can_split=True
    ),
    SparseRoute("grouped_prefill", "cuda", _tensor_core_obstacle, on_tensor_cores=True, can_split=False),
    SparseRoute("generic", "cuda", _portable_obstacle, on_tensor_cores=False, can_split=True),
    SparseRoute("split_decode", "webgpu", _portable_obstacle, max_rows=1, on_tensor_cores=False, can_split=True),
    SparseRoute(
        "split_verify", "webgpu", _portable_obstacle, max_rows=VERIFY_TOKENS, on_tensor_cores=False, can_split=True
    ),
    SparseRoute("grouped_prefill", "webgpu", _portable_obstacle, on_tensor_cores=False, can_split=False),
)


def one_launch_splits(geometry: Geometry, *, tokens: int, selected: int) -> int | None:
    """A split for each tile of GroupQueryAttention's decode kernel, if that can validate the call beside them."""
    splits = -(-(selected + geometry.window) // (DECODE_THREADS // 2))
    fits = geometry.head_size in (64, 128, 256) and 0 < selected <= _MAX_STAGED_INDICES and 1 < splits <= MAX_SPLITS
    return splits if fits and tokens <= FEW_TOKENS else None


def workgroups_per_token(route: SparseRoute, geometry: Geometry) -> int:
    """Before any split. The heads of a group share one load of a row, as far as a workgroup can hold them."""
    heads = tensor_core_heads(geometry) if route.on_tensor_cores else _portable_heads(geometry)
    return geometry.kv_heads * -(-geometry.group // heads)


def max_splits(geometry: Geometry, selected: int) -> int:
    tiles = -(-(selected + geometry.window) // _TILE_ROWS)
    return max(1, min(MAX_SPLITS, tiles))


def split_count(route: SparseRoute, geometry: Geometry, target: Target, *, tokens: int, selected: int) -> int:
    """Enough splits of the candidates to occupy the device, but none shorter than a tile."""
    if not route.can_split or tokens > latent.MAX_SPLIT_TOKENS:
        return 1
    if route.on_tensor_cores and (splits := one_launch_splits(geometry, tokens=tokens, selected=selected)):
        return splits
    # A single token is over sooner with one block on each multiprocessor, which leaves half as much to merge.
    per_multiprocessor = 1 if route.on_tensor_cores and tokens == 1 else 2
    unsplit_workgroups = max(tokens, 1) * workgroups_per_token(route, geometry)
    wanted = target.multiprocessors * per_multiprocessor // unsplit_workgroups
    return max(1, min(wanted, max_splits(geometry, selected)))


def recipe(
    route: SparseRoute, geometry: Geometry, *, batch: Dim, sequence: Dim, selected: Dim, splits: Dim
) -> list[Region]:
    """`prepared` holds the new queries, keys and values, then any cache scales and sinks.

    `candidates` holds the call's first fault, each token's fault, each token's count, and each token's rows.
    """
    tokens = batch * sequence
    candidates = Region("candidates", ir.DataType.INT32, 1 + tokens * (2 + selected + geometry.window), "preparation")
    if route.latent:  # which reads the new tokens where they lie
        return [candidates, *latent.partials_regions(geometry, tokens, splits)]
    new_channels = tokens * (geometry.heads + 2 * geometry.kv_heads) * geometry.head_size
    scales = 2 * geometry.kv_heads * geometry.head_size if geometry.quantized else 0
    prepared_dtype = geometry.dtype if route.on_tensor_cores else ir.DataType.FLOAT
    regions = [Region("prepared", prepared_dtype, new_channels + scales + geometry.heads, "preparation"), candidates]
    if geometry.has_qk_norm:
        regions += head_norm_regions(tokens, geometry.heads, geometry.kv_heads, geometry.head_size)
    if geometry.quantized:
        regions.append(Region("bad_scales", ir.DataType.INT32, 1, "preparation"))
    if route.can_split and route.on_tensor_cores:
        regions.append(ticket_region(batch, geometry.kv_heads, geometry.group))
    if route.can_split:
        regions += latent.partials_regions(geometry, tokens, splits, totals=2)
    return regions
