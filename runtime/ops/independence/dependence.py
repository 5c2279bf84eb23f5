"""What one element of a tensor depends on, in terms of its index and the step's lengths.

An element is a function of its dependences, and that function is the same for all lengths. It may always depend on its
index along an axis of fixed size, such as the channel, so that is left out.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from typing import TypeAlias

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index


class Claim(Enum):
    CHUNKS = "chunks"
    BATCH = "batch"
    ROW_LENGTHS = "row_lengths"


@dataclass(frozen=True)
class Tokens:
    """The tokens of request `row`, up to the one in `slot`. Without a slot, those of earlier steps."""

    row: Dim
    slot: Dim | None


@dataclass(frozen=True)
class Number:
    """An integer, such as a length or an index."""

    value: Dim
    origin: str = field(compare=False)  # the node that brought it in
    sign_only: bool = False  # all that matters is whether it is negative


@dataclass(frozen=True)
class Carried:
    """A state input, read other than by the cache or the fused op that updates it."""

    state: ir.Value


@dataclass(frozen=True)
class Switch:
    """Whether there are more than `length` tokens so far."""

    length: int


@dataclass(frozen=True)
class Obstacle:
    """Something that keeps a claim from being proved."""

    claim: Claim
    reason: str = field(compare=False)
    firm: bool = False  # it counts even in the selection of a sparse attention


Dependence: TypeAlias = Tokens | Number | Carried | Switch | Obstacle
Dependences: TypeAlias = tuple[Dependence, ...]


def describe(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name!r}"


@lru_cache(maxsize=1 << 12)
def own_index(shape: Shape) -> Index:
    """The variables in which the dependences of a tensor of this shape are written."""
    return tuple(expr.index(f"i{axis}", dim) for axis, dim in enumerate(shape))


def any_index(axis: int, extent: Dim) -> Dim:
    """Stands for every position along an axis."""
    return expr.index(f"any{axis}", extent)


@lru_cache(maxsize=1 << 14)
def at_index(value: Dim, shape: Shape, at: Index) -> Dim:
    """An expression in the `own_index` of `shape`, at index `at`."""
    pairs = zip(map(expr.as_atom, own_index(shape)), at, strict=True)
    return expr.substitute(value, {atom: position for atom, position in pairs if atom is not None})


@lru_cache(maxsize=1 << 14)
def is_fixed(value: Dim) -> bool:
    """Whether it is made only of indices along axes of fixed size."""
    return all(isinstance(symbol.end, int) for symbol in expr.symbols(value))


def moved(dependence: Dependence, shape: Shape, at: Index) -> Dependence:
    """A dependence of a tensor of this shape, for its element at `at`."""
    if isinstance(dependence, Number):
        return replace(dependence, value=at_index(dependence.value, shape, at))
    if isinstance(dependence, Tokens):
        slot = None if dependence.slot is None else at_index(dependence.slot, shape, at)
        return Tokens(at_index(dependence.row, shape, at), slot)
    return dependence


def varies_with(dependences: Dependences, variable: Dim) -> bool:
    expressions = [each.value for each in dependences if isinstance(each, Number)]
    for each in dependences:
        if isinstance(each, Tokens):
            expressions += [each.row, each.slot or 0]
    return expr.mentions(expressions, variable)


def union(dependences: Iterable[Dependence]) -> Dependences:
    """Each once and in order, without the numbers that say nothing."""
    return tuple(each for each in dict.fromkeys(dependences) if not _is_idle(each))


def _is_idle(dependence: Dependence) -> bool:
    if not isinstance(dependence, Number):
        return False
    value = dependence.value
    return is_fixed(value) or (dependence.sign_only and (expr.nonnegative(value) or expr.nonnegative(-value - 1)))


def against_all(reason: str) -> Dependences:
    return tuple(Obstacle(claim, reason, firm=True) for claim in Claim)
