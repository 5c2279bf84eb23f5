"""The layout in which a CUDA device holds a quantized weight for its tensor cores.

The model has each column's levels end to end, and so its scales and its zero points. The device has each of the three
arrays as `[steps, columns, piece]`, where a piece is what a column has for a step of 128 along `k`. So neighboring
columns are one stretch of memory. A piece's levels are ordered such that a thread's 16 bytes unpack straight into the
operands that it holds. `kernels/cuda/repack.cu` does the repacking as the weight is uploaded.
"""

from __future__ import annotations

from dataclasses import dataclass

from runtime.graph.expr import Dim

STEP = 128
COLUMN_MULTIPLE = 8  # so many pieces fill whole vectors of 16 bytes


@dataclass(frozen=True, kw_only=True)
class Repacking:
    """Of one array. What the model does not have is zero."""

    steps: int
    columns: int  # with the padding
    field_bits: int
    span: int  # the elements along `k` that share a field: 1 for levels, or else a block

    @property
    def piece_bytes(self) -> int:
        return max(STEP // self.span * self.field_bits // 8, 2)

    @property
    def size(self) -> int:
        return self.steps * self.columns * self.piece_bytes

    def field(self, depth: Dim) -> Dim:
        """Within its piece. Of each 8 levels along `k`, each of four threads holds a pair."""
        if self.span > 1:
            return depth % STEP // self.span
        thread = depth // 2 % 4
        if self.field_bits == 4:
            return 32 * thread + depth // 32 % 4 * 8 + depth % 2 * 4 + depth // 8 % 4
        return depth // 64 % 2 * 64 + 16 * thread + depth // 8 % 8 * 2 + depth % 2


@dataclass(frozen=True, kw_only=True)
class RepackedForm:
    """Of a whole weight, with 16-bit scales."""

    n: int
    k: int
    bits: int
    block_size: int
    has_zero_points: bool

    @property
    def steps(self) -> int:
        return -(-self.k // STEP)

    @property
    def columns(self) -> int:
        return -(-self.n // COLUMN_MULTIPLE) * COLUMN_MULTIPLE

    @property
    def levels(self) -> Repacking:
        return Repacking(steps=self.steps, columns=self.columns, field_bits=self.bits, span=1)

    @property
    def scales(self) -> Repacking:
        return Repacking(steps=self.steps, columns=self.columns, field_bits=16, span=self.block_size)

    @property
    def zero_points(self) -> Repacking:
        return Repacking(steps=self.steps, columns=self.columns, field_bits=self.bits, span=self.block_size)

    @property
    def step_blocks(self) -> int:
        return max(STEP // self.block_size, 1)

    @property
    def zero_point_bytes(self) -> int:
        """Of a piece."""
        return self.zero_points.piece_bytes if self.has_zero_points else 0

    def slab_bytes(self, columns: int) -> int:
        """All that so many columns have for a step."""
        return columns * (self.levels.piece_bytes + self.scales.piece_bytes + self.zero_point_bytes)
