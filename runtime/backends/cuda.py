"""CUDA through cupy and NVRTC. A replay is one graph launch."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from importlib.resources import files
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from runtime.backends.base import Device, Fetch, Runner, Span
from runtime.errors import BackendError
from runtime.graph import expr
from runtime.ops.matmul import LIBRARY_BYTES, STAGING_BYTES
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.scalar import Buffer

try:
    import cupy
    from cuda.bindings import driver

    from runtime.backends.cublas import Cublas
    from runtime.backends.nvrtc import checked, compile_all, compile_source
except ImportError as error:
    raise BackendError(
        "the cuda backend needs cupy; install the extra: pip install '.[cuda13]' or '.[cuda12]'"
    ) from error

_DLPACK_CUDA = 2
_OPERATIONS_PER_CLOCK = {70: 1024, 75: 1024, 80: 2048, 86: 1024, 89: 1024, 90: 4096}  # of a multiprocessor, at most
_TIMED_AT_ONCE, _CYCLES_TO_QUEUE = 128, 80_000  # launches, and the most that the host needs for each
_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


@lru_cache(maxsize=1024)
def _function(binary: bytes, _device: int, shared_bytes: int) -> Any:
    module = cupy.cuda.function.Module()
    module.load(binary)
    function = module.get_function("kernel")  # which keeps its module loaded
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared_bytes:
        checked(driver.cuFuncSetAttribute(driver.CUfunction(function.ptr), attribute, shared_bytes))
    return function


def _address(span: Span) -> int:
    return int(span.memory.ptr) + span.offset


def _is_turned(part: np.ndarray) -> bool:
    return part.ndim == 2 and part.flags.f_contiguous and not part.flags.c_contiguous


class CudaDevice(Device):
    def __init__(self) -> None:
        try:
            self.card = cupy.cuda.Device()
            properties = cupy.cuda.runtime.getDeviceProperties(self.card.id)
            self.stream = cupy.cuda.Stream(non_blocking=True)
        except RuntimeError as error:
            raise BackendError(
                f"no CUDA device is usable ({error}); install an NVIDIA driver, or use another backend"
            ) from error
        self.name = properties["name"].decode()
        architecture = 10 * properties["major"] + properties["minor"]
        self.target = Target(
            "cuda", architecture, properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"]
        )
        self.cublas: Cublas | None = None
        if each := _OPERATIONS_PER_CLOCK.get(architecture):
            self.matmul_rate = each * self.target.multiprocessors * self.card.attributes["ClockRate"] / 1e3

    def allocate(self, size: int) -> Span:
        self.card.use()
        try:
            span = Span(cupy.cuda.Memory(size), 0, size)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise BackendError(
                f"{self.name} cannot allocate {size >> 20} MiB ({error}); use a shorter context or a smaller batch"
            ) from error
        self.clear(span)
        return span

    def allocate_readback(self, size: int) -> Span:
        """Pinned host memory, which kernels write directly."""
        return Span(cupy.cuda.PinnedMemory(size), 0, size)

    def clear(self, span: Span) -> None:
        cupy.cuda.runtime.memsetAsync(_address(span), 0, span.size, self.stream.ptr)

    def _view(self, span: Span, dtype: Any, shape: tuple[int, ...]) -> Any:
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(span.memory, span.offset))

    def write(self, span: Span, array: Any) -> None:
        self.card.use()
        if isinstance(array, cupy.ndarray):
            with self.stream:
                self._view(span, array.dtype, array.shape)[...] = array
        elif array.size:  # from pageable memory, the copy has left the array when the call returns
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(
                _address(span), array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
            )

    def copy(self, span: Span, source: Span, size: int) -> None:
        self.card.use()
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(_address(span), _address(source), size, runtime.memcpyDeviceToDevice, self.stream.ptr)

    def read(self, span: Span, dtype: np.dtype, shape: tuple[int, ...], *, to_host: bool = True) -> Any:
        runtime = cupy.cuda.runtime
        with self.stream:
            array = np.empty(shape, dtype) if to_host else cupy.empty(shape, dtype)
        if array.size:
            to = array.ctypes.data if to_host else array.data.ptr  # type: ignore[union-attr]
            runtime.memcpyAsync(to, _address(span), array.nbytes, runtime.memcpyDefault, self.stream.ptr)
        self.stream.synchronize()
        return array

    def open_library(self) -> None:
        self.cublas = self.cublas or Cublas(self.stream.ptr, self.allocate(LIBRARY_BYTES).memory)

    def upload(self, sizes: Mapping[Buffer, int]) -> dict[Buffer, Span]:
        """In one allocation, since the driver rounds each up to 2 MiB."""
        memory, starts = self.allocate(sum(sizes.values())).memory, accumulate(sizes.values(), initial=0)
        spans = {
            buffer: Span(memory, start, size) for (buffer, size), start in zip(sizes.items(), starts, strict=False)
        }
        turned = [part.size * b.dtype.bitwidth // 8 for b in sizes for part in b.parts if _is_turned(part)]
        staging = self.allocate(min(max(turned), STAGING_BYTES)) if turned else None
        for buffer, place in spans.items():
            for part in buffer.parts:
                part = part.astype(buffer.dtype.numpy(), copy=False)
                if staging and _is_turned(part) and part[:, :1].nbytes <= staging.size:
                    self._write_transposed(place, part.T, staging)
                else:
                    self.write(place, np.ascontiguousarray(part))
                place = place._replace(offset=place.offset + part.nbytes)
        self.stream.synchronize()
        return spans

    def _write_transposed(self, span: Span, array: np.ndarray, staging: Span) -> None:
        """The device transposes far faster than the host."""
        word, step = _WORDS[array.itemsize], staging.size // array[0].nbytes
        for first in range(0, len(array), step):
            rows = array[first : first + step]
            self.write(staging, rows)
            with self.stream:
                self._view(span, word, array.T.shape)[:, first : first + step] = self._view(staging, word, rows.shape).T

    def adopt(self, feed: Any) -> Any | None:
        if not hasattr(feed, "__dlpack_device__") or tuple(feed.__dlpack_device__()) != (_DLPACK_CUDA, self.card.id):
            return None
        with self.stream:
            array = cupy.from_dlpack(feed)  # which makes our stream wait for the producer's
        self.stream.synchronize()
        return array

    def load(
        self, launches: Sequence[Launch | Gemm], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> Runner:
        return _Runner(self, launches, spans, limits)


def _tensor_map(span: Span, width: int, rows: int) -> Any:
    """16-bit numbers in rows of `width`, which the copy engine fetches as hopper.cu's panels of `rows` rows."""
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            _address(span),
            [driver.cuuint64_t(width), driver.cuuint64_t(span.size // (2 * width))],
            [driver.cuuint64_t(2 * width)],
            [driver.cuuint32_t(64), driver.cuuint32_t(rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


class _Kernel:
    def __init__(self, device: CudaDevice, launch: Launch, binary: bytes, spans: list[Span], overlaps: bool) -> None:
        self._loaded = _function(binary, device.card.id, launch.shared_bytes)
        self._function = driver.CUfunction(self._loaded.ptr)
        self._values = np.array(list(map(_address, spans)), np.uint64)
        self._maps = [_tensor_map(spans[slot], width, rows) for slot, width, rows in launch.tiled]
        places = [self._values.ctypes.data + 8 * slot for slot in range(len(spans))]
        self._pointers = np.array(places + [each.getPtr() for each in self._maps], np.uint64)
        self._arguments = self._pointers.ctypes.data
        config = self._config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = launch.threads, launch.shared_bytes
        config.hStream = driver.CUstream(device.stream.ptr)
        if overlaps:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

    def __call__(self, groups: int) -> None:
        self._config.gridDimX = max(groups, 1)
        checked(driver.cuLaunchKernelEx(self._config, self._function, self._arguments, 0))


class _Runner(Runner):
    def __init__(
        self,
        device: CudaDevice,
        launches: Sequence[Launch | Gemm],
        spans: Mapping[Buffer, Span],
        limits: Mapping[str, int],
    ) -> None:
        self._device, self._limits, self._spans = device, limits, spans
        self._extents = [launch.groups if isinstance(launch, Launch) else launch.m for launch in launches]
        self._graph: Any = None
        architecture = device.target.architecture
        binaries = compile_all((launch.source for launch in launches if isinstance(launch, Launch)), architecture)
        self._calls: list[Any] = []
        for index, launch in enumerate(launches):
            if isinstance(launch, Launch):
                # The first kernel waits for all earlier work, so the others may read that work's results early.
                overlaps = architecture >= 90 and index > 0 and isinstance(launches[index - 1], Launch)
                bound = [spans[buffer] for buffer in launch.buffers]
                self._calls.append(_Kernel(device, launch, binaries[launch.source], bound, overlaps))
            else:
                assert device.cublas is not None
                self._calls.append(_library_call(device.cublas, launch, spans))

    def _launch(self, extents: Sequence[int]) -> None:
        for call, extent in zip(self._calls, extents, strict=True):
            call(extent)

    def run(self, sizes: Mapping[str, int], readback: Span | None = None) -> Fetch:
        self._device.card.use()
        self._launch([int(expr.evaluate(extent, sizes)) for extent in self._extents])
        return self._fetch(readback)

    def replay(self, readback: Span) -> Fetch:
        stream = self._device.stream
        self._device.card.use()
        if self._graph is None:
            stream.begin_capture()
            try:
                self._launch([expr.interval(extent, self._limits)[1] for extent in self._extents])
            finally:
                graph = stream.end_capture()
            self._graph = graph
        self._graph.launch(stream)
        return self._fetch(readback)

    def time_launches(self, sizes: Mapping[str, int]) -> list[float]:
        device, times = self._device, []
        source = files("runtime").joinpath("kernels/cuda/pause.cu").read_text().partition("#}")[2]
        pause = _function(compile_source(source, device.target.architecture), device.card.id, 0)
        calls = [
            partial(call, int(expr.evaluate(n, sizes))) for call, n in zip(self._calls, self._extents, strict=True)
        ]
        for start in range(0, len(calls), _TIMED_AT_ONCE):
            batch = calls[start : start + _TIMED_AT_ONCE]
            marks = [cupy.cuda.Event() for _ in range(len(batch) + 1)]
            pause((1,), (1,), (np.int64(_CYCLES_TO_QUEUE * len(marks)),), stream=device.stream)
            marks[0].record(device.stream)
            for call, mark in zip(batch, marks[1:], strict=True):
                call()
                mark.record(device.stream)
            marks[-1].synchronize()
            times += [1e3 * cupy.cuda.get_elapsed_time(*pair) for pair in pairwise(marks)]
        return times

    def _fetch(self, readback: Span | None) -> Fetch:
        done = cupy.cuda.Event(disable_timing=True)
        done.record(self._device.stream)

        def fetch() -> np.ndarray:
            done.synchronize()
            return np.frombuffer(ctypes.string_at(_address(readback), readback.size) if readback else b"", np.uint8)

        return fetch


def _library_call(cublas: Cublas, gemm: Gemm, spans: Mapping[Buffer, Span]) -> Any:
    x, weight, out = (_address(spans[buffer]) for buffer in (gemm.x, gemm.weight, gemm.out))
    return lambda m: cublas.gemm(gemm.x.dtype, x=x, weight=weight, out=out, m=m, n=gemm.n, k=gemm.k)
