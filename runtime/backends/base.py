"""The interface of a backend."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import BackendError
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.scalar import Buffer

Fetch = Callable[[], np.ndarray]  # waits for one run, and gives the bytes of its readback
COPY_ALIGNMENT = 4  # WebGPU copies whole words


class Span(NamedTuple):
    """`size` bytes from `offset` in an allocation. Only the backend that made `memory` knows its type."""

    memory: Any
    offset: int
    size: int


class Borrowed(NamedTuple):
    """A dense array in another library's memory, which `span` keeps alive."""

    span: Span
    dtype: np.dtype
    shape: tuple[int, ...]


class Rows(NamedTuple):
    """Where the rows of a strided copy lie."""

    first: Span
    pitch: int  # the bytes from the start of one to the start of the next

    def row(self, index: int) -> Span:
        return self.first._replace(offset=self.first.offset + index * self.pitch)


class Runner(ABC):
    """Launches bound to memory. Calls queue work and return at once."""

    @abstractmethod
    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        """Queue every launch, with grids that fit `sizes`."""

    def repeat(self, sizes: Mapping[str, int]) -> None:
        """As `run`, for a plan that is likely to run again with sizes like these."""
        self.run(sizes)

    @abstractmethod
    def replay(self, readback: Span | None) -> Fetch:
        """Queue every launch with the grids of the plan's limits, as cheaply as the backend can."""

    @abstractmethod
    def time_launches(self, sizes: Mapping[str, int]) -> list[float]:
        """Run with no launch overlapping another, and give the microseconds of each by the device's clock."""


class Device(ABC):
    """Memory and one queue of work, which runs in order.

    A device and its runners serve one thread at a time, which may be any thread. Other devices need no such care.
    """

    matmul_rate: float | None = None  # peak operations per microsecond in 16-bit matmuls, where that is known
    name: str
    is_software = False  # it is the CPU, playing a GPU
    index = 0  # among the cards of its backend
    target: Target  # what the hardware offers. It never changes: whoever plans holds a copy with pins and other choices

    @cached_property
    def lock(self) -> threading.RLock:
        """Held by a session while it runs, and by whoever touches the arrays that it left on this device."""
        return threading.RLock()

    @property
    def address_space(self) -> Hashable:
        """Devices with the same one can read each other's spans."""
        return self.target.backend, self.index

    @abstractmethod
    def allocate(self, size: int) -> Span:
        """Zeroed memory."""

    def describe(self) -> str:
        """Its driver and what it offers, for a bug report."""
        return ""

    def free_bytes(self) -> int | None:
        """The memory that can still be allocated, if the device tells."""
        return None

    def allocate_arena(self, size: int) -> Span:
        """Memory whose first contents nothing may rely on."""
        return self.allocate(size)

    def allocate_readback(self, size: int) -> Span:
        """A little memory that kernels write and the host reads after each step."""
        return self.allocate(size)

    @abstractmethod
    def clear(self, span: Span) -> None:
        """Queue filling `span` with zeros."""

    @abstractmethod
    def write(self, span: Span, array: Any) -> None:
        """Copy a contiguous array to the start of `span`, after the work queued so far."""

    def writer(self, span: Span, array: np.ndarray) -> Callable[[], object]:
        """A function that writes what an ordinary array holds at the time, as cheaply as the backend can."""
        return partial(self.write, span, array)

    @abstractmethod
    def copy(self, span: Span, source: Span, size: int) -> None:
        """Queue a copy of `size` bytes between two allocations. It may round `size` up to `COPY_ALIGNMENT`."""

    def copy_rows(self, destination: Rows, source: Rows, *, count: int, width: int) -> None:
        """Queue a copy of `count` rows of `width` bytes, which is a multiple of `COPY_ALIGNMENT`."""
        for row in range(count):
            self.copy(destination.row(row), source.row(row), width)

    def fence(self) -> Callable[[], object]:
        """A function that waits until the work so far no longer touches memory that others can see."""
        return lambda: None

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work on the card, that of other libraries too."""

    def copy_at_full_speed(self, span: Span, source: Span, times: int) -> None:
        """Queue copies between two whole allocations of up to 128 MiB, to measure the bandwidth."""
        for _ in range(times):
            self.copy(span, source, span.size)

    @abstractmethod
    def read(self, span: Span, dtype: np.dtype, shape: tuple[int, ...], *, to_host: bool = True) -> Any:
        """Wait for the queued work, and copy out an array. Without `to_host` it may be one on the device."""

    @abstractmethod
    def upload(self, sizes: Mapping[Buffer, int]) -> dict[Buffer, Span]:
        """Allocate the given bytes for each constant buffer, and fill them with its contents."""

    def open_library(self) -> None:
        """Give the vendor's matrix library its workspace."""
        raise NotImplementedError

    @abstractmethod
    def load(
        self, launches: Sequence[Launch | Gemm], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> Runner:
        """Compile a plan's launches and bind them to `spans`. `limits` has the greatest value of each symbol."""

    def adopt(self, feed: Any) -> Borrowed | None:
        """A DLPack array that is on this device, ready for the work queued from now on. None for anything else."""
        return None

    def span_at(self, address: int, size: int) -> Span:
        """Memory that the caller owns."""
        raise BackendError(f"memory of the {self.target.backend} backend has no address; bind an OrtValue instead")

    def address_of(self, span: Span) -> int:
        raise BackendError(f"memory of the {self.target.backend} backend has no address; read it with numpy()")

    def export(self, array: Borrowed, owner: object, options: Mapping[str, Any]) -> Any:
        """A DLPack capsule that keeps `owner` alive. The consumer's stream waits for the work queued so far."""
        raise BufferError(f"memory of the {self.target.backend} backend cannot be shared; read it with numpy()")
