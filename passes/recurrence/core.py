"""The frozen record of a delta-rule recurrence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.axes import Place, extent
from runtime.graph import expr
from runtime.graph.expr import Dim

STAYS = "none needed: the recurrence stays as it is"
_NAMES = ("#request", "#token", "#head", "#key", "#value")  # unlike any that a model gives a dimension


@dataclass(frozen=True)
class Axes:
    """Index variables for the batch, the token, the head, and the key and value channels."""

    b: Dim
    s: Dim
    h: Dim
    k: Dim
    v: Dim

    @classmethod
    def of(cls, batch: Dim, sequence: Dim, heads: Dim, key_size: Dim, value_size: Dim) -> Axes:
        return cls(*map(expr.index, _NAMES, (batch, sequence, heads, key_size, value_size)))

    def each_token(self, *channel: Dim) -> tuple[Dim, ...]:
        return self.b, self.s, self.h, *channel

    @property
    def state(self) -> tuple[Dim, ...]:
        """In the order in which the op stores it."""
        return self.b, self.h, self.v, self.k

    def of_role(self, role: str) -> tuple[Dim, ...]:
        """The axes of an operand. A decay for each head is one that is the same for all key channels."""
        if role == "state":
            return self.state
        if role == "beta":
            return self.each_token()
        return self.each_token(self.v if role == "value" else self.k)


@dataclass(frozen=True)
class Recurrence:
    """`operands` holds query, key and value, and decay (a logarithm), beta and state where there are any.

    The old region computes `output` and `present` from `sources`, each of which plays one of those roles.
    """

    axes: Axes
    operands: dict[str, Place]
    output: Place
    present: Place | None
    scale: float
    sources: dict[ir.Value, str]
    form: str
    repeats: int = 1  # neighbouring heads that share a state, of which `present` keeps one


def read_array(array: np.ndarray, place: Place, axes: Sequence[Dim], sizes: Mapping[str, int]) -> np.ndarray:
    """The contents of `place.value`, with one dimension for each of `axes`."""
    shape = [expr.evaluate(extent(axis), sizes) for axis in axes]
    grids = np.indices(shape, sparse=True)
    indices = {expr.as_atom(axis): grid for axis, grid in zip(axes, grids, strict=True)}
    known = {
        symbol.name: indices[symbol] if symbol in indices else sizes[symbol.name] for symbol in expr.symbols(*place.at)
    }
    return np.broadcast_to(array[tuple(expr.evaluate(position, known) for position in place.at)], shape)
