"""From the arrays that enter a stage to the facts that it is planned for, so that one plan serves many of them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.execution.memory import bucket, on_host
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Facts, tidy
from runtime.plan.body import COUNTER

_MAX_LENGTH = 1 << 30  # kernels read symbols as 32-bit integers


class Signature:
    """The facts of a stage's inputs, in which each dimension that can vary is a symbol, unless it is 0 or 1.

    Args:
        inferred: What shape inference knows of each value.
        arrays: The inputs of this run.
        lengths: The inputs whose elements become symbols too, each with the minimum limit of those symbols.
        horizon: The minimum limit of a symbol that counts iterations.
    """

    def __init__(
        self, inferred: Facts, arrays: Mapping[ir.Value, Any], *, lengths: Mapping[ir.Value, int], horizon: int
    ) -> None:
        self._lengths = lengths
        self._horizon = horizon
        self._symbols: dict[Hashable, Dim] = {}
        self.sizes: dict[str, int] = {}  # each symbol's value in this run
        self.limits: dict[str, int] = {}  # the maximum to plan for, which leaves each symbol room to grow
        self.facts = {value: self._fact(value, inferred[value], array) for value, array in arrays.items()}
        # Runs with the same key can share a plan, if their sizes are within its limits.
        self.key = tuple((value, fact.dtype, fact.shape, _contents_key(fact)) for value, fact in self.facts.items())

    def _fact(self, value: ir.Value, inferred: Fact, array: Any) -> Fact:
        if not hasattr(array, "shape") or array.dtype.kind in "OU":  # a sequence, or strings
            return Fact(None, None)
        dtype = ir.DataType.from_numpy(array.dtype)
        contents = inferred.contents
        if inferred.constant is not None and isinstance(array, np.ndarray) and not _same(inferred.constant, array):
            contents = None  # the feeds break a relation between dimensions that shape inference assumed
        if contents is None and value in self._lengths:
            min_limit = self._lengths[value]
            items = [self._length((value, index), number, min_limit) for index, number in enumerate(_numbers(array))]
        elif contents is not None and contents.dtype == object:  # the result of shape arithmetic
            items = list(map(self._element, contents.flat, _numbers(array)))
        else:
            return Fact(dtype, self._shape(inferred, array), contents)
        return Fact(dtype, array.shape, tidy(np.array(items, object).reshape(array.shape), dtype))

    def _shape(self, inferred: Fact, array: Any) -> tuple[Dim, ...]:
        if inferred.shape is None or len(inferred.shape) != array.ndim:
            return tuple(self._dim(None, size) for size in array.shape)
        return tuple(map(self._dim, inferred.shape, array.shape))

    def _dim(self, inferred: Dim | None, size: int) -> Dim:
        if isinstance(inferred, int) or size < 2:
            return size
        return self._symbol((inferred, size), size, minimum=2)

    def _element(self, inferred: Dim, number: int) -> Dim:
        """An element of a result of shape arithmetic. It counts as a dimension unless it depends on a loop counter."""
        if isinstance(inferred, int) or not any(symbol.name.startswith(COUNTER) for symbol in expr.symbols(inferred)):
            return self._dim(inferred, number)
        if 0 <= number < _MAX_LENGTH:
            return self._symbol((inferred, number, COUNTER), number, minimum=0, min_limit=self._horizon)
        return self._length(inferred, number, self._horizon)

    def _length(self, key: Hashable, number: int, min_limit: int) -> Dim:
        """A length or a position, of either sign. -1, 0 and 1 stay numbers, as ops give them meanings of their own."""
        if not 2 <= abs(number) < _MAX_LENGTH:
            return number
        symbol = self._symbol((key, number, COUNTER), abs(number), minimum=2, min_limit=min_limit)
        return symbol if number > 0 else -symbol

    def _symbol(self, key: Hashable, size: int, *, minimum: int, min_limit: int = 0) -> Dim:
        """The symbol of `key`, which is new on first use."""
        if key not in self._symbols:
            name = f"n{len(self.sizes)}"
            self.sizes[name] = size
            self.limits[name] = bucket(max(size, min_limit))
            self._symbols[key] = expr.symbol(name, minimum)
        return self._symbols[key]


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _numbers(array: Any) -> list[int]:
    return on_host(array).reshape(-1).tolist()


def _contents_key(fact: Fact) -> Hashable:
    if fact.contents is None:
        return None
    if fact.contents.dtype == object:
        return tuple(fact.contents.flat)
    return fact.contents.tobytes()
