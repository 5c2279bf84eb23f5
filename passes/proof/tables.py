"""An element of a constant at a symbolic index. The constant's structure decides how much can be said of it."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from passes.proof.cases import Case
from runtime.graph import expr
from runtime.graph.expr import Dim

_MAX_RUNS = 6
_LARGEST_EXACT = 2**53


class Run(NamedTuple):
    """Up to and including position `last`, the elements lie between `low` and `high`."""

    last: int
    low: float
    high: float


@dataclass(frozen=True)
class Entry:
    """Either `formula` gives the element, or it lies between `low` and `high`."""

    low: float
    high: float
    formula: Dim | None = None


class Table:
    """A constant, without the axes along which it only repeats."""

    def __init__(self, array: np.ndarray) -> None:
        if array.dtype.kind not in "biu" and array.dtype.itemsize < 4:
            array = array.astype(np.float32)
        self._axes = [axis for axis in range(array.ndim) if (array != array.take([0], axis)).any()]
        self._array = array[tuple(slice(None) if axis in self._axes else 0 for axis in range(array.ndim))]
        self._rows: dict[tuple[int, int], Table] = {}
        self._identities: dict[tuple[Dim, ...], tuple[Hashable, bool]] = {}

    def narrowed(self, at: Sequence[Dim]) -> tuple[Table, list[Dim]]:
        """The part that the index's known positions select, and the rest of the index."""
        index = [at[axis] for axis in self._axes]
        for axis, position in enumerate(index):
            if isinstance(position, int):
                if (axis, position) not in self._rows:
                    self._rows[axis, position] = Table(np.asarray(self._array.take(position, axis)))
                return self._rows[axis, position].narrowed(index[:axis] + index[axis + 1 :])
        return self, index

    def entry(self, case: Case, index: Sequence[Dim]) -> Entry:
        """`index` comes from `narrowed`."""
        if index and self._slopes is not None:
            start = int(self._array.flat[0])
            formula = start + sum(slope * position for slope, position in zip(self._slopes, index, strict=True))
            return Entry(*self._extremes, formula)
        if self._runs:
            position = index[0] if len(index) == 1 else index[1] - index[0] + self._array.shape[0] - 1
            for run in self._runs[:-1]:
                if case.is_nonnegative(run.last - position):
                    return Entry(run.low, run.high)
            return Entry(self._runs[-1].low, self._runs[-1].high)
        return Entry(*self._extremes)

    def identity(self, index: Sequence[Dim]) -> tuple[Hashable, bool]:
        """Equal for reads that give equal numbers, also from other constants or columns; and a flag for the sign."""
        if tuple(index) not in self._identities:
            self._identities[tuple(index)] = _identity(self._array, list(index))
        return self._identities[tuple(index)]

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        return self._array.min().item(), self._array.max().item()

    @cached_property
    def _slopes(self) -> list[int] | None:
        """The step along each axis, if the elements are whole numbers that count evenly."""
        if not all(abs(limit) < _LARGEST_EXACT for limit in self._extremes):
            return None
        if min(self._array.shape) < 3:  # two numbers are better told apart as runs
            return None
        corner = self._array[(slice(3),) * self._array.ndim]
        return _even_steps(corner) and _even_steps(self._array)  # the corner rules out most, and takes no memory

    @cached_property
    def _runs(self) -> list[Run]:
        """A few runs along a vector, or of a matrix's diagonals; or none."""
        array = self._array
        if array.ndim == 1:
            lows = highs = array
        elif array.ndim == 2:
            diagonals = [array.diagonal(offset) for offset in range(1 - array.shape[0], array.shape[1])]
            lows = np.array([each.min() for each in diagonals])
            highs = np.array([each.max() for each in diagonals])
        else:
            return []
        lasts = [*np.flatnonzero((lows[1:] != lows[:-1]) | (highs[1:] != highs[:-1])).tolist(), len(lows) - 1]
        if len(lasts) <= _MAX_RUNS:
            return [Run(last, lows.item(last), highs.item(last)) for last in lasts]
        if array.ndim == 1:
            return []
        main = array.shape[0] - 1  # an irregular matrix may still be triangular
        parts = [slice(0, main), slice(main, main + 1), slice(main + 1, len(lows))]
        return [Run(part.stop - 1, lows[part].min().item(), highs[part].max().item()) for part in parts]


def _even_steps(array: np.ndarray) -> list[int] | None:
    numbers = array.astype(np.int64)
    if (numbers != array).any():
        return None
    steps = [np.diff(numbers, axis=axis) for axis in range(numbers.ndim)]
    return [each.item(0) for each in steps] if all((each == each.item(0)).all() for each in steps) else None


def _identity(array: np.ndarray, index: list[Dim]) -> tuple[Hashable, bool]:
    for axis, position in enumerate(index):
        symbols = list(expr.symbols(position))
        if len(symbols) == 1 and isinstance(symbols[0].end, int):  # keep just the columns that it can read
            columns = expr.evaluate(position, {symbols[0].name: np.arange(symbols[0].end)})
            array = array.take(columns, axis, mode="clip")
            index[axis] = expr.of_atom(symbols[0])
    nonzero = array[array != 0]
    negated = array.dtype.kind == "f" and bool(nonzero.size and nonzero[0] < 0)
    contents = (-array if negated else array) + array.dtype.type(0)  # which makes -0 into 0
    return (hashlib.sha256(contents.tobytes()).digest(), array.dtype, array.shape, tuple(index)), negated
