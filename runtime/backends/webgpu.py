"""WebGPU through wgpu. Pipelines and bind groups are made once, and a replay is one submit."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from itertools import cycle
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import wgpu

from runtime.backends.base import Device, Fetch, Runner, Span
from runtime.backends.tuned_routes import tuned_routes
from runtime.backends.vendors import multiprocessors
from runtime.backends.wgpu_native import Dispatch, dispatch, microseconds_per_tick, read_after, submit, trusted_module
from runtime.errors import BackendError
from runtime.graph import expr
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.scalar import Buffer

_GROUPS_PER_AXIS = 65535
_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_FEATURES = ("shader-f16", "shader-int64", "subgroup", "timestamp-query")
_UPLOAD_BYTES = 64 << 20
_TIMED_AT_ONCE = 1024
_RUN_AT_ONCE = 64  # dispatches, which the device runs while the next are encoded


@cache
def adapters() -> list[Any]:
    """The usable adapters, best first."""
    if os.name == "posix":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # or Mesa complains on standard error
    try:
        found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] != "OpenGL"]
    except RuntimeError:
        return []
    return sorted(found, key=lambda each: (*_PREFERENCE, each.info["adapter_type"]).index(each.info["adapter_type"]))


@cache
def _shared_device(adapter: Any) -> Any:
    features = [name for name in _FEATURES if name in adapter.features]
    return adapter.request_device_sync(required_features=features, required_limits=adapter.limits)


@lru_cache(maxsize=1024)
def _pipeline(gpu: Any, source: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
    entries = [
        {
            "binding": slot,
            "visibility": wgpu.ShaderStage.COMPUTE,
            "buffer": {"type": "storage" if flag else "read-only-storage"},
        }
        for slot, flag in enumerate(writable)
    ]
    layout = gpu.create_bind_group_layout(entries=entries)
    stage = {"module": trusted_module(gpu, source), "entry_point": "main"}
    return gpu.create_compute_pipeline(
        layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]), compute=stage
    ), layout


@contextmanager
def _reported() -> Iterator[None]:
    """A lost device and exhausted memory as the project's own error. A later session gets a new device."""
    try:
        yield
    except wgpu.GPUError as error:
        if "device is lost" in str(error):
            _shared_device.cache_clear()
            raise BackendError("the WebGPU device was lost; open the model again") from error
        if isinstance(error, wgpu.GPUOutOfMemoryError):
            raise BackendError(
                "the WebGPU device is out of memory; use a shorter context or a smaller batch"
            ) from error
        raise


class WebGpuDevice(Device):
    def __init__(self, lowered: Mapping[str, int], choice: str = "", *, hardware_only: bool = False) -> None:
        """`choice` is an adapter's place in `adapters`, or a part of its name."""
        usable = [each for each in adapters() if not hardware_only or each.info["adapter_type"] != "CPU"]
        if not usable:
            raise BackendError(
                "no WebGPU adapter was found; install a Vulkan, Metal or DirectX 12 driver, or use the cpu backend"
            )
        names = [each.info["device"] for each in usable]
        fitting = (
            n for n, name in enumerate(names) if (choice == str(n) if choice.isdigit() else choice in name.lower())
        )
        if (place := next(fitting, None)) is None:
            listed = ", ".join(f"webgpu:{n} ({name})" for n, name in enumerate(names))
            raise BackendError(f"no WebGPU adapter matches {choice!r}; choose from {listed}")
        self.gpu = _shared_device(usable[place])
        limits, info = self.gpu.limits, usable[place].info
        self.name = info["device"]
        self.readbacks: WeakKeyDictionary[Any, Iterator[Any]] = WeakKeyDictionary()
        target = Target(
            "webgpu",
            multiprocessors=multiprocessors(info["vendor_id"], info["adapter_type"], self.name),
            shared_bytes=16 << 10,
            float16="shader-f16" in self.gpu.features,
            int64="shader-int64" in self.gpu.features,
            subgroups="subgroup" in self.gpu.features,
            binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
            bindings=limits["max-storage-buffers-per-shader-stage"],
            tuned_routes=tuned_routes(self.name),
            loop_iterations=65535 if "llvmpipe" in self.name else 1 << 62,  # Mesa then leaves the loop without a word
        )
        least: dict[str, Any] = {name: min(limit, getattr(target, name)) for name, limit in lowered.items()}
        target = replace(target, **least)
        self.target = replace(target, binding_bytes=target.binding_bytes // 256 * 256)

    def allocate(self, size: int) -> Span:
        size, usage = -(-size // 16) * 16, wgpu.BufferUsage
        try:
            with _reported():
                memory = self.gpu.create_buffer(size=size, usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST)
            return Span(memory, 0, size)
        except wgpu.GPUError as error:
            raise BackendError(
                f"{self.name} cannot allocate {size >> 20} MiB; use a shorter context or a smaller batch"
            ) from error

    def allocate_readback(self, size: int) -> Span:
        """The host reads it through copies, which take turns. At most two are in flight."""
        span, usage = self.allocate(size), wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
        self.readbacks[span.memory] = cycle([self.gpu.create_buffer(size=span.size, usage=usage) for _ in range(3)])
        return span

    @_reported()
    def clear(self, span: Span) -> None:
        encoder = self.gpu.create_command_encoder()
        encoder.clear_buffer(span.memory, span.offset, span.size)
        self.gpu.queue.submit([encoder.finish()])

    @_reported()
    def write(self, span: Span, array: Any) -> None:
        raw = array.reshape(-1).view(np.uint8)
        if raw.size:
            self.gpu.queue.write_buffer(
                span.memory, span.offset, np.pad(raw, (0, -raw.size % 4)) if raw.size % 4 else raw
            )

    @_reported()
    def copy(self, span: Span, source: Span, size: int) -> None:
        encoder = self.gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(source.memory, source.offset, span.memory, span.offset, -(-size // 4) * 4)
        self.gpu.queue.submit([encoder.finish()])

    @_reported()
    def copy_at_full_speed(self, span: Span, source: Span, times: int) -> None:
        text = files("runtime").joinpath("kernels/webgpu/copy.wgsl").read_text()
        pipeline, layout = _pipeline(self.gpu, text, (True, False))
        entries = [{"binding": slot, "resource": {"buffer": each.memory}} for slot, each in enumerate((span, source))]
        bindings = self.gpu.create_bind_group(layout=layout, entries=entries)
        submit(self.gpu, [(pipeline, bindings, span.size // 4096, 1)] * times)

    @_reported()
    def read(self, span: Span, dtype: np.dtype, shape: tuple[int, ...], *, to_host: bool = True) -> Any:
        count = int(np.prod(shape))
        raw = (
            self.gpu.queue.read_buffer(span.memory, span.offset, -(-count * dtype.itemsize // 4) * 4) if count else b""
        )
        return np.frombuffer(raw, dtype, count).reshape(shape).copy()

    @_reported()
    def upload(self, sizes: Mapping[Buffer, int]) -> dict[Buffer, Span]:
        return {buffer: self._upload(buffer, size) for buffer, size in sizes.items()}

    def _upload(self, buffer: Buffer, size: int) -> Span:
        span, dtype = self.allocate(size), buffer.dtype.numpy()
        whole = buffer.parts[0] if len(buffer.parts) == 1 else np.concatenate(buffer.parts)
        raw = np.ascontiguousarray(whole, dtype).reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _UPLOAD_BYTES):
            self.write(span._replace(offset=start), raw[start : start + _UPLOAD_BYTES])
            self.gpu.queue.submit([])  # frees the staging memory
        return span

    @_reported()
    def load(
        self, launches: Sequence[Launch | Gemm], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> Runner:
        return _Runner(self, [launch for launch in launches if isinstance(launch, Launch)], spans, limits)


def _grid(groups: int) -> tuple[int, int]:
    rows = max(-(-groups // _GROUPS_PER_AXIS), 1)
    return -(-groups // rows), rows


class _Runner(Runner):
    def __init__(
        self, device: WebGpuDevice, launches: list[Launch], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> None:
        gpu, most, self._readbacks = device.gpu, device.target.binding_bytes, device.readbacks
        self._gpu, self._groups = gpu, [launch.groups for launch in launches]
        self._bound = []
        for launch in launches:
            pipeline, layout = _pipeline(gpu, launch.source, launch.writable)
            entries = [
                {
                    "binding": slot,
                    "resource": {"buffer": memory, "offset": offset + start, "size": min(size - start, most)},
                }
                for slot, (start, (memory, offset, size)) in enumerate(
                    zip(launch.starts, map(spans.__getitem__, launch.buffers), strict=True)
                )
            ]
            self._bound.append((pipeline, gpu.create_bind_group(layout=layout, entries=entries)))
        self._full = self._with_grids(expr.interval(groups, limits)[1] for groups in self._groups)
        self._latest: tuple[Mapping[str, int] | None, list[Dispatch]] = None, []

    def _with_grids(self, counts: Iterable[int]) -> list[Dispatch]:
        return [(*bound, *_grid(count)) for bound, count in zip(self._bound, counts, strict=True)]

    def _fitting(self, sizes: Mapping[str, int]) -> list[Dispatch]:
        if self._latest[0] != sizes:
            self._latest = dict(sizes), self._with_grids(int(expr.evaluate(groups, sizes)) for groups in self._groups)
        return self._latest[1]

    @_reported()
    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        dispatches, start = self._fitting(sizes), 0
        while start + _RUN_AT_ONCE < len(dispatches):
            submit(self._gpu, dispatches[start : start + _RUN_AT_ONCE])
            start += _RUN_AT_ONCE
        return self._submit(dispatches[start:], readback)

    def replay(self, readback: Span) -> Fetch:
        return self._submit(self._full, readback)

    def time_launches(self, sizes: Mapping[str, int]) -> list[float]:
        gpu, times, usage = self._gpu, [], wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        if "timestamp-query" not in gpu.features:
            raise BackendError("this adapter has no timestamps, so its launches cannot be timed")
        tick = microseconds_per_tick(gpu)
        work = self._fitting(sizes)
        for start in range(0, len(work), _TIMED_AT_ONCE):
            batch, encoder = work[start : start + _TIMED_AT_ONCE], gpu.create_command_encoder()
            marks, ticks = (
                gpu.create_query_set(type="timestamp", count=2 * len(batch)),
                gpu.create_buffer(size=16 * len(batch), usage=usage),
            )
            for n, each in enumerate(batch):
                writes = {
                    "query_set": marks,
                    "beginning_of_pass_write_index": 2 * n,
                    "end_of_pass_write_index": 2 * n + 1,
                }
                dispatch(encoder.begin_compute_pass(timestamp_writes=writes), [each])
            encoder.resolve_query_set(marks, 0, 2 * len(batch), ticks, 0)
            gpu.queue.submit([encoder.finish()])
            times += (np.diff(np.frombuffer(gpu.queue.read_buffer(ticks), np.int64))[::2] * tick).tolist()
        return times

    @_reported()
    def _submit(self, dispatches: list[Dispatch], readback: Span | None) -> Fetch:
        if readback is None:
            submit(self._gpu, dispatches)
            return lambda: np.zeros(0, np.uint8)
        gpu, staging = self._gpu, next(self._readbacks[readback.memory])
        submission = submit(gpu, dispatches, (readback, staging))

        @_reported()
        def fetch() -> np.ndarray:
            if (contents := read_after(gpu, submission, staging)) is None:
                raise wgpu.GPUError("the device is lost")
            return np.frombuffer(contents, np.uint8)

        return fetch
