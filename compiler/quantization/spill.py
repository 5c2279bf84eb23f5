"""Quantized weights wait in a temporary file until they are saved, so that only one tensor at a time is in memory."""

from __future__ import annotations

import mmap
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

_ALIGNMENT = 64


class _SpilledTensor(ir.Tensor):
    """A part of a mapped file, which leaves memory again once it has been copied."""

    def __init__(self, array: np.ndarray, mapping: mmap.mmap) -> None:
        super().__init__(array)
        self._mapping = mapping

    def tobytes(self) -> bytes:
        contents = super().tobytes()
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return contents


class Spill:
    """The values that `add` returns get their contents at the end of the `with` block."""

    def __enter__(self) -> Spill:
        self._file: BinaryIO = tempfile.TemporaryFile()
        self._offsets: dict[ir.Value, int] = {}
        return self

    def add(self, name: str, shape: tuple[int, ...], dtype: ir.DataType, pieces: Iterable[np.ndarray]) -> ir.Value:
        """`pieces` are the tensor's elements, in order."""
        value = ir.val(name, dtype, ir.Shape(shape))
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        self._offsets[value] = self._file.tell()
        for piece in pieces:
            self._file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        return value

    def __exit__(self, error_type: Any, *_: Any) -> None:
        with self._file:
            if error_type is None and self._offsets:
                self._file.flush()
                self._attach(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def _attach(self, mapping: mmap.mmap) -> None:
        for value, offset in self._offsets.items():
            assert value.shape is not None and value.dtype is not None
            array = np.ndarray(value.shape.numpy(), value.dtype.numpy(), mapping, offset)
            value.const_value = _SpilledTensor(array, mapping)
            value.const_value.name = value.name
