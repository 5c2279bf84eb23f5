"""Route `tensor_matvec`: up to 16 rows on tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Gemm, Kernel
from runtime.plan.ir.matmul import Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul import quantized_matvec
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, matvec_arrays, matvec_functions

_BLOCK_COLUMNS = 16  # of the weight, which one block owns
_WARP_LOAD = 32  # the elements of each column that a warp reads with one load
_MAX_LOADS = 8


@dataclass(frozen=True, kw_only=True)
class TensorMatvecOptions(EpilogueOptions):
    template = "cuda/tensor_matvec.cu"

    k: int
    max_rows: int
    warps: int  # which share `k`
    loads: int  # that a thread has in flight for each of its columns

    @property
    def row_tiles(self) -> int:
        """Tensor cores take 8 rows at a time."""
        return -(-self.max_rows // 8)


def _max_warps(blocks: int, target: Target) -> int:
    """The fewer the blocks, the more warps share `k` in each."""
    if blocks < 2 * target.multiprocessors:
        return 16
    if blocks < 8 * target.multiprocessors:
        return 8
    return 4


def _kernels(step: MatmulStep, program: Program) -> Sequence[Kernel | Gemm]:
    """A repacked weight comes here only by a pin."""
    if step.weight.repacked:
        return quantized_matvec.LOWERING.kernels(step, program)
    epilogue = step.epilogue
    blocks = -(-epilogue.columns * epilogue.num_parts // _BLOCK_COLUMNS)
    warp_loads = -(-step.k // _WARP_LOAD)
    warps = min(_max_warps(blocks, program.target), warp_loads)
    options = TensorMatvecOptions(
        columns=epilogue.columns,
        part_offsets=epilogue.part_offsets,
        k=step.k,
        max_rows=program.bound(step.m),
        warps=warps,
        loads=min(-(-warp_loads // warps), _MAX_LOADS),
    )
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=blocks,
        threads=32 * warps,
        functions=matvec_functions(step),
        arrays=matvec_arrays(step),
        sizes={"M": step.m},
    )
    return [kernel]


LOWERING = RouteLowering(kernels=_kernels, fusible=Fusible(max_epilogue_parts=2))
