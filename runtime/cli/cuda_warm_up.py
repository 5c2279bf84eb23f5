"""Start the CUDA driver while the libraries are imported. Each takes a second or so, and neither needs the other."""

from __future__ import annotations

import ctypes
import os
import threading
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec


def start_cuda(args: Namespace) -> None:
    if args.backend.strip() in ("auto", "cuda") and find_spec("cupy"):
        threading.Thread(target=_open_context).start()


def _open_context() -> None:
    """The backend reports whatever fails here when it opens the device itself."""
    with suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
