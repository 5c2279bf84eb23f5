"""What wgpu's native library offers and its Python interface does not. This is why wgpu's version is capped."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from runtime.backends.base import Span

RUNTIME_CHECKS = 0

Dispatch = tuple[Any, Any, int, int]  # a pipeline, its bind group, and the grid


def trusted_module(gpu: Any, source: str) -> Any:
    """A shader without a clamp on each index and a counter in each loop. Kernels clamp what comes from data."""
    code = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(source))
    code[0].chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", code)
    descriptor = _api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain, label=_api.to_c_string_view(""))
    return _api.GPUShaderModule(
        "", _api.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, RUNTIME_CHECKS), gpu
    )


def _record(compute: Any, dispatches: Iterable[Dispatch]) -> None:
    """wgpu's wrappers take longer than most dispatches run."""
    choose, bind, last = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup, None
    launch, nothing = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL
    for pipeline, bindings, columns, rows in dispatches:
        if pipeline is not last:
            choose(compute, (last := pipeline)._internal)
        bind(compute, 0, bindings._internal, 0, nothing)
        launch(compute, columns, rows, 1)


def dispatch(compute: Any, dispatches: Iterable[Dispatch]) -> None:
    _record(compute._internal, dispatches)
    compute.end()


def submit(gpu: Any, dispatches: Iterable[Dispatch], copy: tuple[Span, Any] | None = None) -> int:
    """Queue dispatches, and after them a copy of a span to a buffer. Returns the submission's number."""
    native = _api.libf
    with ExitStack() as made:
        encoder = native.wgpuDeviceCreateCommandEncoder(gpu._internal, ffi.NULL)
        made.callback(lib.wgpuCommandEncoderRelease, encoder)
        compute = native.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        made.callback(lib.wgpuComputePassEncoderRelease, compute)
        _record(compute, dispatches)
        native.wgpuComputePassEncoderEnd(compute)
        if copy:
            (memory, offset, size), staging = copy
            native.wgpuCommandEncoderCopyBufferToBuffer(encoder, memory._internal, offset, staging._internal, 0, size)
        commands = native.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        made.callback(lib.wgpuCommandBufferRelease, commands)
        return int(native.wgpuQueueSubmitForIndex(gpu.queue._internal, 1, [commands]))


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _note_mapping(status: int, _message: Any, outcome: Any, _unused: Any) -> None:
    ffi.cast("int *", outcome)[0] = status


def read_after(gpu: Any, submission: int, staging: Any) -> bytes | None:
    """A buffer's bytes, or None if it cannot be mapped. wgpu's own mapping would wait for later submissions too."""
    outcome, native = ffi.new("int *"), _api.libf
    mode, index = lib.WGPUCallbackMode_AllowProcessEvents, ffi.new("WGPUSubmissionIndex *", submission)
    callback = {"mode": mode, "callback": _note_mapping, "userdata1": outcome}
    native.wgpuBufferMapAsync(staging._internal, lib.WGPUMapMode_Read, 0, staging.size, callback)
    try:
        while not outcome[0]:
            native.wgpuDevicePoll(gpu._internal, True, index)
        if outcome[0] != lib.WGPUMapAsyncStatus_Success:
            return None
        return bytes(ffi.buffer(native.wgpuBufferGetMappedRange(staging._internal, 0, staging.size), staging.size))
    finally:
        if outcome[0] in (0, lib.WGPUMapAsyncStatus_Success):  # also ends a mapping that an interrupt left pending
            native.wgpuBufferUnmap(staging._internal)


def microseconds_per_tick(gpu: Any) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)) / 1e3
