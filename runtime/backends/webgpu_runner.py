"""Running a plan on a WebGPU queue. A replay is one submit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat

import numpy as np
import wgpu

from runtime.backends import wgpu_native
from runtime.backends.base import Fetch, Runner, Span
from runtime.backends.webgpu_adapters import translate_errors
from runtime.backends.wgpu_native import Dispatch, StagingBuffer
from runtime.errors import BackendError
from runtime.graph import expr
from runtime.graph.compiled import compiled
from runtime.graph.expr import Dim

_MAX_WORKGROUPS_PER_AXIS = 65535
# The device runs a submit while the host encodes the next. It idles until the first, so they start small.
_FIRST_SUBMITS = (8, 16, 32)
_DISPATCHES_PER_SUBMIT = 64
_DISPATCHES_PER_TIMING_BATCH = 1024
_TIMESTAMP_BYTES = 8


@dataclass(frozen=True, slots=True)
class BoundShader:
    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup
    workgroups: Dim

    def dispatch(self, workgroups: int) -> Dispatch:
        """On a grid of at least `workgroups`, with a second axis if one cannot hold them."""
        if workgroups <= _MAX_WORKGROUPS_PER_AXIS:
            return Dispatch(self.pipeline, self.bind_group, workgroups, 1)
        rows = -(-workgroups // _MAX_WORKGROUPS_PER_AXIS)
        columns = -(-workgroups // rows)
        return Dispatch(self.pipeline, self.bind_group, columns, rows)


@dataclass(frozen=True, slots=True)
class _SizedDispatches:
    sizes: Mapping[str, int]
    dispatches: list[Dispatch]


class WebGpuRunner(Runner):
    def __init__(
        self,
        gpu: wgpu.GPUDevice,
        shaders: Sequence[BoundShader],
        *,
        limits: Mapping[str, int],
        staging_buffers: Mapping[wgpu.GPUBuffer, Iterator[StagingBuffer]],
    ) -> None:
        """`staging_buffers` gives, for the memory of each readback, the mappable buffers to copy it to in turn."""
        self._gpu = gpu
        self._shaders = shaders
        self._staging_buffers = staging_buffers
        self._replay_dispatches = [shader.dispatch(expr.interval(shader.workgroups, limits)[1]) for shader in shaders]
        self._last: _SizedDispatches | None = None

    @translate_errors()
    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        dispatches = self._dispatches_for(sizes)
        start = 0
        for count in chain(_FIRST_SUBMITS, repeat(_DISPATCHES_PER_SUBMIT)):
            if start + count >= len(dispatches):
                break
            wgpu_native.submit(self._gpu, dispatches[start : start + count])
            start += count
        return self._submit(dispatches[start:], readback)

    def replay(self, readback: Span | None) -> Fetch:
        return self._submit(self._replay_dispatches, readback)

    @cached_property
    def _workgroups(self) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
        return compiled([shader.workgroups for shader in self._shaders])

    def _dispatches_for(self, sizes: Mapping[str, int]) -> list[Dispatch]:
        if self._last is None or self._last.sizes != sizes:
            dispatches = list(map(BoundShader.dispatch, self._shaders, self._workgroups(sizes)))
            self._last = _SizedDispatches(dict(sizes), dispatches)
        return self._last.dispatches

    @translate_errors()
    def _submit(self, dispatches: list[Dispatch], readback: Span | None) -> Fetch:
        if readback is None:
            wgpu_native.submit(self._gpu, dispatches)
            return lambda: np.zeros(0, np.uint8)
        staging = next(self._staging_buffers[readback.memory])
        submission = staging.submit(dispatches, readback)

        @translate_errors()
        def fetch() -> np.ndarray:
            return np.frombuffer(staging.read_after(submission), np.uint8)

        return fetch

    @translate_errors()
    def time_launches(self, sizes: Mapping[str, int]) -> list[float]:
        if "timestamp-query" not in self._gpu.features:
            raise BackendError("this adapter has no timestamps, so its launches cannot be timed")
        microseconds_per_tick = wgpu_native.microseconds_per_tick(self._gpu)
        dispatches = self._dispatches_for(sizes)
        times: list[float] = []
        for start in range(0, len(dispatches), _DISPATCHES_PER_TIMING_BATCH):
            ticks = self._count_ticks(dispatches[start : start + _DISPATCHES_PER_TIMING_BATCH])
            times += (ticks * microseconds_per_tick).tolist()
        return times

    def _count_ticks(self, dispatches: Sequence[Dispatch]) -> np.ndarray:
        """Run each dispatch in a compute pass of its own, between two timestamps."""
        gpu = self._gpu
        count = 2 * len(dispatches)
        encoder = gpu.create_command_encoder()
        queries = gpu.create_query_set(type="timestamp", count=count)
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        resolved = gpu.create_buffer(size=count * _TIMESTAMP_BYTES, usage=usage)
        for index, dispatch in enumerate(dispatches):
            writes = {
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * index,
                "end_of_pass_write_index": 2 * index + 1,
            }
            wgpu_native.encode_pass(encoder.begin_compute_pass(timestamp_writes=writes), [dispatch])
        encoder.resolve_query_set(queries, 0, count, resolved, 0)
        gpu.queue.submit([encoder.finish()])
        timestamps = np.frombuffer(wgpu_native.read(gpu, Span(resolved, 0, resolved.size)), np.int64)
        return timestamps[1::2] - timestamps[::2]
