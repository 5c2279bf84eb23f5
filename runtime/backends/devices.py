"""Opening the device of a backend."""

from __future__ import annotations

from collections.abc import Mapping

from runtime.backends.base import Device
from runtime.backends.names import backend_named
from runtime.errors import BackendError

_LEAST_LIMITS = {"bindings": 8, "binding_bytes": 256, "float16": False, "int64": False, "subgroups": False}


def open_device(backend: str, adapter_limits: Mapping[str, int] | None = None) -> Device | None:
    """The device of a backend, or None for `cpu`. `auto` is CUDA, else a hardware WebGPU adapter, else the CPU."""
    backend, _, adapter = backend_named(backend).partition(":")
    lowered = dict(adapter_limits or {})
    for name, limit in lowered.items():
        if name not in _LEAST_LIMITS or not isinstance(limit, int) or limit < _LEAST_LIMITS[name]:
            raise BackendError(
                f"adapter_limits takes these, from their least values up: {_LEAST_LIMITS}; not {name}={limit!r}"
            )
    for name in ("cuda", "webgpu") if backend == "auto" else (backend,):
        try:
            if name == "cuda":
                from runtime.backends.cuda import CudaDevice

                return CudaDevice()
            if name == "webgpu":
                from runtime.backends.webgpu import WebGpuDevice

                return WebGpuDevice(lowered, adapter, hardware_only=backend == "auto")
        except BackendError:
            if backend != "auto":
                raise
    return None
