"""Compiled CUDA kernels and cuBLAS calls, bound to their memory so that launching one takes a single call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from runtime.backends.base import Span
from runtime.backends.cublas import Cublas
from runtime.backends.nvrtc import checked, compile_source
from runtime.plan.codegen.launch import Launch, TensorMap
from runtime.plan.ir.kernel import Gemm
from runtime.plan.ir.scalar import Buffer

_POINTER_BYTES = 8
_PANEL_COLUMNS = 64  # of 16 bits each, which is the 128 bytes of the swizzle


def address(span: Span) -> int:
    return int(span.memory.ptr) + span.offset


@lru_cache(maxsize=1024)
def load_function(binary: bytes, card_id: int, shared_bytes: int) -> Any:
    """The kernel in `binary`, loaded on the current card. `card_id` names that card, to keep the cache apart."""
    module = cupy.cuda.function.Module()
    module.load(binary)
    function = module.get_function("kernel")  # which keeps its module loaded
    if shared_bytes:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(driver.CUfunction(function.ptr), attribute, shared_bytes))
    return function


def load_plain_kernel(name: str, architecture: int, card_id: int) -> Any:
    """A kernel that no plan holds. Its file is whole source text, after an opening Jinja comment."""
    template = files("runtime").joinpath(f"kernels/cuda/{name}.cu").read_text()
    return load_function(compile_source(template.partition("#}")[2], architecture), card_id, 0)


def _encode_tensor_map(span: Span, tensor_map: TensorMap) -> Any:
    """A TMA descriptor for an array of 16-bit numbers, which is fetched as hopper.cu's panels."""
    rank = 2
    row_bytes = 2 * tensor_map.row_length
    global_shape = [driver.cuuint64_t(tensor_map.row_length), driver.cuuint64_t(span.size // row_bytes)]
    global_strides = [driver.cuuint64_t(row_bytes)]
    box_shape = [driver.cuuint32_t(_PANEL_COLUMNS), driver.cuuint32_t(tensor_map.tile_rows)]
    element_strides = [driver.cuuint32_t(1), driver.cuuint32_t(1)]
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank,
            address(span),
            global_shape,
            global_strides,
            box_shape,
            element_strides,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _launch_config(launch: Launch, stream: int, overlaps_previous: bool) -> Any:
    """All but `gridDimX`, which each call sets."""
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = launch.threads
    config.sharedMemBytes = launch.shared_bytes
    config.hStream = driver.CUstream(stream)
    if overlaps_previous:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [attribute]
        config.numAttrs = 1
    return config


class BoundKernel:
    """A kernel with its arguments packed. Calling it with a number of blocks queues it on the stream.

    With `overlaps_previous` it may start while the kernel before it ends (programmatic dependent launch).
    """

    def __init__(
        self, launch: Launch, function: Any, spans: Sequence[Span], *, stream: int, overlaps_previous: bool
    ) -> None:
        # The driver gets raw pointers into the function and the next three, so they must live as long as this object.
        self._function = function
        self._addresses = np.array([address(span) for span in spans], np.uint64)
        self._tensor_maps = [_encode_tensor_map(spans[each.binding], each) for each in launch.tiled]
        pointers = [self._addresses.ctypes.data + _POINTER_BYTES * slot for slot in range(len(spans))]
        pointers += [tensor_map.getPtr() for tensor_map in self._tensor_maps]
        self._argument_pointers = np.array(pointers, np.uint64)

        self._handle = driver.CUfunction(function.ptr)
        self._arguments = self._argument_pointers.ctypes.data
        self._config = _launch_config(launch, stream, overlaps_previous)

    def __call__(self, blocks: int) -> None:
        self._config.gridDimX = max(blocks, 1)
        checked(driver.cuLaunchKernelEx(self._config, self._handle, self._arguments, 0))


def bind_gemm(cublas: Cublas, gemm: Gemm, spans: Mapping[Buffer, Span]) -> Callable[[int], None]:
    """A function that queues the matmul for a number of rows."""
    x = address(spans[gemm.x])
    weight = address(spans[gemm.weight])
    out = address(spans[gemm.out])
    return lambda m: cublas.gemm(gemm.x.dtype, x=x, weight=weight, out=out, m=m, n=gemm.n, k=gemm.k)
