"""Route `tensor_matvec`: up to 16 rows on tensor cores, with a dense or a quantized weight."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.matmul import Fusible, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul.route import EpilogueOptions, RouteLowering, matvec_arrays, matvec_functions

_BLOCK_COLUMNS = 16  # of the weight, which one block owns
_WARP_LOAD_BITS = 512  # of each column, which a warp reads with one load


@dataclass(frozen=True, kw_only=True)
class TensorMatvecOptions(EpilogueOptions):
    template = "cuda/tensor_matvec.cu"

    k: int
    max_rows: int
    bits: int  # of an element of the weight, whether or not it is quantized
    warps: int  # which share `k`
    loads: int  # that a thread has in flight for each of its columns
    magic: float  # of `dequantizing_magic`

    @property
    def is_quantized(self) -> bool:
        return self.bits < 16

    @property
    def row_tiles(self) -> int:
        """Tensor cores take 8 rows at a time."""
        return -(-self.max_rows // 8)


def dequantizing_magic(dtype: ir.DataType) -> float:
    """The least number of a 16-bit type whose last bit is worth 1. A small integer added to it lies in the low bits."""
    return 1024.0 if dtype == ir.DataType.FLOAT16 else 128.0


def _max_warps(blocks: int, target: Target) -> int:
    """The fewer the blocks, the more warps share `k` in each."""
    if blocks < 2 * target.multiprocessors:
        return 16
    if blocks < 8 * target.multiprocessors:
        return 8
    return 4


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    epilogue = step.epilogue
    bits = step.weight.bits or 16
    blocks = -(-epilogue.columns * epilogue.num_parts // _BLOCK_COLUMNS)
    warp_loads = -(-step.k * bits // _WARP_LOAD_BITS)
    warps = min(_max_warps(blocks, program.target), warp_loads)
    max_loads = 4 if step.weight.bits else 8
    options = TensorMatvecOptions(
        columns=epilogue.columns,
        part_offsets=epilogue.part_offsets,
        k=step.k,
        max_rows=program.bound(step.m),
        bits=bits,
        warps=warps,
        loads=min(-(-warp_loads // warps), max_loads),
        magic=dequantizing_magic(step.x.dtype),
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
