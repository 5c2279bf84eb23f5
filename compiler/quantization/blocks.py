"""The format of a quantized matrix, and rounding to it.

A matrix is `[rows, depth]`, and each row is cut into blocks. A weight is `(level - zero point) * scale`, with one scale
and one zero point for each block. Plain rounding stores no zero points, which means the middle level.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import quantize_matmul_4bits, quantize_matmul_8bits

from runtime.errors import FeedError

BITS = {"int4": 4, "int8": 8}
BLOCKS = (16, 32, 64, 128, 256)  # those that onnxruntime's kernels take
# Not through `onnxruntime.quantization`, which reconfigures the root logger when it is imported.
_ROUTINES = {4: quantize_matmul_4bits, 8: quantize_matmul_8bits}


@dataclass(frozen=True)
class Format:
    bits: int
    block: int

    @classmethod
    def checked(cls, weights: str, block: int) -> Format:
        if not isinstance(weights, str) or weights not in BITS:
            raise FeedError(f"weights must be {' or '.join(BITS)}, not {weights!r}")
        if not isinstance(block, int | np.integer) or block not in BLOCKS:
            raise FeedError(f"MatMulNBits takes no block of {block!r}; use a power of two from 16 to 256")
        return cls(BITS[weights], int(block))

    @property
    def top(self) -> int:
        """The greatest level."""
        return (1 << self.bits) - 1

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    def blocks(self, depth: int) -> int:
        return -(-depth // self.block)


class Packed(NamedTuple):
    levels: np.ndarray  # [rows, blocks, bytes of a block], the lowest bits first
    scales: np.ndarray  # [rows, blocks]
    zero_points: np.ndarray | None = None  # [rows, bytes], packed as the levels are


def round_to_nearest(matrix: np.ndarray, form: Format, dtype: np.dtype) -> Packed:
    """By onnxruntime's own routine, which has its own threads. The scales are of `dtype`."""
    rows, depth = matrix.shape
    working = np.float16 if matrix.dtype == dtype == np.float16 else np.float32
    levels = np.zeros((rows, form.blocks(depth), form.block_bytes), np.uint8)
    scales = np.zeros(levels.shape[:2], working)
    columns = np.ascontiguousarray(matrix.T, working)
    no_zero_points = np.zeros(1, np.uint8)
    _ROUTINES[form.bits](levels, columns, scales, no_zero_points, form.block, rows, depth, True)
    return Packed(levels, scales.astype(dtype))
