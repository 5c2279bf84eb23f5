"""What wgpu's native library offers and its Python interface does not. This is why wgpu's version is capped."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._ffi import ffi, lib

RUNTIME_CHECKS = 0


def trusted_module(gpu: Any, source: str) -> Any:
    """A shader without a clamp on each index and a counter in each loop. Kernels clamp what comes from data."""
    code = _api.new_struct_p("WGPUShaderSourceWGSL *", code=_api.to_c_string_view(source))
    code[0].chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", code)
    descriptor = _api.new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain, label=_api.to_c_string_view(""))
    return _api.GPUShaderModule(
        "", _api.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, RUNTIME_CHECKS), gpu
    )


def dispatch(compute: Any, dispatches: Iterable[tuple[Any, Any]], grids: Iterable[tuple[int, int]]) -> None:
    """Each dispatch is a pipeline and its bind group. wgpu's wrappers take longer than most dispatches run."""
    own = compute._internal
    for (pipeline, bindings), grid in zip(dispatches, grids, strict=True):
        lib.wgpuComputePassEncoderSetPipeline(own, pipeline._internal)
        lib.wgpuComputePassEncoderSetBindGroup(own, 0, bindings._internal, 0, ffi.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(own, *grid, 1)
    compute.end()


def microseconds_per_tick(gpu: Any) -> float:
    return float(lib.wgpuQueueGetTimestampPeriod(gpu.queue._internal)) / 1e3
