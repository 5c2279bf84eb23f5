"""The CUDA device, through cupy and NVRTC."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.backends.base import Borrowed, Device, Rows, Runner, Span
from runtime.errors import BackendError, FeedError
from runtime.ops.matmul import LIBRARY_BYTES, STAGING_BYTES
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.repacking import Repacking
from runtime.plan.ir.scalar import Buffer

try:
    import cupy

    from runtime.backends.cublas import Cublas
    from runtime.backends.cuda_host_memory import HostMemory
    from runtime.backends.cuda_kernels import BoundKernel, address, bind_gemm, load_function, load_plain_kernel
    from runtime.backends.cuda_runner import CAPTURING, BoundLaunch, CudaRunner
    from runtime.backends.nvrtc import CompileError, check_architecture, compile_all, nvrtc_version
except ImportError as error:
    raise BackendError(
        "the cuda backend needs cupy; install the extra: pip install '.[cuda13]' or '.[cuda12]'"
    ) from error

_DLPACK_CUDA = 2
_REPACKING_THREADS = 256
# The peak of one multiprocessor in 16-bit matmuls, by architecture.
_OPERATIONS_PER_CLOCK = {70: 1024, 75: 1024, 80: 2048, 86: 1024, 89: 1024, 90: 4096}
_UNSIGNED_BY_SIZE = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
_HOST_MEMORY = HostMemory()


def _is_column_major(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous


class CudaDevice(Device):
    """The current card is a setting of each thread, so every entry point selects this one's."""

    def __init__(self, index: int | None = None, stands_in_for: Target | None = None) -> None:
        """Without an `index` it is the calling thread's current card.

        With `stands_in_for`, it takes the routes, the instructions and the shared memory of that older card.
        """
        try:
            if index is not None and not 0 <= index < (count := cupy.cuda.runtime.getDeviceCount()):
                raise BackendError(f"there is no CUDA device {index}; device_id takes 0 to {count - 1}")
            self.card = cupy.cuda.Device(index)
            self.card.use()
            properties = cupy.cuda.runtime.getDeviceProperties(self.card.id)
            self.stream = cupy.cuda.Stream(non_blocking=True)
        except RuntimeError as error:
            raise BackendError(
                f"no CUDA device is usable ({error}); install an NVIDIA driver, or use another backend"
            ) from error
        self.index = self.card.id
        self.name = properties["name"].decode()
        architecture = 10 * properties["major"] + properties["minor"]
        check_architecture(architecture)
        self._architecture = architecture  # which machine code is made for
        self.target = Target(
            "cuda",
            architecture=architecture,
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"],
        )
        if stands_in_for:
            self._stand_in_for(stands_in_for)
        self.cublas: Cublas | None = None
        if architecture in _OPERATIONS_PER_CLOCK:
            operations_per_clock = _OPERATIONS_PER_CLOCK[architecture] * self.target.multiprocessors
            kilohertz = self.card.attributes["ClockRate"]
            self.matmul_rate = operations_per_clock * kilohertz / 1e3

    def _stand_in_for(self, older: Target) -> None:
        if older.architecture > self._architecture or older.architecture == 90 != self._architecture:
            raise BackendError(f"{self.name} cannot run the routes of compute capability {older.architecture / 10}")
        shared_bytes = min(older.shared_bytes, self.target.shared_bytes)
        self.target = replace(self.target, architecture=older.architecture, shared_bytes=shared_bytes)
        self.name += f" as sm{older.architecture}"

    def describe(self) -> str:
        target = self.target
        return (
            f"compute capability {target.architecture / 10}, {target.multiprocessors} multiprocessors, "
            f"{target.shared_bytes >> 10} KiB of shared memory; driver API {cupy.cuda.runtime.driverGetVersion()}, "
            f"NVRTC {nvrtc_version()}"
        )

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

    def free_bytes(self) -> int:
        free, _total = self.card.mem_info
        return int(free)

    def allocate_readback(self, size: int) -> Span:
        """Pinned host memory, which kernels write directly."""
        self.card.use()
        return Span(cupy.cuda.PinnedMemory(size), 0, size)

    def clear(self, span: Span) -> None:
        self.card.use()
        cupy.cuda.runtime.memsetAsync(address(span), 0, span.size, self.stream.ptr)

    def _view(self, span: Span, dtype: Any, shape: tuple[int, ...]) -> Any:
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(span.memory, span.offset))

    def write(self, span: Span, array: Any) -> None:
        self.card.use()
        if array.size:  # the copy has left a pageable array when the call returns, and any other after a fence
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(
                address(span), array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
            )

    def writer(self, span: Span, array: np.ndarray) -> Callable[[], object]:
        runtime = cupy.cuda.runtime
        arguments = (address(span), array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream.ptr)

        def write(_alive: object = (span, array)) -> None:
            self.card.use()
            runtime.memcpyAsync(*arguments)

        return write

    def copy(self, span: Span, source: Span, size: int) -> None:
        self.card.use()
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(address(span), address(source), size, runtime.memcpyDeviceToDevice, self.stream.ptr)

    def copy_rows(self, destination: Rows, source: Rows, *, count: int, width: int) -> None:
        self.card.use()
        runtime = cupy.cuda.runtime
        runtime.memcpy2DAsync(
            *(address(destination.first), destination.pitch),
            *(address(source.first), source.pitch),
            *(width, count, runtime.memcpyDeviceToDevice, self.stream.ptr),
        )

    def fence(self) -> Callable[[], object]:
        self.card.use()
        event = cupy.cuda.Event(disable_timing=True)
        event.record(self.stream)
        wait: Callable[[], object] = event.synchronize
        return wait

    def synchronize(self) -> None:
        with CAPTURING:
            self.card.synchronize()

    def read(self, span: Span, dtype: np.dtype, shape: tuple[int, ...], *, to_host: bool = True) -> Any:
        self.card.use()
        runtime = cupy.cuda.runtime
        array: Any
        if to_host:
            array = _HOST_MEMORY.empty(shape, np.dtype(dtype))
        else:
            with self.stream:
                array = cupy.empty(shape, dtype)
        if array.size:
            destination = array.ctypes.data if to_host else array.data.ptr
            runtime.memcpyAsync(destination, address(span), array.nbytes, runtime.memcpyDefault, self.stream.ptr)
        self.stream.synchronize()
        return array

    def open_library(self) -> None:
        if self.cublas is None:
            self.cublas = Cublas(self.stream.ptr, self.allocate(LIBRARY_BYTES).memory)

    def upload(self, sizes: Mapping[Buffer, int]) -> dict[Buffer, Span]:
        """In one allocation, since the driver rounds each up to 2 MiB."""
        memory = self.allocate(sum(sizes.values())).memory
        spans = {}
        offset = 0
        for buffer, size in sizes.items():
            spans[buffer] = Span(memory, offset, size)
            offset += size
        staging = self._allocate_staging(sizes)
        for buffer, span in spans.items():
            if buffer.repacking and staging:
                self._write_repacked(span, buffer.parts, buffer.repacking, staging)
            else:
                self._write_parts(span, buffer, staging)
        self.stream.synchronize()
        return spans

    def _allocate_staging(self, buffers: Iterable[Buffer]) -> Span | None:
        """Memory through which parts are transposed or repacked, if any are."""
        sizes = []
        for buffer in buffers:
            if buffer.repacking:
                sizes += [part.nbytes for part in buffer.parts]
            else:
                sizes += [part.size * buffer.dtype.bitwidth // 8 for part in buffer.parts if _is_column_major(part)]
        return self.allocate(min(max(sizes), STAGING_BYTES)) if sizes else None

    def _write_parts(self, span: Span, buffer: Buffer, staging: Span | None) -> None:
        """Write a constant's parts one after another, each in row-major order."""
        for part in buffer.parts:
            part = part.astype(buffer.dtype.numpy(), copy=False)
            if staging and _is_column_major(part) and part[:, :1].nbytes <= staging.size:
                self._write_transposed(span, part.T, staging)
            else:
                self.write(span, np.ascontiguousarray(part))
            span = span._replace(offset=span.offset + part.nbytes)

    def _write_transposed(self, span: Span, array: np.ndarray, staging: Span) -> None:
        """Write `array.T` in slices that fit `staging`. The device transposes far faster than the host."""
        dtype = _UNSIGNED_BY_SIZE[array.itemsize]
        step = staging.size // array[0].nbytes
        for first in range(0, len(array), step):
            rows = array[first : first + step]
            self.write(staging, rows)
            with self.stream:
                columns = self._view(staging, dtype, rows.shape).T
                self._view(span, dtype, array.T.shape)[:, first : first + step] = columns

    def _write_repacked(self, span: Span, parts: Sequence[np.ndarray], repacking: Repacking, staging: Span) -> None:
        """The rows of `parts` are a weight's columns. As many as fit `staging` are repacked at a time."""
        repack = load_plain_kernel("repack", self._architecture, self.card.id)
        piece_units = repacking.piece_bytes // 2
        layout = (repacking.columns, repacking.steps, piece_units, repacking.field_bits, repacking.span)
        destination = address(span)
        for part in parts:
            column_bytes = part[:1].nbytes
            for columns in np.array_split(part, -(-len(part) // (staging.size // column_bytes))):
                self.write(staging, np.ascontiguousarray(columns))
                blocks = -(-len(columns) * repacking.steps * piece_units // _REPACKING_THREADS)
                pointers = map(np.uint64, (destination, address(staging)))
                sizes = map(np.int32, (len(columns), column_bytes, *layout))
                repack((blocks,), (_REPACKING_THREADS,), (*pointers, *sizes), stream=self.stream)
                destination += len(columns) * repacking.piece_bytes

    def adopt(self, feed: Any) -> Borrowed | None:
        if not hasattr(feed, "__dlpack_device__") or tuple(feed.__dlpack_device__()) != (_DLPACK_CUDA, self.card.id):
            return None
        self.card.use()
        # cupy, as a producer, takes the current stream for its own, and below that is ours.
        self.stream.wait_event(cupy.cuda.get_current_stream().record())
        with self.stream:
            array = feed if type(feed) is cupy.ndarray else cupy.from_dlpack(feed)  # which waits for any other
            if not array.flags.c_contiguous:
                array = array.copy(order="C")
        span = Span(cupy.cuda.UnownedMemory(array.data.ptr, array.nbytes, array, self.index), 0, array.nbytes)
        return Borrowed(span, array.dtype, array.shape)

    def span_at(self, address: int, size: int) -> Span:
        self.card.use()
        if size:
            attributes = cupy.cuda.runtime.pointerGetAttributes(address)
            if not attributes.devicePointer or attributes.device != self.index:
                raise FeedError(f"address {address:#x} is not in the memory of CUDA device {self.index}")
        return Span(cupy.cuda.UnownedMemory(address, size, None, self.index), 0, size)

    def address_of(self, span: Span) -> int:
        return address(span)

    def export(self, array: Borrowed, owner: object, options: Mapping[str, Any]) -> Any:
        self.card.use()
        memory = cupy.cuda.UnownedMemory(address(array.span), array.span.size, owner, self.index)
        with self.stream:
            return self._view(Span(memory, 0, array.span.size), array.dtype, array.shape).__dlpack__(**options)

    def load(
        self, launches: Sequence[Launch | Gemm], spans: Mapping[Buffer, Span], limits: Mapping[str, int]
    ) -> Runner:
        self.card.use()
        architecture = self.target.architecture
        binaries = self._compile([launch for launch in launches if isinstance(launch, Launch)])
        bound = []
        for index, launch in enumerate(launches):
            if isinstance(launch, Launch):
                # The first kernel waits for all earlier work, so the others may read that work's results early.
                follows_kernel = index > 0 and isinstance(launches[index - 1], Launch)
                kernel = BoundKernel(
                    launch,
                    load_function(binaries[launch.source], self.card.id, launch.shared_bytes),
                    [spans[buffer] for buffer in launch.buffers],
                    stream=self.stream.ptr,
                    overlaps_previous=architecture >= 90 and follows_kernel,
                )
                bound.append(BoundLaunch(kernel, launch.groups, launch.kernel.options.cluster_size))
            else:
                assert self.cublas is not None
                bound.append(BoundLaunch(bind_gemm(self.cublas, launch, spans), launch.m, cluster_size=None))
        return CudaRunner(
            bound, spans=spans, limits=limits, card=self.card, stream=self.stream, architecture=self._architecture
        )

    def _compile(self, launches: Sequence[Launch]) -> dict[str, bytes]:
        """The machine code for each launch's source. It has only the instructions of the card that was planned for."""
        planned_for = str(10 * self.target.architecture)
        by_text = {launch.source.replace("__CUDA_ARCH__", planned_for): launch for launch in launches}
        try:
            binaries = compile_all(by_text, self._architecture)
        except CompileError as error:
            raise by_text[error.source].compile_error(self.name, str(error)) from error
        return {launch.source: binaries[text] for text, launch in by_text.items()}
