"""Compare an optimized model, on any backend, with its original on onnxruntime in float32."""

from compiler.verify.comparison import compare
from compiler.verify.outcome import Outcome

__all__ = ["Outcome", "compare"]
