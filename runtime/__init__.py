"""Fusewright's runtime: `InferenceSession` runs a model and `Generator` makes tokens, on CUDA, WebGPU or the CPU."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runtime.generation.generator import Generator
    from runtime.session.inference_session import InferenceSession

__all__ = ["Generator", "InferenceSession"]
_HOMES = {"Generator": "runtime.generation.generator", "InferenceSession": "runtime.session.inference_session"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
