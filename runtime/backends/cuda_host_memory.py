"""Page-locked host memory for large results, which the card fills several times faster than ordinary memory."""

from __future__ import annotations

import ctypes
import math
import mmap
import threading
from dataclasses import dataclass
from weakref import ref

import cupy
import numpy as np

_MIN_BYTES = 128 << 10
_MAX_TOTAL_BYTES = 512 << 20
_PORTABLE = 1  # cudaHostRegisterPortable: locked for every card


@dataclass
class _Block:
    memory: np.ndarray
    lease: ref[object] | None = None  # the buffer of the array that uses it, and of that array's views


class HostMemory:
    """It locks ordinary pages, since those that the driver allocates are missing in a forked process."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[_Block]] = {}  # by size
        self._bytes_left = _MAX_TOTAL_BYTES
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An ordinary array if it is small, or if callers still hold all the memory that may be locked."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _MIN_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._free_block(1 << (nbytes - 1).bit_length())
            if block is None:
                return np.empty(shape, dtype)
            lease = (ctypes.c_char * block.memory.size).from_buffer(block.memory.data)
            block.lease = ref(lease)
        return np.ndarray(shape, dtype, lease)  # type: ignore[arg-type]

    def _free_block(self, size: int) -> _Block | None:
        blocks = self._blocks.setdefault(size, [])
        for block in blocks:
            if block.lease is None or block.lease() is None:
                return block
        if size > self._bytes_left:
            return None
        padded = np.empty(size + mmap.PAGESIZE, np.uint8)
        memory = padded[-padded.ctypes.data % mmap.PAGESIZE :][:size]
        try:
            cupy.cuda.runtime.hostRegister(memory.ctypes.data, size, _PORTABLE)
        except cupy.cuda.runtime.CUDARuntimeError:
            self._bytes_left = 0
            return None
        self._bytes_left -= size
        blocks.append(_Block(memory))
        return blocks[-1]
