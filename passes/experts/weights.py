"""The op's weights, which are made from the graph's one expert at a time, and only when they are read or saved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.experts.mixture import Matrix, Strided
from runtime.graph.weight_data import release

Parts = Sequence[Matrix | None]  # of one expert, whose rows alternate. None stands for zeros


def window(array: np.ndarray, matrix: Matrix, where: Strided) -> np.ndarray:
    """A view of one expert's `[rows, columns]` in a flat array."""
    strides = (where.row_stride * array.itemsize, where.column_stride * array.itemsize)
    return np.lib.stride_tricks.as_strided(array[where.start :], (matrix.rows, matrix.columns), strides)


class StackedTensor(ir.LazyTensor):
    """`[experts, rows, columns]`, or `[experts, rows]` for biases."""

    def __init__(self, experts: Sequence[Parts], dtype: ir.DataType, *, is_bias: bool) -> None:
        matrices = [matrix for parts in experts for matrix in parts if matrix is not None]
        self._experts = experts
        self._sources = {matrix.stored.value: matrix.stored.value.const_value for matrix in matrices}
        self._piece_shape = (matrices[0].rows * len(experts[0]), matrices[0].columns)
        shape = (len(experts), *self._piece_shape[: 1 if is_bias else 2])
        super().__init__(self._whole, dtype, ir.Shape(shape))

    def pieces(self, numbers: Iterable[int]) -> Iterator[np.ndarray]:
        """The weights of these experts. What was read from a file for one leaves memory before the next is read."""

        @lru_cache(maxsize=2)
        def flat(value: ir.Value) -> np.ndarray:
            source = self._sources[value]
            assert source is not None
            return source.numpy().reshape(-1)

        for number in numbers:
            parts = self._experts[number]
            piece = np.zeros(self._piece_shape, self.dtype.numpy())
            for first, matrix in enumerate(parts):
                if matrix is not None:
                    piece[first :: len(parts)] = window(flat(matrix.stored.value), matrix, matrix.stored)
                    release(self._sources[matrix.stored.value])
            yield piece.reshape(self.shape.numpy()[1:])

    def _whole(self) -> ir.Tensor:
        array = np.empty(self.shape.numpy(), self.dtype.numpy())
        for number, piece in enumerate(self.pieces(range(len(array)))):
            array[number] = piece
        return ir.Tensor(array, self.dtype)

    def tofile(self, file: Any) -> None:
        for piece in self.pieces(range(len(self._experts))):
            file.write(piece.reshape(-1).view(np.uint8))


def as_stored(experts: Sequence[Parts], stacked: StackedTensor) -> ir.Value | None:
    """The initializer that already is `stacked`, if there is one."""
    first = experts[0][0]
    if first is None or len(experts[0]) != 1:
        return None
    value = first.stored.value
    tensor = value.const_value
    if tensor is None or (tensor.dtype, tensor.shape) != (stacked.dtype, stacked.shape):
        return None
    dense = Strided(value, 0, first.rows * first.columns, first.columns, 1 if first.columns > 1 else 0)
    is_same = all(matrix and matrix.stored == dense.of(number) for number, (matrix,) in enumerate(experts))
    return value if is_same else None
