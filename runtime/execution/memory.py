"""Arrays that stay on a device between one plan and the next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod, ref

import numpy as np

from runtime.backends.base import Borrowed, Device, Span
from runtime.errors import FeedError
from runtime.ops.routing import ALIGNMENT


def bucket(size: int) -> int:
    """A limit a little above `size`, so that what grows is seldom planned or allocated again."""
    kept_bits = 1 if size <= 128 else 2
    step = 1 << max(size.bit_length() - kept_bits, 0)
    return -(-size // step) * step


class DeviceArray:
    """A dense array on a device. If its memory is from the pool, that returns when it is dropped."""

    origin: object = None  # the output of a session that it was returned as
    is_shared = False  # with another library, which may write it. Any other array is written once

    def __init__(self, pool: Pool, span: Span, *, shape: tuple[int, ...], dtype: np.dtype, stored: np.dtype) -> None:
        self.pool = pool
        self.span = span
        self.shape = shape
        self.dtype = dtype
        self.stored = stored  # the type in which the device holds `dtype`

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.stored.itemsize

    def dense(self) -> DeviceArray:
        """Itself, or a copy if its elements do not lie end to end in `span`."""
        return self

    def copy(self) -> DeviceArray:
        array = self.pool.empty(self.shape, self.dtype, stored=self.stored)
        self.copy_to(self.pool.device, array.span)
        array.origin = self.origin
        return array

    def copy_to(self, device: Device, span: Span) -> None:
        """Queue a copy on `device`, which may be another than its own."""
        if nbytes := self.nbytes:
            device.copy(span, self.span, nbytes)

    def repeat(self, count: int, axis: int) -> np.ndarray:
        """As NumPy's method, by way of the host."""
        repeated: np.ndarray = self.read().repeat(count, axis)
        return repeated

    def read(self, device: Device | None = None, *, to_host: bool = True) -> Any:
        """`device` does the copy, if not its own."""
        dense = self.dense()
        array = (device or self.pool.device).read(dense.span, self.stored, self.shape, to_host=to_host)
        return array.astype(self.dtype, copy=False)


class Pool:
    """Memory for `DeviceArray`s. A device works in order, so a released span can be handed out at once."""

    def __init__(self, device: Device, check_budget: Callable[[int], None] | None = None) -> None:
        """`check_budget` is a method that is called with the bytes of each allocation before it, and may raise."""
        self.device = device
        self.size = 0
        # Its object owns the pool, and a cycle would delay freeing.
        self._check_budget = WeakMethod(check_budget) if check_budget else None
        self._free: dict[int, list[Span]] = defaultdict(list)  # by size
        self._idle: dict[int, list[Span]] = defaultdict(list)  # free, and not used since the last `trim`
        self._lent: dict[ref[DeviceArray], Span] = {}
        # An array may die in any thread, or as Ctrl-C arrives. Appending to a list is safe from both.
        self._dropped: list[ref[DeviceArray]] = []
        self._exposed: set[int] = set()  # the ids of lent spans that other libraries know of
        self._unsettled: list[Span] = []  # such spans once they are dropped: another stream may still use them

    def borrow(self, array: Borrowed) -> DeviceArray:
        borrowed = DeviceArray(self, array.span, shape=array.shape, dtype=array.dtype, stored=array.dtype)
        borrowed.is_shared = True
        return borrowed

    def expose(self, array: DeviceArray) -> None:
        """Note that another library gets at this array's memory."""
        array.is_shared = True
        if ref(array) in self._lent:
            self._exposed.add(id(array.span))

    def settle(self) -> None:
        """Make memory that was exposed and dropped usable again. That waits for the card, so call it between runs."""
        self._reclaim()
        if self._unsettled:
            self.device.synchronize()
        while self._unsettled:
            span = self._unsettled.pop()
            self._free[span.size].append(span)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, *, stored: np.dtype) -> DeviceArray:
        self._reclaim()
        span = self._take(math.prod(shape) * stored.itemsize)
        array = DeviceArray(self, span, shape=shape, dtype=dtype, stored=stored)
        self._lent[ref(array, self._dropped.append)] = span
        return array

    def _take(self, nbytes: int) -> Span:
        needed_blocks = max(-(-nbytes // ALIGNMENT), 1)
        max_blocks = self.device.target.binding_bytes // ALIGNMENT
        size = max(min(bucket(needed_blocks), max_blocks), needed_blocks) * ALIGNMENT
        spares = self._free[size] or self._idle[size]
        if spares:
            return spares.pop()
        check_budget = self._check_budget() if self._check_budget else None
        if check_budget is not None:
            check_budget(size)
        span = self.device.allocate_arena(size)
        self.size += size
        return span

    def _reclaim(self) -> None:
        while self._dropped:
            span = self._lent.pop(self._dropped.pop())
            if id(span) in self._exposed:
                self._exposed.remove(id(span))
                self._unsettled.append(span)
            else:
                self._free[span.size].append(span)

    def release(self) -> None:
        """Free all that is not in use."""
        self.trim()
        self.trim()

    def trim(self) -> None:
        """Free what has not been used since the last call."""
        self._reclaim()
        if not self._idle and not self._free:
            return
        self.size -= sum(size * len(spans) for size, spans in self._idle.items())
        self._idle = self._free
        self._free = defaultdict(list)


def on_host(value: Any) -> Any:
    """A tensor or a sequence as NumPy arrays, from wherever it lies."""
    if isinstance(value, list):
        return [on_host(item) for item in value]
    return value.read() if isinstance(value, DeviceArray) else value


def store(device: Device, span: Span, array: Any, *, stored: np.dtype, name: str | None) -> None:
    """Fill the start of `span` with a tensor, from wherever it lies. `name` is for error messages."""
    if isinstance(array, DeviceArray):
        if array.stored == stored:
            array.copy_to(device, span)
            return
        array = array.read(device)
    if array.dtype == np.int64 and stored == np.int32:
        rule = "this adapter's integers have 32 bits; use the cuda or cpu backend"
        check_range(name, array, start=-(2**31), stop=2**31, rule=rule)
    device.write(span, np.ascontiguousarray(array, stored))


def check_range(name: str | None, array: Any, *, start: int, stop: int, rule: str) -> None:
    """Raises `FeedError`, which quotes `rule`, unless every element is in `range(start, stop)`."""
    if not array.size:
        return
    for position in (array.argmin(), array.argmax()):  # which take a fifth of the time of `min` and `max`
        number = int(array.item(position))
        if not start <= number < stop:
            raise FeedError(f"{name!r} holds {number}, which is out of range: {rule}")
