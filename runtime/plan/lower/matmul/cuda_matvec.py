"""Route `matvec` on CUDA: a few rows times a dense weight, whose loads start before the previous kernel has ended."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.graph import expr
from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.matmul import DenseWeight, MatmulStep
from runtime.plan.ir.program import Program
from runtime.plan.lower.matmul import matvec
from runtime.plan.lower.matmul.route import EpilogueOptions, matvec_arrays, matvec_functions

# The bytes of a weight for each multiprocessor, between which it pays to prefetch much of it into registers.
_MIN_PREFETCHED_BYTES = 30 << 10
_MAX_PREFETCHED_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class CudaMatvecOptions(EpilogueOptions):
    template = "cuda/matvec.cu"
    prefetching_functions = ("epilogue",)

    k: int
    max_rows: int
    block_threads: int
    lanes: int  # the threads that share a column
    thread_columns: int  # the columns of each part that a thread owns
    loads: int  # of 16 bytes, which a thread makes at once for each column
    has_norm: bool
    epsilon: float  # of the norm
    max_in_flight: int = 6  # of a thread's loads

    @property
    def warps(self) -> int:
        return self.block_threads // 32


@dataclass(frozen=True, kw_only=True)
class _Budget:
    """What a block aims for, with loads of 16 bytes."""

    threads: int
    column_loads: int  # of one thread for one column
    thread_loads: int  # of one thread for all its columns, which its registers hold


def _budget(weight_bytes: int, max_rows: int, target: Target) -> _Budget:
    if max_rows > 1:
        return _Budget(threads=256, column_loads=4, thread_loads=8)
    if _MIN_PREFETCHED_BYTES <= weight_bytes / target.multiprocessors <= _MAX_PREFETCHED_BYTES:
        # Registers should hold much of the weight before the previous kernel ends.
        return _Budget(threads=256, column_loads=4, thread_loads=16)
    # A small weight is fastest spread as thinly as it goes, and so is a vast one.
    return _Budget(threads=128, column_loads=1, thread_loads=4)


def _options(step: MatmulStep, program: Program) -> CudaMatvecOptions:
    target = program.target
    epilogue = step.epilogue
    max_rows = program.bound(step.m)
    chunks = step.k * step.x.dtype.bitwidth // 128  # of 16 bytes, in a column
    budget = _budget(16 * chunks * step.n, max_rows, target)

    lanes = 32
    while lanes < 256 and lanes * budget.column_loads < chunks:
        lanes *= 2
    threads = max(budget.threads, lanes)
    loads = min(-(-chunks // lanes), 8 // epilogue.num_parts)

    # Each result needs a lane of a warp to finish it, and there must be blocks enough to occupy the device.
    thread_columns = min(budget.thread_loads // (loads * epilogue.num_parts), 32 // max_rows, 4)
    thread_columns = max(thread_columns, 1)
    min_blocks = target.multiprocessors * (2 if max_rows > 1 else 0.9)
    while thread_columns > 1 and epilogue.columns * lanes < thread_columns * threads * min_blocks:
        thread_columns //= 2

    return CudaMatvecOptions(
        columns=epilogue.columns,
        part_offsets=epilogue.part_offsets,
        k=step.k,
        max_rows=max_rows,
        block_threads=threads,
        lanes=lanes,
        thread_columns=thread_columns,
        loads=loads,
        has_norm=step.norm is not None,
        epsilon=step.norm.epsilon if step.norm else 0.0,
    )


def _kernels(step: MatmulStep, program: Program) -> list[Kernel]:
    """The portable kernel serves a weight that is quantized, or that cannot be read in vectors."""
    if not isinstance(step.weight, DenseWeight) or step.weight.vectors is None:
        return matvec.portable_kernels(step, program)
    options = _options(step, program)
    block_columns = options.block_threads // options.lanes * options.thread_columns
    kernel = Kernel(
        label=step.label,
        options=options,
        groups=expr.ceil_div(options.columns, block_columns),
        threads=options.block_threads,
        functions=matvec_functions(step),
        arrays=matvec_arrays(step),
        sizes={"M": step.m},
    )
    return [kernel]


LOWERING = replace(matvec.LOWERING, kernels=_kernels)
