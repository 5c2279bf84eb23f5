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

_LARGEST_LENGTH = 1 << 30  # kernels read symbols as 32-bit integers


class Signature:
    """Facts in which each dimension that can vary is a symbol, unless it is 0 or 1. `sizes` gives the symbols' values.

    The elements of the values in `lengths` are symbols too, each with the room to grow that it gives. What counts
    iterations has room to reach `horizon`.
    """

    def __init__(
        self, known: Facts, values: Mapping[ir.Value, Any], lengths: Mapping[ir.Value, int], horizon: int
    ) -> None:
        self._horizon = horizon
        self._symbols: dict[Hashable, Dim] = {}
        self.sizes: dict[str, int] = {}
        self.limits: dict[str, int] = {}
        self.facts = {
            value: self._fact(value, known[value], array, lengths.get(value)) for value, array in values.items()
        }
        self.key = tuple((value, fact.dtype, fact.shape, _symbolic(fact)) for value, fact in self.facts.items())

    def _symbol(self, key: Hashable, size: int, low: int, room: int = 0) -> Dim:
        if key not in self._symbols:
            self.sizes[name := f"n{len(self.sizes)}"] = size
            self.limits[name] = bucket(max(size, room))
            self._symbols[key] = expr.symbol(name, low)
        return self._symbols[key]

    def _dim(self, known: Dim | None, size: int) -> Dim:
        return size if isinstance(known, int) or size < 2 else self._symbol((known, size), size, 2)

    def _item(self, known: Dim, number: int) -> Dim:
        if isinstance(known, int) or not any(symbol.name.startswith(COUNTER) for symbol in expr.symbols(known)):
            return self._dim(known, number)
        if 0 <= number < _LARGEST_LENGTH:
            return self._symbol((known, number, COUNTER), number, 0, self._horizon)
        return self._length(known, number, self._horizon)

    def _length(self, key: Hashable, number: int, room: int) -> Dim:
        """-1, 0 and 1 stay numbers, since ops give them meanings of their own."""
        if not 2 <= abs(number) < _LARGEST_LENGTH:
            return number
        symbol = self._symbol((key, number, COUNTER), abs(number), 2, room)
        return symbol if number > 0 else -symbol

    def _fact(self, value: ir.Value, known: Fact, array: Any, room: int | None) -> Fact:
        if not hasattr(array, "shape") or array.dtype.kind in "OU":
            return Fact(None, None)
        dtype, contents = ir.DataType.from_numpy(array.dtype), known.contents
        if contents is None and room is not None:
            items = [self._length((value, slot), n, room) for slot, n in enumerate(on_host(array).reshape(-1).tolist())]
        elif contents is not None and contents.dtype == object:
            items = list(map(self._item, contents.flat, on_host(array).reshape(-1).tolist()))
        else:
            dims = known.shape if known.shape is not None and len(known.shape) == array.ndim else (None,) * array.ndim
            return Fact(dtype, tuple(map(self._dim, dims, array.shape)), contents)
        return Fact(dtype, array.shape, tidy(np.array(items, object).reshape(array.shape), dtype))


def _symbolic(fact: Fact) -> Hashable:
    if fact.contents is None:
        return None
    return tuple(fact.contents.flat) if fact.contents.dtype == object else fact.contents.tobytes()
