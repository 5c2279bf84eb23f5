"""Fusewright's compiler: `optimize` fuses the attention in an ONNX model and logs each decision."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compiler.pipeline import optimize
    from compiler.result import Result

__all__ = ["Result", "optimize"]
_HOMES = {"optimize": "compiler.pipeline", "Result": "compiler.result"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` does not wait for onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
