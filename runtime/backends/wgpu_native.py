"""What wgpu's native library offers and its Python interface does not. This is why wgpu's version is capped.

Submitting and reading make no object with a finalizer and run no Python callback, where Ctrl-C would be dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

from runtime.backends.base import Span
from runtime.backends.wgpu_waiting import Waiter

RUNTIME_CHECKS = 0
_STAGING_USAGE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST

_waiter = Waiter()


class Dispatch(NamedTuple):
    """A shader and its memory, on a grid of `columns` by `rows` workgroups."""

    pipeline: wgpu.GPUComputePipeline
    bind_group: wgpu.GPUBindGroup
    columns: int
    rows: int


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


def _submit(gpu: wgpu.GPUDevice, encode: Callable[[Any], None]) -> int:
    """Queue the commands that `encode` gives to an encoder. Returns the submission's index."""
    native = _api.libf
    _waiter.note_submission()
    encoder = native.wgpuDeviceCreateCommandEncoder(gpu._internal, ffi.NULL)
    try:
        encode(encoder)
        commands = native.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        try:
            return int(native.wgpuQueueSubmitForIndex(gpu.queue._internal, 1, [commands]))
        finally:
            lib.wgpuCommandBufferRelease(commands)
    finally:
        lib.wgpuCommandEncoderRelease(encoder)


def _encode_dispatches(encoder: Any, dispatches: Iterable[Dispatch]) -> None:
    pass_handle = _api.libf.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
    try:
        _record(pass_handle, dispatches)
        _api.libf.wgpuComputePassEncoderEnd(pass_handle)
    finally:
        lib.wgpuComputePassEncoderRelease(pass_handle)


def _encode_copy(encoder: Any, source: Span, destination: Any, offset: int) -> None:
    _api.libf.wgpuCommandEncoderCopyBufferToBuffer(
        encoder, source.memory._internal, source.offset, destination, offset, source.size
    )


def submit(gpu: wgpu.GPUDevice, dispatches: Iterable[Dispatch]) -> None:
    _submit(gpu, lambda encoder: _encode_dispatches(encoder, dispatches))


def clear(gpu: wgpu.GPUDevice, span: Span) -> None:
    clear_buffer = _api.libf.wgpuCommandEncoderClearBuffer
    _submit(gpu, lambda encoder: clear_buffer(encoder, span.memory._internal, span.offset, span.size))


def copy(gpu: wgpu.GPUDevice, span: Span, source: Span) -> None:
    """Queue a copy of all of `source` to the start of `span`."""
    _submit(gpu, lambda encoder: _encode_copy(encoder, source, span.memory._internal, span.offset))


def read(gpu: wgpu.GPUDevice, span: Span) -> bytes:
    """Wait for the queued work, and copy out a span."""
    descriptor = ffi.new("WGPUBufferDescriptor *", {"usage": _STAGING_USAGE, "size": span.size})
    staging = _api.libf.wgpuDeviceCreateBuffer(gpu._internal, descriptor)
    try:
        submission = _submit(gpu, lambda encoder: _encode_copy(encoder, span, staging, 0))
        return _read_after(gpu, submission, staging, span.size)
    finally:
        lib.wgpuBufferRelease(staging)


class StagingBuffer:
    """A buffer that the host can map, through which a span is read again and again."""

    def __init__(self, gpu: wgpu.GPUDevice, size: int) -> None:
        self._gpu = gpu
        self._size = size
        self._buffer = self._allocate()
        self._may_be_mapped = False

    def _allocate(self) -> wgpu.GPUBuffer:
        return self._gpu.create_buffer(size=self._size, usage=_STAGING_USAGE)

    def submit(self, dispatches: Iterable[Dispatch], source: Span) -> int:
        """Queue dispatches, and after them a copy of `source` to this buffer. Returns the submission's index."""
        if self._may_be_mapped:  # a read was interrupted, and wgpu aborts the process if a mapped buffer is written
            self._buffer = self._allocate()
            self._may_be_mapped = False

        def encode(encoder: Any) -> None:
            _encode_dispatches(encoder, dispatches)
            _encode_copy(encoder, source, self._buffer._internal, 0)

        return _submit(self._gpu, encode)

    def read_after(self, submission: int) -> bytes:
        self._may_be_mapped = True
        contents = _read_after(self._gpu, submission, self._buffer._internal, self._size)
        self._may_be_mapped = False
        return contents


class _Mailbox:
    """Where wgpu leaves the status of a mapping, from whichever thread next polls or submits.

    The callback is a method of a list, so it runs no bytecode, between which alone Python raises `KeyboardInterrupt`.
    It takes only the first argument: in every 64-bit calling convention, the caller cleans up the others.
    """

    def __init__(self) -> None:
        self.statuses: list[int] = []
        self._callback = ffi.callback("void(WGPUMapAsyncStatus)", self.statuses.append)
        self.callback_info = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": ffi.cast("WGPUBufferMapCallback", self._callback),
        }


_mailboxes: list[_Mailbox] = []  # none is ever freed, since wgpu still calls that of an interrupted read
_idle_mailboxes: list[_Mailbox] = []


def _take_mailbox() -> _Mailbox:
    try:
        return _idle_mailboxes.pop()
    except IndexError:
        mailbox = _Mailbox()
        _mailboxes.append(mailbox)
        return mailbox


def _read_after(gpu: wgpu.GPUDevice, submission: int, staging: Any, size: int) -> bytes:
    """It waits for no later submission, as wgpu's own mapping would. After an exception, `staging` is unusable."""
    native = _api.libf
    mailbox = _take_mailbox()
    index = ffi.new("WGPUSubmissionIndex *", submission)

    def poll(may_block: bool) -> bool:
        native.wgpuDevicePoll(gpu._internal, may_block, index)
        return bool(mailbox.statuses)

    native.wgpuBufferMapAsync(staging, lib.WGPUMapMode_Read, 0, size, mailbox.callback_info)
    _waiter.wait(poll)
    status = mailbox.statuses.pop()
    _idle_mailboxes.append(mailbox)
    if status != lib.WGPUMapAsyncStatus_Success:
        raise wgpu.GPUError("the device is lost")
    contents = bytes(ffi.buffer(native.wgpuBufferGetMappedRange(staging, 0, size), size))
    native.wgpuBufferUnmap(staging)
    return contents


def microseconds_per_tick(gpu: wgpu.GPUDevice) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)) / 1e3
