"""Compile CUDA source to machine code. This needs NVRTC but no GPU."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

from cuda.bindings import nvrtc

from runtime.errors import BackendError
from runtime.io.cache_folder import recall, remember


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call, which returns its status first."""
    if result[0]:
        raise BackendError(f"CUDA reports {result[0].name}")
    return result[1] if len(result) > 1 else None


@lru_cache(maxsize=1024)
def compile_source(source: str, architecture: int) -> bytes:
    """A cubin, from the cache folder if it was compiled before."""
    suffix = "a" if architecture == 90 else ""  # enables the instructions that only Hopper has
    options = [f"--gpu-architecture=sm_{architecture}{suffix}".encode(), b"--std=c++17", b"--disable-warnings"]
    key = f"{nvrtc.nvrtcVersion()[1:]} {options} {source}"
    binary = recall("kernels", key)
    if binary is None:
        binary = _compile(source, options, architecture)
        with suppress(OSError):
            remember("kernels", key, binary)
    return binary


def _compile(source: str, options: list[bytes], architecture: int) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise BackendError(f"NVRTC cannot compile a kernel for sm_{architecture}: {log.decode()[:1000]}")
        binary = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_all(sources: Iterable[str], architecture: int) -> dict[str, bytes]:
    """The cubin of each source, compiled in parallel."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(lambda source: compile_source(source, architecture), distinct)
        return dict(zip(distinct, binaries, strict=True))
