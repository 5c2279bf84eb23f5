"""Loads and stores of 16 bytes at once."""

from __future__ import annotations

from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir.scalar import Buffer

LANES = 8  # the consecutive elements that a vectorized invocation takes


class VectorLane(NamedTuple):
    vector: Dim
    lane: int


def vector_width(buffer: Buffer) -> int:
    return min(LANES, 128 // buffer.dtype.bitwidth)


def vector_lane(buffer: Buffer, offset: Dim) -> VectorLane | None:
    """The aligned vector that holds an element, and the element's place in it, if that place is a constant."""
    width = vector_width(buffer)
    terms = expr.terms(offset)
    if any(coefficient % width for monomial, coefficient in terms.items() if monomial):
        return None
    return VectorLane(offset // width, terms.get((), 0) % width)
