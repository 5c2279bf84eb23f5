"""The frozen record of a delta-rule recurrence."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from passes.axes import Place
from runtime.graph import expr
from runtime.graph.expr import Dim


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
        return cls(*map(expr.index, "bshkv", (batch, sequence, heads, key_size, value_size)))

    def each_token(self, *channel: Dim) -> tuple[Dim, ...]:
        return self.b, self.s, self.h, *channel

    @property
    def state(self) -> tuple[Dim, ...]:
        """In the order in which the op stores it."""
        return self.b, self.h, self.v, self.k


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
