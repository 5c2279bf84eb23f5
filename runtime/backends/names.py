"""The names of the backends. This imports nothing slow, so that `--help` can list them."""

from __future__ import annotations

from runtime.errors import BackendError

BACKENDS = ("auto", "cuda", "webgpu", "cpu")


def backend_named(text: str) -> str:
    name = str(text).strip().lower()
    if name not in BACKENDS and not name.startswith(("webgpu:", "cuda:sm")):
        raise BackendError(f"{text!r} is not a backend; choose from {', '.join(BACKENDS)} or webgpu:ADAPTER")
    return name
