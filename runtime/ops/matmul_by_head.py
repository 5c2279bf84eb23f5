"""The contract of a matmul with a weight for each head, as latent attention has before and after it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.ops.routing import Route, Target


@dataclass(frozen=True)
class Geometry:
    """`out[m, heads, n] = x[m, heads, k] @ weight[heads, k, n]`, for an `m` of up to `rows`."""

    dtype: ir.DataType
    rows: int
    heads: int
    n: int
    k: int


def _tensor_core_obstacle(geometry: Geometry, target: Target) -> str | None:
    if geometry.dtype.bitwidth != 16:
        return "tensor cores need float16 or bfloat16"
    if target.architecture < 80:
        return "needs compute capability 8.0"
    return "the weight's sizes are not multiples of 8" if geometry.n % 8 or geometry.k % 8 else None


def _matvec_obstacle(geometry: Geometry, _target: Target) -> str | None:
    return "the columns are not a multiple of 4" if geometry.n % 4 else None


ROUTES: tuple[Route[Geometry], ...] = (
    Route("tensor_by_head", "cuda", _tensor_core_obstacle),
    Route("matvec_by_head", "cuda", _matvec_obstacle, max_rows=8),
    Route("tiled_by_head", "cuda"),
    Route("matvec_by_head", "webgpu", _matvec_obstacle, max_rows=8),
    Route("tiled_by_head", "webgpu"),
)
