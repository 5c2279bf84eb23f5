"""Whether kernels can index all of their buffers.

Offsets have 32 bits. Past that, a weight is cut into several buffers on WebGPU, and on CUDA a kernel's generated
functions compute in 64 bits. What a template indexes or counts by itself stays within 32.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from runtime.errors import TooLargeError
from runtime.io.sizes import shown_size
from runtime.ops.routing import MAX_ELEMENTS, MAX_WEIGHT_ELEMENTS
from runtime.plan.ir.kernel import Gemm, Kernel
from runtime.plan.ir.program import Program
from runtime.plan.ir.scalar import Buffer, Unsupported


def check_reach(
    kernels: Sequence[Kernel | Gemm], outputs: Collection[Buffer], program: Program, *, can_shrink: bool
) -> None:
    """With `can_shrink`, only weights may pass 2^31 elements: a plan for fewer tokens is then the better way."""
    is_wide = program.target.backend == "cuda" and not can_shrink
    for buffer in outputs:
        _check_allocation(buffer, program, can_shrink=can_shrink)
        _check_activation(buffer, program, is_reachable=is_wide)
    for kernel in kernels:
        for buffer in kernel.reads() | kernel.writes():
            _check_allocation(buffer, program, can_shrink=can_shrink)
            if program.max_count(buffer) <= MAX_ELEMENTS:
                continue
            if buffer.kind != "constant":
                _check_activation(buffer, program, is_reachable=is_wide and _reaches(kernel, buffer, program))
            elif not _reaches(kernel, buffer, program):
                raise Unsupported(f"{kernel.label} cannot index a weight of {buffer.count} elements")


def _check_activation(buffer: Buffer, program: Program, *, is_reachable: bool) -> None:
    if program.max_count(buffer) > MAX_ELEMENTS and not is_reachable:
        size = program.max_bytes(buffer) >> 20
        raise TooLargeError(f"a tensor of {size} MiB is more than a kernel can index; use a shorter input")


def _check_allocation(buffer: Buffer, program: Program, *, can_shrink: bool) -> None:
    limit = program.target.buffer_bytes
    if buffer.kind != "scratch" or program.max_bytes(buffer) <= limit or program.max_count(buffer) > MAX_ELEMENTS:
        return
    reason = f"a tensor of {shown_size(program.max_bytes(buffer))} exceeds the adapter's {shown_size(limit)} a buffer"
    if can_shrink:
        raise TooLargeError(f"{reason}; use a shorter input")
    raise Unsupported(reason)


def _reaches(kernel: Kernel | Gemm, buffer: Buffer, program: Program) -> bool:
    """Whether a kernel can index all of a buffer that has more than 2^31 elements."""
    if isinstance(kernel, Gemm):
        return program.bound(kernel.m) <= MAX_ELEMENTS
    arrays = [array for array in kernel.arrays.values() if array.buffer is buffer]
    if arrays:
        in_vectors = all(array.width >= 4 or array.tile for array in arrays)
        return buffer.kind == "constant" and in_vectors and program.max_count(buffer) <= MAX_WEIGHT_ELEMENTS
    if program.target.backend != "cuda":
        return False
    counts = (kernel.groups * kernel.threads, *kernel.sizes.values())
    return kernel.is_map or all(program.bound(count) <= MAX_ELEMENTS for count in counts)
