"""Finding WebGPU adapters, opening one, and describing it to the planner."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import wgpu

from runtime.backends.tuned_routes import tuned_routes
from runtime.backends.vendors import multiprocessors
from runtime.errors import BackendError
from runtime.ops.routing import Target

_TYPES_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_OPTIONAL_FEATURES = ("shader-f16", "shader-int64", "subgroup", "timestamp-query")
_BINDING_ALIGNMENT = 256
_LLVMPIPE_LOOP_ITERATIONS = 65535  # after which Mesa silently leaves the loop

_opening = threading.Lock()  # without which two threads would each make a wgpu instance, or a device


def adapters() -> list[wgpu.GPUAdapter]:
    """The usable adapters, best first."""
    with _opening:
        return _find_adapters()


@cache
def _find_adapters() -> list[wgpu.GPUAdapter]:
    if os.name == "posix":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # or Mesa complains on standard error
    try:
        found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] != "OpenGL"]
    except RuntimeError:
        return []
    return sorted(found, key=_rank)


def _rank(adapter: wgpu.GPUAdapter) -> int:
    adapter_type = adapter.info["adapter_type"]
    return _TYPES_BEST_FIRST.index(adapter_type) if adapter_type in _TYPES_BEST_FIRST else len(_TYPES_BEST_FIRST)


def choose_adapter(choice: str, *, hardware_only: bool) -> wgpu.GPUAdapter:
    """`choice` is an adapter's index in `adapters`, or a part of its name. An empty one takes the best."""
    usable = [adapter for adapter in adapters() if not hardware_only or adapter.info["adapter_type"] != "CPU"]
    if not usable:
        raise BackendError(
            "no WebGPU adapter was found; install a Vulkan, Metal or DirectX 12 driver, or use the cpu backend"
        )
    names = [adapter.info["device"] for adapter in usable]
    for index, name in enumerate(names):
        matches = choice == str(index) if choice.isdigit() else choice in name.lower()
        if matches:
            return usable[index]
    listed = ", ".join(f"webgpu:{index} ({name})" for index, name in enumerate(names))
    raise BackendError(f"no WebGPU adapter matches {choice!r}; choose from {listed}")


def shared_device(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    """The one wgpu device that all sessions on an adapter use."""
    with _opening:
        return _request_device(adapter)


@cache
def _request_device(adapter: wgpu.GPUAdapter) -> wgpu.GPUDevice:
    features = [name for name in _OPTIONAL_FEATURES if name in adapter.features]
    return adapter.request_device_sync(required_features=features, required_limits=adapter.limits)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise a lost device and exhausted memory as `BackendError`. After a loss, later sessions get a new device."""
    try:
        yield
    except wgpu.GPUError as error:
        if "device is lost" in str(error):
            _request_device.cache_clear()
            raise BackendError("the WebGPU device was lost; open the model again") from error
        if isinstance(error, wgpu.GPUOutOfMemoryError):
            raise BackendError(
                "the WebGPU device is out of memory; use a shorter context or a smaller batch"
            ) from error
        raise


def describe(adapter: wgpu.GPUAdapter, target: Target) -> str:
    info = adapter.info
    features = [name for name in _OPTIONAL_FEATURES if name in adapter.features]
    return (
        f"{info['backend_type']}, {info['adapter_type']}, driver {info['vendor']} {info['description']}; "
        f"{target.bindings} bindings of {target.binding_bytes >> 20} MiB; features: {', '.join(features) or 'none'}"
    )


def target_of(adapter: wgpu.GPUAdapter, gpu: wgpu.GPUDevice, adapter_limits: Mapping[str, int]) -> Target:
    """What the device offers, but no more than `adapter_limits`, whose keys are fields of `Target`."""
    info = adapter.info
    name = info["device"]
    target = Target(
        "webgpu",
        multiprocessors=multiprocessors(info["vendor_id"], info["adapter_type"], name),
        shared_bytes=gpu.limits["max-compute-workgroup-storage-size"],
        float16="shader-f16" in gpu.features,
        int64="shader-int64" in gpu.features,
        subgroups="subgroup" in gpu.features,
        binding_bytes=gpu.limits["max-storage-buffer-binding-size"],
        buffer_bytes=gpu.limits["max-buffer-size"],
        bindings=gpu.limits["max-storage-buffers-per-shader-stage"],
        tuned_routes=tuned_routes(name),
    )
    if "llvmpipe" in name:
        target = replace(target, loop_iterations=_LLVMPIPE_LOOP_ITERATIONS, compiles_slowly=True)
    lowered: dict[str, Any] = {field: min(limit, getattr(target, field)) for field, limit in adapter_limits.items()}
    target = replace(target, **lowered)
    buffer_bytes = target.buffer_bytes // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
    binding_bytes = target.binding_bytes // _BINDING_ALIGNMENT * _BINDING_ALIGNMENT
    return replace(target, buffer_bytes=buffer_bytes, binding_bytes=min(binding_bytes, buffer_bytes))
