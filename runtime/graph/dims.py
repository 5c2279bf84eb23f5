"""How shape inference settles what algebra alone cannot: whether two dimensions are equal."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from itertools import combinations

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Expr, Shape, Symbol

UNRESOLVED = "?"  # starts the name of a dimension that is not a function of the inputs' dimensions


def is_resolved(shape: Shape | None) -> bool:
    return shape is not None and not any(symbol.name.startswith(UNRESOLVED) for symbol in expr.symbols(*shape))


def _is_nonzero(dim: Dim) -> bool:
    return expr.nonnegative(dim - 1) or expr.nonnegative(-dim - 1)


def _simpler(a: Dim, b: Dim) -> Dim:
    return min(a, b, key=lambda dim: len(list(expr.atoms(dim))))


def _unclamped(zero: Dim) -> dict[Atom, Dim]:
    """For each `min(length, constant)` in `zero`, the length."""
    lengths: dict[Atom, Dim] = {}
    for atom in expr.atoms(zero):
        if isinstance(atom, Call) and atom.function == "min" and any(isinstance(arg, int) for arg in atom.args):
            first, second = atom.args
            lengths[atom] = first if isinstance(first, Expr) else second
    return lengths


def _forced_side(zero: Dim) -> dict[Atom, Dim]:
    """The first minimum or maximum in `zero` of which only one side lets it be 0, mapped to that side."""
    for atom in expr.atoms(zero):
        if not isinstance(atom, Call) or atom.function == "floordiv":
            continue
        outcomes = {side: expr.substitute(zero, {atom: side}) for side in atom.args}
        sides = [side for side, outcome in outcomes.items() if outcome == 0]
        if not sides:
            sides = [side for side, outcome in outcomes.items() if not _is_nonzero(outcome)]
        if len(sides) == 1:
            return {atom: sides[0]}
    return {}


def _vanishing_difference(zero: Dim) -> Dim | None:
    """`a - b`, if `zero` is that difference of two symbols times a symbolic factor that is never 0."""
    for a, b in combinations(map(expr.of_atom, sorted(expr.symbols(zero))), 2):
        factor, rest = expr.divide(zero, a - b)
        if rest == 0 and isinstance(factor, Expr) and _is_nonzero(factor):
            return a - b
    return None


def _solutions(zero: Dim, *, may_fix: bool) -> dict[Symbol, Dim]:
    """The symbols for which the polynomial equation `zero == 0` can be solved, each with its value."""
    solutions = {}
    for symbol in expr.symbols(zero):
        slope, rest = expr.divide(zero, expr.of_atom(symbol))
        if slope not in (1, -1) or symbol in expr.symbols(rest):
            continue
        solution = -slope * rest
        if expr.nonnegative(solution) and (may_fix or isinstance(solution, Expr)):
            solutions[symbol] = solution
    return solutions


class Mismatch(Exception):
    """Shapes cannot be what an op needs."""


class Dims:
    """The compiler's view: a valid input satisfies every op, so an equation that an op needs relates the symbols."""

    def __init__(self) -> None:
        self.relations: dict[Atom, Dim] = {}  # what each eliminated atom equals
        self._declaration_order: dict[str, int] = {}  # of two equal symbols, the one declared first stays
        self.token_lengths: set[Symbol] = set()  # those of the first input
        self.cache_lengths: set[Symbol] = set()  # those that are 0 in a first call

    def fork(self) -> Dims:
        """A copy whose new relations do not reach this one."""
        forked = copy(self)
        forked.relations = dict(self.relations)
        return forked

    def symbol(self, name: str, low: int) -> Dim:
        self._declaration_order.setdefault(name, len(self._declaration_order))
        return self.resolve(expr.symbol(name, low))

    def resolve(self, dim: Dim) -> Dim:
        """`dim` without the atoms that relations have eliminated."""
        while self.relations and isinstance(dim, Expr) and any(atom in self.relations for atom in expr.atoms(dim)):
            dim = expr.substitute(dim, self.relations)
        return dim

    def holds(self, dim: Dim) -> bool | None:
        """Whether `dim >= 0`, or None if that depends on the input."""
        if expr.nonnegative(dim):
            return True
        if expr.nonnegative(-dim - 1):
            return False
        return None

    def equal(self, a: Dim, b: Dim) -> Dim:
        """Require `a == b`, and return the simpler of the two."""
        if a == b:
            return a
        a = self.resolve(a)
        b = self.resolve(b)
        if isinstance(a - b, Expr):
            self._relate(a - b)
        elif a != b:
            raise Mismatch(f"{a} and {b} must be equal")
        return _simpler(self.resolve(a), self.resolve(b))

    def _relate(self, zero: Dim, *, may_fix: bool = True) -> None:
        """Record what follows from `zero == 0`. Only with `may_fix` may a symbol become a constant."""
        # A slice of a table stops at the table's end. If only the unclamped length fits, valid inputs stay inside it.
        unclamped = _unclamped(zero)
        if unclamped and expr.substitute(zero, unclamped) == 0:
            self.relations.update(unclamped)
            return
        forced = _forced_side(zero)
        if forced:
            self.relations.update(forced)
            self._relate(self.resolve(zero), may_fix=may_fix)
            return
        difference = _vanishing_difference(zero)
        if difference is not None:
            self._relate(difference, may_fix=may_fix)
            return
        if any(isinstance(atom, Call) for atom in expr.atoms(zero)):
            return
        solutions = _solutions(zero, may_fix=may_fix)
        if solutions:
            newest = max(solutions, key=lambda symbol: self._declaration_order.get(symbol.name, 0))
            self.relations[newest] = solutions[newest]

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                if dim != 1 and dim != result[axis]:
                    result[axis] = dim if result[axis] == 1 else self._broadcast_dims(result[axis], dim)
        return tuple(result)

    def _broadcast_dims(self, a: Dim, b: Dim) -> Dim:
        """The result for two dimensions that are spelled differently, and neither as 1."""
        a = self.resolve(a)
        b = self.resolve(b)
        if a == 1:
            return b
        if b == 1:
            return a
        if isinstance(a, int) and isinstance(b, int):
            return self.equal(a, b)
        if isinstance(a, int) or isinstance(b, int):  # the symbol may be 1 or that constant; the result is the same
            return a if isinstance(a, int) else b
        if isinstance(a - b, Expr) and is_resolved((a, b)):  # an unresolved dimension may well be 1
            before = dict(self.relations)
            tied = self._tied_caches()
            self._relate(a - b, may_fix=False)
            if len(self.relations) > len(before) and self._tied_caches() > tied:  # a side is 1 in a first call
                self.relations = before
        return expr.maximum(self.resolve(a), self.resolve(b))

    def _tied_caches(self) -> set[Symbol]:
        """The cache lengths that follow from the new tokens alone, other than by being their number."""
        lengths = {symbol: self.resolve(expr.of_atom(symbol)) for symbol in self.cache_lengths}
        derived = {symbol: expr.symbols(length) for symbol, length in lengths.items() if not expr.as_atom(length)}
        return {symbol for symbol, sources in derived.items() if sources and sources <= self.token_lengths}


class GuardedDims(Dims):
    """The planner's view: example sizes answer each question, and the plan serves only sizes that answer alike."""

    def __init__(self, example: Mapping[str, int]) -> None:
        super().__init__()
        self.example = example
        self.guards: dict[Dim, None] = {}  # each must be >= 0

    def holds(self, dim: Dim) -> bool:
        answer = super().holds(dim)
        if answer is None:
            answer = bool(expr.evaluate(dim, self.example) >= 0)
            self.guards[dim if answer else -dim - 1] = None
        return answer

    def equal(self, a: Dim, b: Dim) -> Dim:
        if a != b and not (self.holds(a - b) and self.holds(b - a)):
            raise Mismatch(f"{expr.evaluate(a, self.example)} and {expr.evaluate(b, self.example)} must be equal")
        return _simpler(a, b)

    def _broadcast_dims(self, a: Dim, b: Dim) -> Dim:
        size_a = expr.evaluate(a, self.example)
        size_b = expr.evaluate(b, self.example)
        if size_a == 1 and size_b != 1:
            self.equal(a, 1)
            return b
        if size_b == 1 and size_a != 1:
            self.equal(b, 1)
            return a
        return self.equal(a, b)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Whether `sizes` answer every question as the example did."""
        return all(expr.evaluate(guard, sizes) >= 0 for guard in self.guards)
