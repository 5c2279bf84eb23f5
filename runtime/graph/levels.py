"""Small integers, packed into bytes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

LEVEL_TYPES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8)


def unsigned_offset(dtype: ir.DataType) -> int:
    """What is added to levels and zero points of a type so that none is negative."""
    return -int(dtype.min)


def as_unsigned(array: np.ndarray) -> np.ndarray:
    """Levels plus `unsigned_offset`, as uint8."""
    dtype = ir.DataType.from_numpy(array.dtype)
    return (array.view(np.uint8) ^ np.uint8(unsigned_offset(dtype))) & np.uint8((1 << dtype.bitwidth) - 1)


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """With zeros at the end of the last axis, and contiguous."""
    if missing := -array.shape[-1] % multiple:
        array = np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, missing)])
    return np.ascontiguousarray(array)


def pack_fields(fields: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned fields along the last axis as bytes, the lowest first."""
    per_byte = 8 // bits
    fields = padded(fields, per_byte)
    packed = fields[..., ::per_byte]
    for place in range(1, per_byte):
        packed = packed | fields[..., place::per_byte] << place * bits
    return packed


def as_words(levels: np.ndarray) -> np.ndarray:
    """All levels in order, made unsigned and packed into int32."""
    bits = ir.DataType.from_numpy(levels.dtype).bitwidth
    return padded(pack_fields(as_unsigned(levels.reshape(-1)), bits), 4).view(np.int32)


def unpack_fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned fields of each byte along the last axis, the lowest first."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(fields.reshape(*packed.shape[:-1], -1))
