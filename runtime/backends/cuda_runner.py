"""Running a plan on a CUDA stream. A replay is one graph launch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from runtime.backends.base import Fetch, Runner, Span
from runtime.backends.cuda_kernels import address, load_function
from runtime.backends.nvrtc import compile_source
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir.scalar import Buffer

_LAUNCHES_PER_TIMING_BATCH = 128
_MAX_CYCLES_TO_QUEUE = 80_000  # the device's clock cycles that pass while the host queues one launch


@dataclass(frozen=True, slots=True)
class BoundLaunch:
    enqueue: Callable[[int], None]  # takes the value of `extent`
    extent: Dim  # the blocks of a kernel, or the rows of a cuBLAS matmul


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

    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        self._card.use()
        self._enqueue([int(expr.evaluate(launch.extent, sizes)) for launch in self._launches])
        return self._fetch(readback)

    def replay(self, readback: Span) -> Fetch:
        self._card.use()
        if self._graph is None:
            self._graph = self._capture()
        self._graph.launch(self._stream)
        return self._fetch(readback)

    def _enqueue(self, extents: Sequence[int]) -> None:
        for launch, extent in zip(self._launches, extents, strict=True):
            launch.enqueue(extent)

    def _capture(self) -> cupy.cuda.Graph:
        self._stream.begin_capture()
        try:
            self._enqueue([expr.interval(launch.extent, self._limits)[1] for launch in self._launches])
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
        template = files("runtime").joinpath("kernels/cuda/pause.cu").read_text()
        source = template.partition("#}")[2]  # without the opening Jinja comment
        pause = load_function(compile_source(source, self._architecture), self._card.id, 0)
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
