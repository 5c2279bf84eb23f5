"""The WebGPU device, through wgpu. Pipelines and bind groups are made once, when a plan is loaded."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import cycle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import wgpu

from runtime.backends import wgpu_native
from runtime.backends.base import COPY_ALIGNMENT, Device, Runner, Span
from runtime.backends.webgpu_adapters import choose_adapter, describe, shared_device, target_of, translate_errors
from runtime.backends.webgpu_runner import BoundShader, WebGpuRunner
from runtime.backends.wgpu_native import StagingBuffer
from runtime.errors import BackendError
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.scalar import Buffer

_ALLOCATION_ALIGNMENT = 16
_UPLOAD_CHUNK_BYTES = 64 << 20
_COPY_BYTES_PER_WORKGROUP = 4096  # in copy.wgsl
_STAGING_BUFFERS_PER_READBACK = 3  # at most two are in flight


class _Shader(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


@lru_cache(maxsize=1024)
def compile_shader(gpu: wgpu.GPUDevice, source: str, writable: tuple[bool, ...]) -> _Shader:
    """`writable` has an entry for each binding."""
    entries = [
        {
            "binding": slot,
            "visibility": wgpu.ShaderStage.COMPUTE,
            "buffer": {"type": "storage" if is_writable else "read-only-storage"},
        }
        for slot, is_writable in enumerate(writable)
    ]
    layout = gpu.create_bind_group_layout(entries=entries)
    stage = {"module": wgpu_native.trusted_module(gpu, source), "entry_point": "main"}
    pipeline_layout = gpu.create_pipeline_layout(bind_group_layouts=[layout])
    return _Shader(gpu.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class WebGpuDevice(Device):
    def __init__(self, adapter_limits: Mapping[str, int], choice: str = "", *, hardware_only: bool = False) -> None:
        adapter = choose_adapter(choice, hardware_only=hardware_only)
        self.gpu = shared_device(adapter)
        self.name = adapter.info["device"]
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self.target = target_of(adapter, self.gpu, adapter_limits)
        self._adapter = adapter
        self._staging_buffers: WeakKeyDictionary[wgpu.GPUBuffer, Iterator[StagingBuffer]] = WeakKeyDictionary()

    def describe(self) -> str:
        return describe(self._adapter, self.target)

    @property
    def address_space(self) -> Hashable:
        return id(self.gpu)

    def allocate(self, size: int) -> Span:
        size = _round_up(size, _ALLOCATION_ALIGNMENT)
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        refusal = f"{self.name} cannot allocate {size >> 20} MiB; use a shorter context or a smaller batch"
        if size > self.target.buffer_bytes:
            raise BackendError(refusal)
        try:
            with translate_errors():
                memory = self.gpu.create_buffer(size=size, usage=usage)
        except wgpu.GPUError as error:
            raise BackendError(refusal) from error
        return Span(memory, 0, size)

    def allocate_readback(self, size: int) -> Span:
        """The host cannot map a storage buffer, so it reads copies in staging buffers, which it uses in turn."""
        span = self.allocate(size)
        buffers = [StagingBuffer(self.gpu, span.size) for _ in range(_STAGING_BUFFERS_PER_READBACK)]
        self._staging_buffers[span.memory] = cycle(buffers)
        return span

    @translate_errors()
    def clear(self, span: Span) -> None:
        wgpu_native.clear(self.gpu, span)

    @translate_errors()
    def write(self, span: Span, array: Any) -> None:
        raw = array.reshape(-1).view(np.uint8)
        padding = -raw.size % COPY_ALIGNMENT
        if padding:
            raw = np.pad(raw, (0, padding))
        if raw.size:
            self.gpu.queue.write_buffer(span.memory, span.offset, raw)

    @translate_errors()
    def copy(self, span: Span, source: Span, size: int) -> None:
        wgpu_native.copy(self.gpu, span, source._replace(size=_round_up(size, COPY_ALIGNMENT)))

    @translate_errors()
    def copy_at_full_speed(self, span: Span, source: Span, times: int) -> None:
        text = files("runtime").joinpath("kernels/webgpu/copy.wgsl").read_text()
        shader = compile_shader(self.gpu, text, (True, False))
        bind_group = self._bind_group(shader, [{"buffer": span.memory}, {"buffer": source.memory}])
        workgroups = span.size // _COPY_BYTES_PER_WORKGROUP
        dispatch = wgpu_native.Dispatch(shader.pipeline, bind_group, columns=workgroups, rows=1)
        wgpu_native.submit(self.gpu, [dispatch] * times)

    @translate_errors()
    def read(self, span: Span, dtype: np.dtype, shape: tuple[int, ...], *, to_host: bool = True) -> Any:
        count = int(np.prod(shape))
        size = _round_up(count * dtype.itemsize, COPY_ALIGNMENT)
        raw = wgpu_native.read(self.gpu, span._replace(size=size)) if count else b""
        return np.frombuffer(raw, dtype, count).reshape(shape).copy()

    @translate_errors()
    def upload(self, sizes: Mapping[Buffer, int]) -> dict[Buffer, Span]:
        return {buffer: self._upload(buffer, size) for buffer, size in sizes.items()}

    def _upload(self, buffer: Buffer, size: int) -> Span:
        span = self.allocate(size)
        contents = buffer.parts[0] if len(buffer.parts) == 1 else np.concatenate(buffer.parts)
        raw = np.ascontiguousarray(contents, buffer.dtype.numpy()).reshape(-1).view(np.uint8)
        for start in range(0, raw.size, _UPLOAD_CHUNK_BYTES):
            self.write(span._replace(offset=start), raw[start : start + _UPLOAD_CHUNK_BYTES])
            self.gpu.queue.submit([])  # frees the staging memory
        return span

    @translate_errors()
    def load(
        self, launches: Sequence[Launch | Gemm], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> Runner:
        shaders = [self._bind(launch, spans) for launch in launches if isinstance(launch, Launch)]
        return WebGpuRunner(self.gpu, shaders, limits=limits, staging_buffers=self._staging_buffers)

    def _bind(self, launch: Launch, spans: Mapping[Buffer, Span]) -> BoundShader:
        try:
            with translate_errors():
                shader = compile_shader(self.gpu, launch.source, launch.writable)
        except wgpu.GPUError as error:
            raise launch.compile_error(self.name, str(error)) from error
        resources = []
        for buffer, start in zip(launch.buffers, launch.starts, strict=True):
            span = spans[buffer]
            size = min(span.size - start, self.target.binding_bytes)
            resources.append({"buffer": span.memory, "offset": span.offset + start, "size": size})
        return BoundShader(shader.pipeline, self._bind_group(shader, resources), launch.groups)

    def _bind_group(self, shader: _Shader, resources: Sequence[Mapping[str, object]]) -> wgpu.GPUBindGroup:
        entries = [{"binding": slot, "resource": resource} for slot, resource in enumerate(resources)]
        return self.gpu.create_bind_group(layout=shader.layout, entries=entries)
