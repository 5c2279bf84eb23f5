"""Fusewright's compiler: `optimize` fuses the attention in an ONNX model and logs each decision.

`quantize` stores its weights in 4 or 8 bits.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compiler.pipeline import Pipeline, optimize
    from compiler.quantization.pipeline import quantize
    from compiler.result import Result
    from passes import FuseAttention, FuseExperts, FuseNorms, FuseRecurrence, FuseSparseAttention

__all__ = [
    "FuseAttention",
    "FuseExperts",
    "FuseNorms",
    "FuseRecurrence",
    "FuseSparseAttention",
    "Pipeline",
    "Result",
    "optimize",
    "quantize",
]
_MODULES = {
    "optimize": "compiler.pipeline",
    "Pipeline": "compiler.pipeline",
    "Result": "compiler.result",
    "quantize": "compiler.quantization.pipeline",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a checker that saw this function would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` does not wait for onnx."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES.get(name, "passes")), name)
