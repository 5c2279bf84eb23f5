"""What wgpu's native library offers and its Python interface does not. This is why wgpu's version is capped."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from runtime.backends.base import Span

RUNTIME_CHECKS = 0


class Dispatch(NamedTuple):
    """A shader and its memory, on a grid of `columns` by `rows` workgroups."""

    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup
    columns: int
    rows: int


class StagingCopy(NamedTuple):
    """A copy of a span to the start of a buffer that the host can map."""

    source: Span
    staging: wgpu.GPUBuffer


def trusted_module(gpu: wgpu.GPUDevice, source: str) -> wgpu.GPUShaderModule:
    """A shader without a clamp on each index and a counter in each loop. Kernels clamp what comes from data."""
    code = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(source))
    code[0].chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", code)
    descriptor = _api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain, label=_api.to_c_string_view(""))
    handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, RUNTIME_CHECKS)
    return _api.GPUShaderModule("", handle, gpu)


def _record(pass_handle: Any, dispatches: Iterable[Dispatch]) -> None:
    """This calls the native library directly, since wgpu's wrappers take longer than most dispatches run."""
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch_workgroups = lib.wgpuComputePassEncoderDispatchWorkgroups
    no_offsets = ffi.NULL
    current_pipeline = None
    for pipeline, bind_group, columns, rows in dispatches:
        if pipeline is not current_pipeline:
            set_pipeline(pass_handle, pipeline._internal)
            current_pipeline = pipeline
        set_bind_group(pass_handle, 0, bind_group._internal, 0, no_offsets)
        dispatch_workgroups(pass_handle, columns, rows, 1)


def encode_pass(compute_pass: wgpu.GPUComputePassEncoder, dispatches: Iterable[Dispatch]) -> None:
    """Record dispatches in a pass that wgpu's Python interface began, and end it."""
    _record(compute_pass._internal, dispatches)
    compute_pass.end()


def submit(gpu: wgpu.GPUDevice, dispatches: Iterable[Dispatch], copy: StagingCopy | None = None) -> int:
    """Queue dispatches, and `copy` after them. Returns the submission's index."""
    native = _api.libf
    with ExitStack() as cleanup:
        encoder = native.wgpuDeviceCreateCommandEncoder(gpu._internal, ffi.NULL)
        cleanup.callback(lib.wgpuCommandEncoderRelease, encoder)
        pass_handle = native.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        cleanup.callback(lib.wgpuComputePassEncoderRelease, pass_handle)
        _record(pass_handle, dispatches)
        native.wgpuComputePassEncoderEnd(pass_handle)
        if copy:
            source = copy.source
            native.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source.memory._internal, source.offset, copy.staging._internal, 0, source.size
            )
        commands = native.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        cleanup.callback(lib.wgpuCommandBufferRelease, commands)
        return int(native.wgpuQueueSubmitForIndex(gpu.queue._internal, 1, [commands]))


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")
def _note_mapping(status: int, _message: Any, outcome: Any, _unused: Any) -> None:
    ffi.cast("int *", outcome)[0] = status


def read_after(gpu: wgpu.GPUDevice, submission: int, staging: wgpu.GPUBuffer) -> bytes | None:
    """A buffer's bytes, or None if it cannot be mapped. wgpu's own mapping would wait for later submissions too."""
    native = _api.libf
    outcome = ffi.new("int *")  # 0 until the callback has stored the mapping's status
    index = ffi.new("WGPUSubmissionIndex *", submission)
    callback = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _note_mapping, "userdata1": outcome}
    native.wgpuBufferMapAsync(staging._internal, lib.WGPUMapMode_Read, 0, staging.size, callback)
    try:
        while not outcome[0]:
            native.wgpuDevicePoll(gpu._internal, True, index)
        if outcome[0] != lib.WGPUMapAsyncStatus_Success:
            return None
        mapped = native.wgpuBufferGetMappedRange(staging._internal, 0, staging.size)
        return bytes(ffi.buffer(mapped, staging.size))
    finally:
        if outcome[0] in (0, lib.WGPUMapAsyncStatus_Success):  # also ends a mapping that an interrupt left pending
            native.wgpuBufferUnmap(staging._internal)


def microseconds_per_tick(gpu: wgpu.GPUDevice) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)) / 1e3
