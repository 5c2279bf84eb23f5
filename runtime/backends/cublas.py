"""cuBLAS, called directly and with its own workspace. `cupy.matmul` cannot be captured in a graph."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import onnx_ir as ir
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from runtime.errors import BackendError
from runtime.ops.matmul import LIBRARY_BYTES

# Values of the enums in library_types.h and cublas_api.h.
_DATA_TYPES = {ir.DataType.FLOAT: 0, ir.DataType.FLOAT16: 2, ir.DataType.BFLOAT16: 14}
_OP_N = 0
_OP_T = 1
_COMPUTE_32F = 68
_GEMM_DEFAULT = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # the parts of a split matmul are summed in float32 too


class Cublas:
    def __init__(self, stream: int, workspace: Any) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (DynamicLibNotFoundError, OSError) as error:
            raise BackendError(
                "cuBLAS was not found; install the extra: pip install '.[cuda13]' or '.[cuda12]'"
            ) from error
        self._workspace = workspace  # cuBLAS holds only its address
        self._handle = ctypes.c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        finalizer = weakref.finalize(self, self._library.cublasDestroy_v2, self._handle)
        finalizer.atexit = False
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(stream))
        self._call(
            "cublasSetWorkspace_v2", self._handle, ctypes.c_void_p(workspace.ptr), ctypes.c_size_t(LIBRARY_BYTES)
        )
        self._call("cublasSetMathMode", self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._alpha = ctypes.c_float(1)
        self._beta = ctypes.c_float(0)

    def _call(self, name: str, *args: object) -> None:
        status = getattr(self._library, name)(*args)
        if status:
            raise BackendError(f"{name} failed with status {status}")

    def gemm(self, dtype: ir.DataType, *, x: int, weight: int, out: int, m: int, n: int, k: int) -> None:
        """Row-major `out[m, n] = x[m, k] @ weight[n, k].T`, which column-major cuBLAS sees transposed."""
        data_type = _DATA_TYPES[dtype]
        self._call(
            "cublasGemmEx", self._handle,
            _OP_T, _OP_N,
            n, m, k,
            ctypes.byref(self._alpha),
            ctypes.c_void_p(weight), data_type, k,  # A, its type and its leading dimension
            ctypes.c_void_p(x), data_type, k,  # B
            ctypes.byref(self._beta),
            ctypes.c_void_p(out), data_type, n,  # C
            _COMPUTE_32F, _GEMM_DEFAULT,
        )  # fmt: skip
