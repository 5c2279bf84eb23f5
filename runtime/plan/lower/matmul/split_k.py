"""Route `split_k`: the tiled kernel multiplies slices of `k` apart, and a second kernel sums them in order."""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph import expr
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import MAP_THREADS, Kernel, reader
from runtime.plan.ir.matmul import Epilogue, Fusible, MatmulStep, store_sums
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering
from runtime.plan.lower.matmul.tiled import tiled_kernel


@dataclass(frozen=True, kw_only=True)
class SplitSumOptions(EpilogueOptions):
    template = "portable/split_sum.wgsl"

    splits: int


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    assert step.partials is not None
    store_partials = store_sums(step.partials, rows=step.splits * step.m, columns=step.n, stride=step.n)
    multiply = tiled_kernel(step, program, Epilogue(function=store_partials, columns=step.n))
    return [multiply, _sum_of_splits(step, step.partials)]


def _sum_of_splits(step: MatmulStep, partials: Buffer) -> Kernel:
    epilogue = step.epilogue
    extents = {"row": step.splits * step.m, "column": step.n}
    partial_sum = reader(extents, lambda row, column: scalar.load(partials, row * step.n + column))
    return Kernel(
        label=f"{step.op_type} (sum of splits)",
        options=SplitSumOptions(columns=epilogue.columns, part_offsets=epilogue.part_offsets, splits=step.splits),
        groups=expr.ceil_div(step.m * epilogue.columns, MAP_THREADS),
        threads=MAP_THREADS,
        functions={"partial_sum": partial_sum, "epilogue": epilogue.function},
        sizes={"M": step.m},
    )


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=2))
