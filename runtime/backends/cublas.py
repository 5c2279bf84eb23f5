"""cuBLAS, called directly and with its own workspace. `cupy.matmul` cannot be captured in a graph."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import onnx_ir as ir
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from runtime.errors import BackendError
from runtime.ops.matmul import LIBRARY_BYTES

_TYPES = {ir.DataType.FLOAT: 0, ir.DataType.FLOAT16: 2, ir.DataType.BFLOAT16: 14}
_PLAIN, _TRANSPOSED = 0, 1
_COMPUTE_FLOAT32, _DEFAULT_ALGORITHM = 68, -1
_NO_REDUCED_PRECISION = 16  # split products are summed in float32 too


class Cublas:
    def __init__(self, stream: int, workspace: Any) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (DynamicLibNotFoundError, OSError) as error:
            raise BackendError(
                "cuBLAS was not found; install the extra: pip install '.[cuda13]' or '.[cuda12]'"
            ) from error
        self._handle, self._workspace = ctypes.c_void_p(), workspace
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        self._call("cublasSetStream_v2", self._handle, ctypes.c_void_p(stream))
        self._call(
            "cublasSetWorkspace_v2", self._handle, ctypes.c_void_p(workspace.ptr), ctypes.c_size_t(LIBRARY_BYTES)
        )
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION)
        self._one, self._zero = ctypes.c_float(1), ctypes.c_float(0)

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise BackendError(f"{name} failed with status {status}")

    def gemm(self, dtype: ir.DataType, *, x: int, weight: int, out: int, m: int, n: int, k: int) -> None:
        """Row-major `out[m, n] = x[m, k] @ weight[n, k].T`, which cuBLAS sees transposed."""
        kind, pointer = _TYPES[dtype], ctypes.c_void_p
        self._call(
            "cublasGemmEx", self._handle, _TRANSPOSED, _PLAIN, n, m, k, ctypes.byref(self._one),
            pointer(weight), kind, k, pointer(x), kind, k, ctypes.byref(self._zero), pointer(out), kind, n,
            _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM,
        )  # fmt: skip
