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

MIN_ARCHITECTURE = 61  # the first with dp4a


class CompileError(BackendError):
    """NVRTC refused `source`."""

    def __init__(self, source: str, architecture: int, log: str) -> None:
        super().__init__(f"NVRTC cannot compile a kernel for sm_{architecture}: {log[:1000]}")
        self.source = source


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call, which returns its status first."""
    if result[0]:
        raise BackendError(f"CUDA reports {result[0].name}")
    return result[1] if len(result) > 1 else None


def nvrtc_version() -> str:
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def check_architecture(architecture: int) -> None:
    """Raises `BackendError` unless the kernels can be compiled for a compute capability, given times ten."""
    try:
        version = nvrtc_version()
        offered = [each for each in checked(nvrtc.nvrtcGetSupportedArchs()) if each >= MIN_ARCHITECTURE]
    except RuntimeError as error:
        raise BackendError("NVRTC is missing; install the extra: pip install '.[cuda13]' or '.[cuda12]'") from error
    if architecture in offered:
        return
    remedy = "use the webgpu backend"
    if architecture > min(offered):
        remedy = "install a newer NVRTC, or use the webgpu backend"
    elif architecture >= MIN_ARCHITECTURE:
        remedy = "install the extra cuda12, or use the webgpu backend"
    raise BackendError(
        f"the card has compute capability {architecture / 10}, and with NVRTC {version} the kernels compile for "
        f"{min(offered) / 10} to {max(offered) / 10}; {remedy}"
    )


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
            raise CompileError(source, architecture, log.decode().rstrip("\0"))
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
