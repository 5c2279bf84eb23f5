"""Fusewright's fusions as `onnx_ir` passes. `compiler.Pipeline` runs them all. The submodules are internal."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from passes.public import FuseAttention, FuseExperts, FuseNorms, FuseRecurrence, FuseSparseAttention

__all__ = ["FuseAttention", "FuseExperts", "FuseNorms", "FuseRecurrence", "FuseSparseAttention"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a checker that saw this function would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` does not wait for onnx."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("passes.public"), name)
