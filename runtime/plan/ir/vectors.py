"""Loads and stores of 16 bytes at once."""

from __future__ import annotations

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.plan.ir.scalar import Buffer

LANES = 8


def width_of(buffer: Buffer) -> int:
    return min(LANES, 128 // buffer.dtype.bitwidth)


def within_vector(buffer: Buffer, offset: Dim) -> tuple[Dim, int] | None:
    """The aligned vector that holds an element, and the element's place in it, if that place is a constant."""
    width, terms = width_of(buffer), expr.terms(offset)
    if any(coefficient % width for monomial, coefficient in terms.items() if monomial):
        return None
    return offset // width, terms.get((), 0) % width
