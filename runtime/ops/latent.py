"""Latent attention, which both attention ops can be: all heads read the same rows, and each row is key and value.

Its kernels treat the heads of a few tokens as the rows of one matrix of queries, so that they load each row once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.heads import HeadGeometry
from runtime.ops.hopper import PANEL_ROW_BYTES, RING_SPARE_BYTES
from runtime.ops.routing import Region, Target

TILE_KEYS = 64  # the splits of a list of rows take turns at this many
TOTALS = 8  # floats after a split's sums: its maximum score, its softmax denominator, and padding to 32 bytes
_MAX_SPLITS = 64
MAX_SPLIT_TOKENS = 128  # more tokens than these occupy a device without being split
_MAX_TENSOR_CORE_CHANNELS = 576  # whose sums fit in registers
_MAX_PORTABLE_CHANNELS = 1024
_PANEL_BYTES = TILE_KEYS * PANEL_ROW_BYTES


class LatentGeometry(HeadGeometry, Protocol):
    @property
    def latent(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A workgroup has room for `queries`, and takes `heads` heads of each of `tokens` tokens."""

    queries: int
    heads: int
    tokens: int
    head_blocks: int  # the workgroups that divide a token's heads between them

    def workgroups(self, lists: Dim, tokens: Dim) -> Dim:
        """Before any split, for `lists` lists of rows that `tokens` tokens share each."""
        return lists * expr.ceil_div(tokens, self.tokens) * self.head_blocks


@dataclass(frozen=True, kw_only=True)
class LatentKernel:
    """What the routes of both ops know of a kernel."""

    route: str
    backend: str
    own_obstacle: Callable[[LatentGeometry, Target], str | None]
    min_queries: int  # of a workgroup
    max_queries: int
    workgroups_per_multiprocessor: int = 1

    def obstacle(self, geometry: LatentGeometry, target: Target) -> str | None:
        if not geometry.latent:
            return "the attention is not latent"
        return self.own_obstacle(geometry, target)

    def tiling(self, heads: int, tokens: int) -> Tiling:
        """For up to `tokens` tokens that share a list of rows."""
        queries = self.min_queries if heads * tokens <= self.min_queries else self.max_queries
        return Tiling(
            queries=queries,
            heads=min(heads, queries),
            tokens=max(min(queries // heads, tokens), 1),
            head_blocks=-(-heads // queries),
        )

    def split_count(self, target: Target, *, workgroups: int, tokens: int, rows: int) -> int:
        """Enough splits of the lists to occupy the device, but none shorter than a tile."""
        if tokens > MAX_SPLIT_TOKENS:
            return 1
        wanted = target.multiprocessors * self.workgroups_per_multiprocessor // max(workgroups, 1)
        return max(1, min(wanted, -(-rows // TILE_KEYS), _MAX_SPLITS))


def hopper_stages(head_size: int) -> int:
    """The tiles in the ring buffer."""
    return 2 if head_size > 320 else 4


def hopper_shared_bytes(head_size: int) -> int:
    """The queries, the ring buffer, a tile's weights and a factor for each query."""
    panels = -(-head_size // 64) * (1 + hopper_stages(head_size)) + 1
    return panels * _PANEL_BYTES + 4 * 64 + RING_SPARE_BYTES


def tensor_shared_bytes(head_size: int) -> int:
    """Two tiles of 32 rows, which are padded against bank conflicts, and the scores of up to eight warps."""
    return 2 * 32 * (2 * head_size + 16) + 8 * 16 * 32 * 4


def _tensor_core_obstacle(geometry: LatentGeometry, target: Target) -> str | None:
    if geometry.dtype.bitwidth != 16:
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    if geometry.head_size % 16 or geometry.head_size > _MAX_TENSOR_CORE_CHANNELS:
        return f"head size {geometry.head_size} is not a multiple of 16 up to {_MAX_TENSOR_CORE_CHANNELS}"
    if tensor_shared_bytes(geometry.head_size) > target.shared_bytes:
        return "its tiles do not fit in shared memory"
    return None


def _hopper_obstacle(geometry: LatentGeometry, target: Target) -> str | None:
    if reason := _tensor_core_obstacle(geometry, target):
        return reason
    if target.architecture != 90:
        return "needs compute capability 9.0"
    return "needs a head size of at least 128" if geometry.head_size < 128 else None


def _portable_obstacle(geometry: LatentGeometry, _target: Target) -> str | None:
    if geometry.head_size % 8 or geometry.head_size > _MAX_PORTABLE_CHANNELS:
        return f"head size {geometry.head_size} is not a multiple of 8 up to {_MAX_PORTABLE_CHANNELS}"
    return None


def _portable(route: str, backend: str) -> LatentKernel:
    return LatentKernel(
        route=route,
        backend=backend,
        own_obstacle=_portable_obstacle,
        min_queries=16,
        max_queries=16,
        workgroups_per_multiprocessor=2,
    )


HOPPER = LatentKernel(
    route="hopper_latent", backend="cuda", own_obstacle=_hopper_obstacle, min_queries=64, max_queries=64
)
TENSOR_CORES = LatentKernel(
    route="tensor_latent", backend="cuda", own_obstacle=_tensor_core_obstacle, min_queries=16, max_queries=32
)
KERNELS = (HOPPER, TENSOR_CORES, _portable("generic_latent", "cuda"), _portable("latent", "webgpu"))


def partials_regions(geometry: HeadGeometry, tokens: Dim, splits: Dim, *, totals: int = TOTALS) -> list[Region]:
    """For each head and split: the weighted sum of values, and room for its `totals`."""
    if splits == 1:
        return []
    rows = expr.minimum(tokens, MAX_SPLIT_TOKENS) * geometry.heads * splits
    return [Region("partials", ir.DataType.FLOAT, rows * (geometry.head_size + totals))]
