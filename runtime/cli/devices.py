"""The `devices` command: which backends are present, and whether their kernels work."""

from __future__ import annotations

import platform
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from importlib import metadata

from runtime.backends.base import Device
from runtime.backends.devices import open_device
from runtime.backends.names import backend_named
from runtime.cli.terminal import printable
from runtime.errors import BackendError
from runtime.tuning.self_test import self_test

_PACKAGES = ("fusewright", "onnxruntime", "wgpu", "cupy-cuda13x", "cupy-cuda12x")


def list_devices() -> int:
    from runtime.backends.webgpu_adapters import adapters

    for backend in ("cuda", "webgpu"):
        try:
            device = open_device(backend)
            print(f"{backend:8}{device and device.name}")
        except BackendError as error:
            print(f"{backend:8}absent: {error}")
    for index, adapter in list(enumerate(adapters()))[1:]:
        print(f"webgpu:{index} {adapter.info['device']}")
    chosen = open_device("auto")
    print(f"{'cpu':8}onnxruntime")
    print(f"auto chooses {chosen.target.backend if chosen else 'cpu'}")
    return 0


def check_device(args: Namespace) -> int:
    """Prints a Markdown table, to paste into a bug report."""
    backend, device = _device_to_check(backend_named(args.backend))
    print(f"{backend}: {printable(device.name)}; {printable(device.describe())}")
    print(f"{platform.platform()}, Python {platform.python_version()}, {_versions()}\n")
    print(_row("Op", "Route", "Result", "Detail"))
    print(_row("---", "---", "---", "---"))
    counts: Counter[str] = Counter()
    for outcome in self_test(backend):
        counts[outcome.verdict] += 1
        print(_row(outcome.op, outcome.route, outcome.verdict, printable(outcome.detail)), flush=True)
    print(f"\n{counts['ok']} ok, {counts['FAILED']} failed, {counts['unused']} unused")
    return 1 if counts["FAILED"] else 0


def _device_to_check(backend: str) -> tuple[str, Device]:
    """For `auto`, the GPU that it chooses, or else a software adapter."""
    if backend == "auto":
        chosen = open_device(backend)
        backend = chosen.target.backend if chosen else "webgpu"
    device = open_device(backend)
    if device is None:
        raise BackendError("--check tests a GPU against the cpu backend; choose cuda or webgpu")
    return backend, device


def _versions() -> str:
    found = []
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)


def _row(op: str, route: str, result: str, detail: str) -> str:
    return f"| {op:14} | {route:16} | {result:6} | {detail.replace('|', '/')} |"
