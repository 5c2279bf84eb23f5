"""The contract of a product of activations with a weight: MatMul, Gemm and MatMulNBits."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.ops.routing import Region, Route, Target

OP_TYPE = "MatMul"
OP_TYPES = (OP_TYPE, "Gemm", "MatMulNBits")
LIBRARY_BYTES = 32 << 20  # cuBLAS's workspace, which all products share
STAGING_BYTES = 16 << 20  # through which weights pass to be transposed on a CUDA device


@dataclass(frozen=True)
class Geometry:
    """`out[m, n] = x[m, k] @ weight[n, k].T`"""

    dtype: ir.DataType
    n: int
    k: int
    quantised: bool = False


def _dense(geometry: Geometry, _target: Target) -> str | None:
    return "the weight is quantised" if geometry.quantised else None


ROUTES: tuple[Route[Geometry], ...] = (
    Route("matvec", "cuda", most_rows=8),
    Route("cublas", "cuda", _dense, hungry=True),
    Route("tiled", "cuda"),
    Route("matvec", "webgpu", most_rows=8),
    Route("tiled", "webgpu"),
)


def recipe(route: Route[Geometry], geometry: Geometry) -> list[Region]:
    """A dense weight is held only as `packed_weight`, with `k` innermost. A quantised one is held as it is."""
    count, byte = geometry.n * geometry.k, ir.DataType.UINT8
    regions = (
        [] if geometry.quantised else [Region("packed_weight", geometry.dtype, count, "preparation", "persistent")]
    )
    if regions and route.backend == "cuda":
        staged = min(count * geometry.dtype.bitwidth // 8, STAGING_BYTES)
        regions.append(Region("staging", byte, staged, "preparation", "initialisation"))
    return regions + [Region("library", byte, LIBRARY_BYTES, lifetime="persistent")] * (route.name == "cublas")
