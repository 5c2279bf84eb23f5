"""A plan for one request, run for many at once.

The graph is planned as a batch of one. Each launch then has the workgroups of all requests, and each request has its
own lengths and its own part of every buffer. So a request computes what it would alone, whatever the graph does with
its lengths. Only matmuls with a weight, and experts, see all requests: their rows lie end to end, and the weight is
read once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Symbol
from runtime.graph.interface import SEQUENCE
from runtime.plan.ir import scalar
from runtime.plan.ir.scalar import Buffer

# Symbols of the whole run.
REQUESTS = "requests"
TOKENS = "tokens"  # the new tokens of all requests
# Symbols of one request.
REQUEST = "request"  # its number in the run
FIRST_TOKEN = "first_token"  # the new tokens of the requests before it

_ALIGNMENT_BITS = 128  # of a request's part of a buffer, so that it can be read in vectors
_ANY_NUMBER = 1 << 30


class Share(NamedTuple):
    """An upper bound on a count of one request: `per_token * sequence + per_request`."""

    per_token: int
    per_request: int


@dataclass(frozen=True, kw_only=True)
class Stacking:
    """The host writes `table` before each run. A symbol of one request has a column in it, with an entry for each."""

    table: Buffer
    totals: Mapping[str, int]  # where `REQUESTS` and `TOKENS` are
    columns: Mapping[str, int]  # where each column starts
    owners: int  # where the column starts that has, for each token, the number of its request
    limits: Mapping[str, int]  # of every symbol
    is_alone: bool = False  # one request has all of every buffer. Only code generation, which finds its lengths, cares

    @property
    def is_single(self) -> bool:
        return self.limits[REQUESTS] == 1

    @property
    def requests(self) -> Dim:
        return 1 if self.is_single else expr.symbol(REQUESTS, 1)

    def total(self, count: Dim) -> Dim:
        """An upper bound on the sum of `count` over all requests. It is exact for a count that `is_even`."""
        return self._total(self.share(count))

    def _total(self, share: Share) -> Dim:
        return share.per_token * expr.symbol(TOKENS, 1) + share.per_request * self.requests

    def is_even(self, count: Dim) -> bool:
        """Whether it is the same for each request, or the same for each token."""
        return isinstance(count, int) or count == self.share(count).per_token * expr.symbol(SEQUENCE, 1)

    def share(self, count: Dim) -> Share:
        slope, constant = self._linear_bound(count)
        return Share(math.ceil(slope), max(math.ceil(constant), 0))

    def _linear_bound(self, count: Dim) -> tuple[Fraction, Fraction]:
        """A slope and a constant, with `count <= slope * sequence + constant`."""
        slope = Fraction()
        constant = Fraction()
        for monomial, coefficient in expr.terms(count).items():
            factors = list(monomial)
            rising = next(filter(_is_linear_in_sequence, factors), None)
            if rising is None:
                constant += self._bound(coefficient * expr.product(map(expr.of_atom, factors)))
                continue
            factors.remove(rising)
            scale = max(self._bound(coefficient * expr.product(map(expr.of_atom, factors))), 0)
            inner_slope, inner_constant = self._linear_bound_of_atom(rising)
            slope += scale * inner_slope
            constant += scale * inner_constant
        return slope, constant

    def _linear_bound_of_atom(self, atom: Atom) -> tuple[Fraction, Fraction]:
        if not isinstance(atom, Call):
            return Fraction(1), Fraction()
        dividend, divisor = atom.args
        assert isinstance(divisor, int)
        slope, constant = self._linear_bound(dividend)
        return slope / divisor, constant / divisor

    def _bound(self, value: Dim) -> int:
        return expr.interval(value, self.limits)[1]

    def _share_of(self, buffer: Buffer) -> Share:
        share = self.share(buffer.count)
        if buffer.holds_matrix:
            return share
        return Share(*(aligned_count(count, buffer.dtype.bitwidth) for count in share))

    def count(self, buffer: Buffer) -> Dim:
        """The elements of a buffer for all requests. Of an external one, only those that a request can reach."""
        return self._total(self._share_of(buffer)) if _is_stacked(buffer) else buffer.count

    def start(self, buffer: Buffer) -> Dim:
        """The element at which a request's part of a buffer starts."""
        if buffer.part is not None:
            return buffer.part * self._share_of(buffer).per_request
        if self.is_single or not _is_stacked(buffer):
            return 0
        share = self._share_of(buffer)
        return share.per_token * expr.symbol(FIRST_TOKEN) + share.per_request * expr.symbol(REQUEST)

    def is_aligned(self, buffer: Buffer) -> bool:
        """Whether every request's part starts at a multiple of 16 bytes."""
        steps = expr.terms(self.start(buffer)).values()
        return all(step * buffer.dtype.bitwidth % _ALIGNMENT_BITS == 0 for step in steps)

    def workgroups(self, groups: Dim) -> Dim:
        """Enough for all requests, when it is evaluated with the greatest value of each symbol."""
        return self.requests * (groups if _never_falls(groups) else self._bound(groups))

    def entry(self, position: Dim) -> Dim:
        """A number in the table."""
        return scalar.as_index(scalar.load(self.table, position), _ANY_NUMBER)


def aligned_count(count: int, bitwidth: int) -> int:
    """The elements from one request's part of a buffer to the next."""
    vector = _ALIGNMENT_BITS // bitwidth
    return -(-count // vector) * vector


def _is_stacked(buffer: Buffer) -> bool:
    return buffer.kind in ("scratch", "zeroed") and buffer.part is None


def _is_linear_in_sequence(atom: Atom) -> bool:
    """Whether it is the new tokens, or a quotient by a constant of something that has them and is not negative."""
    if isinstance(atom, Symbol):
        return atom.name == SEQUENCE
    assert isinstance(atom, Call)
    dividend, divisor = atom.args
    if atom.function != "floordiv" or not isinstance(divisor, int):
        return False
    return expr.nonnegative(dividend) and any(symbol.name == SEQUENCE for symbol in expr.symbols(dividend))


def _never_falls(value: Dim) -> bool:
    """Whether no symbol's growth can make it smaller."""
    for monomial, coefficient in expr.terms(value).items():
        if monomial and coefficient < 0:
            return False
        if len(monomial) > 1 and not all(expr.nonnegative(expr.of_atom(atom)) for atom in monomial):
            return False
        for atom in monomial:
            if not isinstance(atom, Call):
                continue
            if not all(map(_never_falls, atom.args)):
                return False
            if atom.function == "floordiv" and not isinstance(atom.args[1], int):
                return False
    return True
