"""The two models side by side, and the error of one against the other."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from compiler.verify.feeds import Arrays
from compiler.verify.routing import Routers, excuses, has_experts
from runtime.errors import ModelError
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostError, HostRegion
from runtime.session.inference_session import InferenceSession

_BLOCK = 128  # tokens that are judged together, so that a long input does not dilute an error in a few of them


class Pair:
    def __init__(
        self, original: ir.Model, optimized: ir.Model, backend: str, *, rounding: float, is_causal: bool
    ) -> None:
        """`rounding` is the relative error that the models' type can cause."""
        self._session = InferenceSession(optimized, backend)
        self._original = original
        self._is_causal = is_causal
        self._names = [value.name or "" for value in original.graph.outputs]
        self._references: dict[tuple[ir.Value, ...], HostRegion] = {}  # by the inputs that are fed
        self._routers = Routers(list(original.graph) if has_experts(optimized) else (), rounding)
        self.close_calls: dict[int, np.ndarray] = {}  # of the original's last run, as `Routers` gives them

    def run_original(self, feeds: Arrays) -> Arrays:
        """Raises `HostError` if it rejects the feeds."""
        graph = self._original.graph
        arrays = {value: feeds[value.name] for value in graph.inputs if value.name in feeds}
        fed = tuple(arrays)
        if fed not in self._references:
            types = {value: value.dtype for value in fed}
            outputs = [*graph.outputs, *self._routers.values]
            try:
                self._references[fed] = HostRegion(self._original, types, outputs, widen=True)
            except HostError as error:
                raise ModelError(f"onnxruntime cannot load the original model: {error}") from error
        results = self._references[fed].run(arrays)
        self.close_calls = self._routers.close_calls(results[len(self._names) :])
        return dict(zip(self._names, results, strict=False))

    def errors(
        self, actual: Arrays, wanted: Arrays, real: np.ndarray | None, tolerance: float, *, padded: bool
    ) -> tuple[dict[str, float], int]:
        """`output_errors` for the original's last run, and how many tokens were left out for a close call.

        Tokens are left out only if that explains the whole of an error.
        """
        errors = output_errors(actual, wanted, real, padded=padded)
        if max(errors.values(), default=0.0) > tolerance:
            for excuse in excuses(actual, wanted, self.close_calls, tolerance, is_causal=self._is_causal):
                rest = output_errors(excuse.actual, excuse.wanted, real, padded=padded)
                if max(rest.values()) <= tolerance:
                    return rest, excuse.tokens
        return errors, 0

    def run_optimized(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._names, self._session.run(self._names, feeds), strict=True))

    def report(self) -> dict[str, Any]:
        return self._session.report()

    def close_optimized(self) -> None:
        """Give its device memory back."""
        del self._session


def output_errors(actual: Arrays, wanted: Arrays, real: np.ndarray | None, *, padded: bool) -> dict[str, float]:
    """`real` is `[batch, new tokens]`, and false for padding.

    Where any token so far is padding, only the outputs that start with those axes are compared.
    """
    errors = {}
    for name, array in wanted.items():
        if real is not None and isinstance(array, np.ndarray) and array.ndim < 4 and array.shape[:2] == real.shape:
            errors[name] = _error_of_tokens(actual[name], array, real)
        elif not padded:
            errors[name] = _error(actual[name], array)
    return errors


def _error(actual: Any, wanted: Any) -> float:
    """Of an array, or of a sequence of them."""
    if not isinstance(wanted, np.ndarray):
        return max(map(_error, actual, wanted), default=0.0) if len(actual) == len(wanted) else np.inf
    if wanted.dtype == object:
        return 0.0 if np.array_equal(actual, wanted) else np.inf
    return relative_error(actual, wanted)


def _error_of_tokens(actual: np.ndarray, wanted: np.ndarray, real: np.ndarray) -> float:
    if actual.shape != wanted.shape:
        return np.inf
    blocks = np.array_split(np.arange(real.shape[1]), max(real.shape[1] // _BLOCK, 1))
    return max(_error(actual[:, block][real[:, block]], wanted[:, block][real[:, block]]) for block in blocks)
