"""Proof by cases. Plain Python code asks whether an integer is negative, and is run once for each possible answer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from passes.proof import linear
from passes.proof.linear import Inequality, System, Variable
from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED
from runtime.graph.expr import Atom, Call, Dim, Expr, Symbol

Result = TypeVar("Result")
_UNKNOWN = "$"  # starts the name of an integer that is not a length
_LOWEST = -(1 << 200)
_MAX_ELEMENTS = 1 << 48  # in any tensor
_MAX_CASES = 4000


class Impossible(Exception):
    """No input leads to this case."""


class TooManyCases(Exception):
    pass


def each_case(run: Callable[[Case], Result], max_length: int) -> Iterator[Result]:
    """What `run` gives in every case. Together the cases cover all lengths up to `max_length`, and all data."""
    pending: list[list[bool]] = [[]]
    for _ in range(_MAX_CASES):
        if not pending:
            return
        prefix = pending.pop()
        case = Case(prefix, max_length)
        results = []
        with suppress(Impossible):
            results.append(run(case))
        pending += [[*case.answers[:fork], False] for fork in range(len(prefix), len(case.answers))]
        yield from results
    raise TooManyCases


class Case:
    """What is known on one way through the questions. The first forks take `prefix`, and later ones say yes."""

    def __init__(self, prefix: list[bool], max_length: int) -> None:
        self.answers: list[bool] = []
        self._prefix = prefix
        self._max_length = max_length
        self._system: System = frozenset()
        self._box = linear.Box()
        self._facts: list[Dim] = []  # each is at least 0
        self._declared: set[Variable] = set()
        self._guesses: dict[Hashable, bool] = {}
        self._unknowns = 0

    @property
    def has_guessed(self) -> bool:
        return bool(self._guesses)

    def unknown(self, low: Dim | None = None, high: Dim | None = None) -> Dim:
        """A new integer, of which only these limits are known."""
        self._unknowns += 1
        number = expr.symbol(f"{_UNKNOWN}{self._unknowns}", low if isinstance(low, int) else _LOWEST)
        if isinstance(low, Expr):
            self.assume(number - low)
        if high is not None:
            self.assume(high - number)
        return number

    def unknown_index(self, extent: Dim) -> Dim:
        """Some index into an axis, which must not be empty."""
        self._unknowns += 1
        return expr.index(f"{_UNKNOWN}{self._unknowns}", extent)

    def assume(self, nonnegative: Dim) -> None:
        """Leave out the inputs for which this is negative."""
        nonnegative = self.simplified(nonnegative)
        if self._box.excludes(Inequality.of(*self._linear(-nonnegative - 1))):
            return
        self._add(nonnegative)
        if not linear.is_satisfiable(self._system):
            raise Impossible

    def assume_index(self, index: Dim, extent: Dim) -> None:
        self.assume(index)
        self.assume(extent - 1 - index)

    def is_nonnegative(self, number: Dim) -> bool:
        """Splits the case if both answers are possible."""
        number = self.simplified(number)
        if isinstance(number, int):
            return number >= 0
        if not self._allows(-number - 1):
            return True
        if not self._allows(number):
            return False
        answer = self._fork()
        self._add(number if answer else -number - 1)
        return answer

    def are_equal(self, a: Dim, b: Dim) -> bool:
        return self.is_nonnegative(a - b) and self.is_nonnegative(b - a)

    def is_index(self, index: Dim, extent: Dim) -> bool:
        return self.is_nonnegative(index) and self.is_nonnegative(extent - 1 - index)

    def guess(self, question: Hashable) -> bool:
        """A yes or no of which nothing is known, except that the same question gets the same answer."""
        if question not in self._guesses:
            self._guesses[question] = self._fork()
        return self._guesses[question]

    def bounds(self, number: Dim) -> tuple[float, float]:
        number = self.simplified(number)
        if isinstance(number, int):
            return number, number
        coefficients, constant = self._linear(number)
        return linear.bounds(self._system, coefficients, constant)

    def simplified(self, number: Dim) -> Dim:
        """The same number without minima and maxima, and with no more divisions by a length than are needed."""
        if isinstance(number, Expr) and any(_can_be_split(atom) for atom in expr.atoms(number)):
            return expr.rewrite(number, self._split)
        return number

    def example(self, wanted: Iterable[Dim]) -> dict[Symbol, int] | None:
        """A value for each symbol, those in `wanted` included, that leads to this case; if one is found.

        Use it with `expr.substitute`: an index may have the name of one of the model's dimensions.
        """
        for symbol in sorted(expr.symbols(*wanted)):
            self._linear(expr.of_atom(symbol))
        found = linear.solution(self._system)
        if found is None:
            return None
        atoms = {variable[0]: number for variable, number in found.items() if len(variable) == 1}
        values = {atom: number for atom, number in atoms.items() if isinstance(atom, Symbol)}
        values = {symbol: max(symbol.low, 0) for symbol in expr.symbols(*self._facts)} | values
        try:
            holds = all(expr.nonnegative(expr.substitute(fact, values)) for fact in self._facts)
        except ZeroDivisionError:
            return None
        return values if holds else None

    def _fork(self) -> bool:
        position = len(self.answers)
        self.answers.append(self._prefix[position] if position < len(self._prefix) else True)
        return self.answers[-1]

    def _split(self, atom: Atom) -> Dim | None:
        if not isinstance(atom, Call) or not _can_be_split(atom):
            return None
        a, b = map(self.simplified, atom.args)
        if atom.function == "floordiv":
            quotient, remainder = expr.divide(a, b)
            return quotient if self.is_index(remainder, b) else a // b
        return a if self.is_nonnegative(a - b) == (atom.function == "max") else b

    def _allows(self, nonnegative: Dim) -> bool:
        inequality = Inequality.of(*self._linear(nonnegative))
        if self._box.excludes(inequality):
            return False
        return linear.is_satisfiable(self._system | {inequality})

    def _add(self, nonnegative: Dim) -> None:
        inequality = Inequality.of(*self._linear(nonnegative))
        self._system |= {inequality}
        self._box.narrow(inequality)
        self._facts.append(nonnegative)

    def _linear(self, number: Dim) -> tuple[dict[Variable, int], int]:
        coefficients = dict(expr.terms(number))
        constant = coefficients.pop((), 0)
        for variable in coefficients:
            if variable not in self._declared:
                self._declared.add(variable)
                self._declare(variable)
        return coefficients, constant

    def _declare(self, variable: Variable) -> None:
        """Add what is known of a variable by its nature."""
        number = expr.product(map(expr.of_atom, variable))
        atom = expr.as_atom(number)
        if isinstance(atom, Symbol):
            self._add(number - atom.low)
            if atom.end is not None:
                self._add(self.simplified(atom.end) - 1 - number)
            elif atom.name.startswith(UNRESOLVED):  # no premise limits a length that is computed from data
                self._add(_MAX_ELEMENTS - number)
            elif not atom.name.startswith(_UNKNOWN):
                self._add(self._max_length - number)
        elif isinstance(atom, Call) and isinstance(atom.args[1], int):
            dividend, divisor = atom.args
            self._add(dividend - number * divisor)
            self._add(number * divisor + divisor - 1 - dividend)
        elif atom is None:  # a product
            limits = [self.bounds(expr.of_atom(factor)) for factor in variable]
            if all(math.isfinite(limit) for pair in limits for limit in pair):
                corners = [int(math.prod(corner)) for corner in itertools.product(*limits)]
                self._add(number - min(corners))
                self._add(max(corners) - number)
        elif expr.nonnegative(number):
            self._add(number)


def _can_be_split(atom: Atom) -> bool:
    return isinstance(atom, Call) and (atom.function != "floordiv" or not isinstance(atom.args[1], int))
