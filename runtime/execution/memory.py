"""Arrays that stay on a device between one plan and the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

import numpy as np
import onnx_ir as ir

from runtime.backends.base import Device, Span
from runtime.errors import FeedError
from runtime.ops.routing import ALIGNMENT


def bucket(size: int) -> int:
    """A limit a little above `size`, so that what grows is seldom planned or allocated again."""
    step = 1 << max(size.bit_length() - (1 if size <= 128 else 2), 0)
    return -(-size // step) * step


class DeviceArray:
    """A dense array that is written once. It holds `dtype` as `stored`, and its memory returns to the pool with it."""

    def __init__(self, pool: Pool, span: Span, shape: tuple[int, ...], dtype: np.dtype, stored: np.dtype) -> None:
        self._pool, self.span, self.shape, self.dtype, self.stored = pool, span, shape, dtype, stored
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * stored.itemsize

    def read(self, *, to_host: bool = True) -> Any:
        return self._pool.device.read(self.span, self.stored, self.shape, to_host=to_host).astype(
            self.dtype, copy=False
        )

    def __del__(self) -> None:
        self._pool.release(self.span)


class Pool:
    """Memory for `DeviceArray`s. A device works in order, so a released span can be handed out at once."""

    def __init__(self, device: Device, admit: Callable[[int], None]) -> None:
        """`admit` is asked before each allocation, and may raise."""
        self.device, self.size, self._admit = device, 0, WeakMethod(admit)
        self._free: dict[int, list[Span]] = defaultdict(list)
        self._idle: dict[int, list[Span]] = defaultdict(list)  # not used since the last `trim`

    def empty(self, shape: tuple[int, ...], dtype: ir.DataType) -> DeviceArray:
        target = self.device.target
        stored = target.storage(dtype).numpy()
        needed = max(-(-math.prod(shape) * stored.itemsize // ALIGNMENT), 1)
        size = max(min(bucket(needed), target.binding_bytes // ALIGNMENT), needed) * ALIGNMENT
        if spare := self._free[size] or self._idle[size]:
            span = spare.pop()
        else:
            if admit := self._admit():
                admit(size)
            span = self.device.allocate_arena(size)
            self.size += size
        return DeviceArray(self, span, shape, dtype.numpy(), stored)

    def copy_of(self, source: Span, shape: tuple[int, ...], dtype: ir.DataType) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.device.copy(array.span, source, array.nbytes)
        return array

    def release(self, span: Span) -> None:
        self._free[span.size].append(span)

    def trim(self) -> None:
        """Free what has not been used since the last call."""
        self.size -= sum(size * len(spans) for size, spans in self._idle.items())
        self._idle, self._free = self._free, defaultdict(list)


def on_host(value: Any) -> Any:
    """A tensor or a sequence as NumPy arrays, from wherever it lies."""
    if isinstance(value, list):
        return list(map(on_host, value))
    if isinstance(value, DeviceArray):
        return value.read()
    return value.get() if hasattr(value, "__cuda_array_interface__") else value


def store(device: Device, span: Span, stored: np.dtype, array: Any, name: str | None) -> None:
    """Fill the start of `span` with a tensor, from wherever it lies."""
    if isinstance(array, DeviceArray):
        device.copy(span, array.span, array.nbytes)
        return
    if array.dtype == np.int64 and stored == np.int32:
        check_range(name, array, -(2**31), 2**31, "this adapter's integers have 32 bits; use the cuda or cpu backend")
    device.write(span, np.ascontiguousarray(array, stored) if isinstance(array, np.ndarray) else array)


def check_range(name: str | None, array: Any, low: int, end: int, rule: str) -> None:
    for number in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= number < end:
            raise FeedError(f"{name!r} holds {number}, which is out of range: {rule}")
