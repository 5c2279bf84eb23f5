"""Opening the device of a backend. Its libraries are imported only then, since they may be slow or absent."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from runtime.backends.base import Device
from runtime.backends.described import ARCHITECTURES
from runtime.backends.names import backend_named
from runtime.errors import BackendError

_MIN_LIMITS = {
    "bindings": 8,
    "binding_bytes": 256,
    "buffer_bytes": 256,
    "shared_bytes": 16 << 10,
    "float16": False,
    "int64": False,
    "subgroups": False,
}


def open_device(
    backend: str, adapter_limits: Mapping[str, int] | None = None, cuda_index: int | None = None
) -> Device | None:
    """The device of a backend, or None for `cpu`. `auto` is CUDA, else a hardware WebGPU adapter, else the CPU."""
    backend, _, adapter = backend_named(backend).partition(":")
    limits = dict(adapter_limits or {})
    _check_limits(limits)
    if backend == "cuda":
        return _open_cuda(cuda_index, adapter)
    if backend == "webgpu":
        return _open_webgpu(limits, adapter, hardware_only=False)
    if backend == "auto":
        with suppress(BackendError):
            return _open_cuda(cuda_index)
        with suppress(BackendError):
            return _open_webgpu(limits, adapter, hardware_only=True)
    return None


def _check_limits(limits: Mapping[str, int]) -> None:
    for name, limit in limits.items():
        if name not in _MIN_LIMITS or not isinstance(limit, int) or limit < _MIN_LIMITS[name]:
            raise BackendError(
                f"adapter_limits takes these, from their least values up: {_MIN_LIMITS}; not {name}={limit!r}"
            )


def _open_cuda(index: int | None, architecture: str = "") -> Device:
    if architecture and architecture not in ARCHITECTURES:
        raise BackendError(f"cuda: takes one of {', '.join(ARCHITECTURES)}; not {architecture!r}")

    from runtime.backends.cuda import CudaDevice

    return CudaDevice(index, ARCHITECTURES.get(architecture))


def _open_webgpu(limits: Mapping[str, int], adapter: str, *, hardware_only: bool) -> Device:
    from runtime.backends.webgpu import WebGpuDevice

    return WebGpuDevice(limits, adapter, hardware_only=hardware_only)
