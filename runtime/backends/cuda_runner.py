"""Running a plan on a CUDA stream. A replay is one graph launch."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from runtime.backends.base import Fetch, Runner, Span
from runtime.backends.cuda_kernels import address, load_plain_kernel
from runtime.errors import BackendError
from runtime.graph import expr
from runtime.graph.compiled import compiled
from runtime.graph.expr import Dim
from runtime.plan.ir.scalar import Buffer

_LAUNCHES_PER_TIMING_BATCH = 128
_MAX_CYCLES_TO_QUEUE = 80_000  # the device's clock cycles that pass while the host queues one launch
_MAX_GRAPHS = 64  # of one plan
_MIN_LAUNCHES_PER_GRAPH = 3
_MIN_BLOCKS = 32  # fewer end no sooner

CAPTURING = threading.Lock()  # waiting for the whole card would break a capture in another thread


def _rounded_up(number: int, bits: int) -> int:
    """To so many significant bits."""
    step = 1 << max(number.bit_length() - bits, 0)
    return -(-number // step) * step


@dataclass(frozen=True, slots=True)
class BoundLaunch:
    enqueue: Callable[[int], None]  # takes the value of `extent`
    extent: Dim  # the blocks of a kernel, or the rows of a cuBLAS matmul
    cluster_size: int | None  # which divides a kernel's blocks; None for a matmul


@dataclass(frozen=True, slots=True)
class _Extent:
    """One that launches have in common, and its greatest value."""

    dim: Dim
    cluster_size: int | None
    limit: int

    def padded(self, needed: int) -> int:
        """A value that nearby sizes share. Spare blocks leave at once, but spare rows are computed."""
        if self.cluster_size is None:
            return min(_rounded_up(needed, 4), self.limit)
        clusters = _rounded_up(-(-max(needed, _MIN_BLOCKS) // self.cluster_size), 3)
        return min(clusters * self.cluster_size, self.limit)


class CudaRunner(Runner):
    def __init__(
        self,
        launches: Sequence[BoundLaunch],
        *,
        spans: Mapping[Buffer, Span],
        limits: Mapping[str, int],
        card: cupy.cuda.Device,
        stream: cupy.cuda.Stream,
        architecture: int,
    ) -> None:
        self._launches = launches
        self._spans = spans  # launches hold only addresses, so this keeps their memory allocated
        self._limits = limits
        self._card = card
        self._stream = stream
        self._architecture = architecture
        self._graph: cupy.cuda.Graph | None = None
        self._graphs: dict[tuple[int, ...], cupy.cuda.Graph] = {}  # by padded extents, the least recently used first
        self._has_run = False
        self._last_padded: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())  # extents, and what they are padded to

    @cached_property
    def _extents(self) -> dict[tuple[Dim, int | None], _Extent]:
        kinds = dict.fromkeys((launch.extent, launch.cluster_size) for launch in self._launches)
        return {(dim, size): _Extent(dim, size, expr.interval(dim, self._limits)[1]) for dim, size in kinds}

    @cached_property
    def _needed(self) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
        return compiled([extent.dim for extent in self._varying])

    @cached_property
    def _varying(self) -> list[_Extent]:
        return [extent for extent in self._extents.values() if not isinstance(extent.dim, int)]

    @cached_property
    def _extent_of_each(self) -> Callable[[tuple[int, ...]], list[int]]:
        """A function from the values of `_varying` to the extent of each launch."""
        fixed = [extent for extent in self._extents.values() if isinstance(extent.dim, int)]
        places = {(each.dim, each.cluster_size): place for place, each in enumerate([*self._varying, *fixed])}
        chosen = [places[launch.extent, launch.cluster_size] for launch in self._launches]
        fixed_values = tuple(extent.limit for extent in fixed)
        return lambda values: list(map((values + fixed_values).__getitem__, chosen))

    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        self._card.use()
        self._enqueue(self._extent_of_each(self._needed(sizes)))
        return self._fetch(readback)

    def repeat(self, sizes: Mapping[str, int]) -> None:
        """One graph launch from the second call on. The first has the same grids, and so the same results."""
        self._card.use()
        needed = self._needed(sizes)
        if needed != self._last_padded[0]:
            self._last_padded = (needed, tuple(map(_Extent.padded, self._varying, needed)))
        key = self._last_padded[1]
        graph = self._graphs.pop(key, None)
        if graph is None:
            extents = self._extent_of_each(key)
            if self._has_run and len(extents) >= _MIN_LAUNCHES_PER_GRAPH:
                # Another library breaks a capture if it waits for the whole card. Any other fault shows again below.
                with suppress(RuntimeError, BackendError):
                    graph = self._capture(extents)
            self._has_run = True
            if graph is None:
                self._enqueue(extents)
                return
            if len(self._graphs) >= _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        graph.launch(self._stream)

    def replay(self, readback: Span | None) -> Fetch:
        self._card.use()
        if self._graph is None:
            self._graph = self._capture([expr.interval(launch.extent, self._limits)[1] for launch in self._launches])
        self._graph.launch(self._stream)
        return self._fetch(readback)

    def _enqueue(self, extents: Sequence[int]) -> None:
        for launch, extent in zip(self._launches, extents, strict=True):
            launch.enqueue(extent)

    def _capture(self, extents: Sequence[int]) -> cupy.cuda.Graph:
        with CAPTURING:
            self._stream.begin_capture()
            try:
                self._enqueue(extents)
            finally:
                graph = self._stream.end_capture()
        return graph

    def _fetch(self, readback: Span | None) -> Fetch:
        done = cupy.cuda.Event(disable_timing=True)
        done.record(self._stream)

        def fetch() -> np.ndarray:
            done.synchronize()
            contents = ctypes.string_at(address(readback), readback.size) if readback else b""
            return np.frombuffer(contents, np.uint8)

        return fetch

    def time_launches(self, sizes: Mapping[str, int]) -> list[float]:
        self._card.use()
        pause = load_plain_kernel("pause", self._architecture, self._card.id)
        calls = [partial(launch.enqueue, int(expr.evaluate(launch.extent, sizes))) for launch in self._launches]
        times = []
        for start in range(0, len(calls), _LAUNCHES_PER_TIMING_BATCH):
            times += self._time_batch(calls[start : start + _LAUNCHES_PER_TIMING_BATCH], pause)
        return times

    def _time_batch(self, calls: Sequence[Callable[[], None]], pause: Any) -> list[float]:
        """The device pauses until the whole batch is queued, so that no time includes a wait for the host."""
        events = [cupy.cuda.Event() for _ in range(len(calls) + 1)]
        cycles = np.int64(_MAX_CYCLES_TO_QUEUE * len(events))
        pause((1,), (1,), (cycles,), stream=self._stream)
        events[0].record(self._stream)
        for call, event in zip(calls, events[1:], strict=True):
            call()
            event.record(self._stream)
        events[-1].synchronize()
        return [1e3 * cupy.cuda.get_elapsed_time(start, end) for start, end in pairwise(events)]
