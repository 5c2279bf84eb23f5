"""Route `cublas`: the vendor's library, into which nothing can be fused."""

from __future__ import annotations

from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.matmul import DenseWeight, Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul.route import RouteLowering


def _kernels(step: MatmulStep, _program: Program) -> list[Gemm]:
    assert isinstance(step.weight, DenseWeight), "the recipe unpacks a quantized weight"
    return [Gemm(label=step.label, x=step.x, weight=step.weight.buffer, out=step.out, m=step.m, n=step.n, k=step.k)]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible())
