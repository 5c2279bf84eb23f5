"""Tensors that are not computed until something needs them in memory.

A tensor is a function from an index to an expression. Layout ops compose index maps and elementwise ops compose
expressions, so a chain of them costs one kernel, or none when the reader takes the expression itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index
from runtime.graph.views import broadcast_index, reshaped
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Buffer, Scalar, kind_of


@dataclass(eq=False)
class Tensor:
    """`sources` are the tensors that `at` reads, `uses` counts its readers, and `array` is a constant's data."""

    shape: Shape
    dtype: ir.DataType
    at: Callable[[Index], Scalar]
    sources: tuple[Tensor, ...] = ()
    computes: bool = False  # false if it only moves elements
    uses: int = 1
    array: np.ndarray | None = None
    cache: StateBuffer | None = None
    label: str = ""
    node: str = ""  # the name of the node that it is a result of
    parts: tuple[int, tuple[Tensor, ...]] | None = None  # an axis, and the tensors that are laid end to end along it

    @property
    def count(self) -> Dim:
        return expr.product(self.shape)

    def broadcast(self, at: Index, shape: Shape) -> Scalar:
        return self.at(broadcast_index(at, shape, self.shape))

    def reshaped(self, at: Index, shape: Shape) -> Scalar:
        return self.at(reshaped(at, shape, self.shape))

    def read_from(self, stored: Tensor) -> None:
        """From now on, readers load this tensor's elements from a copy in memory."""
        self.at = stored.at
        self.sources = ()
        self.computes = False
        self.cache = None
        self.parts = None

    def flat(self) -> Scalar:
        """The element at offset `i`."""
        return self.at(expr.unravel(expr.index("i", self.count), self.shape))


@dataclass(frozen=True)
class StateBuffer:
    """State that stays on the device, laid out for its greatest shape. `successor` is its next value in the graph."""

    buffer: Buffer
    capacity: Shape
    successor: ir.Value
    is_observed: bool = False  # a caller fills it and reads it, so it must lie as the graph declares it
    is_tentative: bool = False  # the call's later tokens may be taken back, so it may gain rows, and must lose nothing


def from_buffer(buffer: Buffer, shape: Shape, dtype: ir.DataType, layout: Shape | None = None) -> Tensor:
    return Tensor(shape, dtype, lambda at: scalar.load(buffer, buffer.offset(at, layout or shape), kind_of(dtype)))


def pick(position: Dim, pieces: Sequence[tuple[Dim, Callable[[Dim], Scalar]]]) -> Scalar:
    """The element at `position` of pieces laid end to end, each a length and a reader."""
    (length, read), *rest = pieces
    first = scalar.less(position, length) if rest else scalar.constant(True, "b")
    return scalar.select(first, lambda: read(expr.clamp(position, length)), lambda: pick(position - length, rest))


def is_inside(index: Index, shape: Shape) -> Scalar:
    inside = scalar.constant(expr.product(shape) != 0, "b")
    for position, extent in zip(index, shape, strict=True):
        in_range = scalar.apply("And", scalar.less(-1, position), scalar.less(position, extent))
        inside = scalar.apply("And", inside, in_range)
    return inside
