"""Backends allocate, compile and launch. Everything else is the planner's."""

from __future__ import annotations

from runtime.backends.base import Device
from runtime.errors import BackendError
from runtime.terminal import BACKENDS


def open_device(backend: str) -> Device | None:
    """The device of a backend, or None for `cpu`. `auto` is CUDA, else a hardware WebGPU adapter, else the CPU."""
    if backend not in BACKENDS:
        raise BackendError(f"{backend!r} is not a backend; choose from {', '.join(BACKENDS)}")
    for name in ("cuda", "webgpu") if backend == "auto" else (backend,):
        try:
            if name == "cuda":
                from runtime.backends.cuda import CudaDevice

                return CudaDevice()
            if name == "webgpu":
                from runtime.backends.webgpu import WebGpuDevice

                return WebGpuDevice(hardware_only=backend == "auto")
        except BackendError:
            if backend != "auto":
                raise
    return None
