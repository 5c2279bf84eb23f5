"""The lowering of each matmul route, by backend and name."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.plan.ir.kernel import Gemm, Kernel
from runtime.plan.ir.matmul import MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul import (
    cublas,
    cuda_matvec,
    hopper_matvec,
    hopper_quantized,
    hopper_tiled,
    matvec,
    quantized_matvec,
    split_k,
    tensor_matvec,
    tiled,
)
from runtime.plan.lower.matmul.route import RouteLowering

ROUTE_LOWERINGS: dict[tuple[str, str], RouteLowering] = {
    ("cuda", "tensor_matvec"): tensor_matvec.LOWERING,
    ("cuda", "matvec"): cuda_matvec.LOWERING,
    ("cuda", "hopper_matvec"): hopper_matvec.LOWERING,
    ("cuda", "hopper_tiled"): hopper_tiled.LOWERING,
    ("cuda", "quantized_matvec"): quantized_matvec.LOWERING,
    ("cuda", "hopper_quantized_matvec"): hopper_quantized.MATVEC_LOWERING,
    ("cuda", "hopper_quantized_tiled"): hopper_quantized.TILED_LOWERING,
    ("cuda", "cublas"): cublas.LOWERING,
    ("cuda", "split_k"): split_k.LOWERING,
    ("cuda", "tiled"): tiled.LOWERING,
    ("webgpu", "matvec"): matvec.LOWERING,
    ("webgpu", "split_k"): split_k.LOWERING,
    ("webgpu", "tiled"): tiled.LOWERING,
}


def matmul_kernels(step: MatmulStep, program: Program) -> Sequence[Kernel | Gemm]:
    return ROUTE_LOWERINGS[program.target.backend, step.route].kernels(step, program)
