"""How shape inference settles what algebra alone cannot: whether two dimensions are equal."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations

from runtime.graph import expr
from runtime.graph.expr import Atom, Call, Dim, Expr, Shape, Symbol

UNRESOLVED = "?"  # starts the name of a dimension that is not a function of the inputs' dimensions


def is_resolved(shape: Shape | None) -> bool:
    return shape is not None and not any(symbol.name.startswith(UNRESOLVED) for symbol in expr.symbols(*shape))


def _is_nonzero(dim: Dim) -> bool:
    return expr.nonnegative(dim - 1) or expr.nonnegative(-dim - 1)


class Mismatch(Exception):
    """Shapes cannot be what an op needs."""


class Dims:
    """The compiler's view: a valid input satisfies every op, so an equation that an op needs relates the symbols."""

    def __init__(self) -> None:
        self.relations: dict[Atom, Dim] = {}
        self.ranks: dict[str, int] = {}  # of two equal symbols, the one declared first stays

    def symbol(self, name: str, low: int) -> Dim:
        self.ranks.setdefault(name, len(self.ranks))
        return self.resolve(expr.symbol(name, low))

    def resolve(self, dim: Dim) -> Dim:
        while self.relations and isinstance(dim, Expr) and any(a in self.relations for a in expr.atoms(dim)):
            dim = expr.substitute(dim, self.relations)
        return dim

    def holds(self, dim: Dim) -> bool | None:
        """Whether `dim >= 0`, or None if that depends on the input."""
        if expr.nonnegative(dim):
            return True
        return False if expr.nonnegative(-dim - 1) else None

    def equal(self, a: Dim, b: Dim) -> Dim:
        """Require `a == b`, and return the simpler of the two."""
        if a == b:
            return a
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a - b, Expr):
            self._relate(a - b)
        elif a != b:
            raise Mismatch(f"{a} and {b} must be equal")
        return min(self.resolve(a), self.resolve(b), key=lambda dim: len(list(expr.atoms(dim))))

    def _relate(self, zero: Dim, *, may_fix: bool = True) -> None:
        # A slice of a table stops at the table's end. If only the unclamped length fits, valid inputs stay inside it.
        clamps: dict[Atom, Dim] = {
            atom: max(atom.args, key=lambda arg: isinstance(arg, Expr))
            for atom in expr.atoms(zero)
            if isinstance(atom, Call) and atom.function == "min" and any(isinstance(arg, int) for arg in atom.args)
        }
        if clamps and expr.substitute(zero, clamps) == 0:
            self.relations.update(clamps)
            return
        for call in (atom for atom in expr.atoms(zero) if isinstance(atom, Call) and atom.function != "floordiv"):
            sides = {arg: expr.substitute(zero, {call: arg}) for arg in call.args}
            possible = [arg for arg in sides if sides[arg] == 0] or [
                arg for arg in sides if not _is_nonzero(sides[arg])
            ]
            if len(possible) == 1:  # only one side of this minimum or maximum lets the equation hold
                self.relations[call] = possible[0]
                return self._relate(self.resolve(zero), may_fix=may_fix)
        for a, b in combinations(map(expr.of_atom, sorted(expr.symbols(zero))), 2):
            factor, rest = expr.divide(zero, a - b)
            if rest == 0 and isinstance(factor, Expr) and _is_nonzero(factor):
                return self._relate(a - b, may_fix=may_fix)
        if any(isinstance(atom, Call) for atom in expr.atoms(zero)):
            return
        solutions = {}
        for atom in expr.symbols(zero):
            slope, rest = expr.divide(zero, expr.of_atom(atom))
            solved = slope in (1, -1) and atom not in expr.symbols(rest) and expr.nonnegative(-slope * rest)
            if solved and (may_fix or isinstance(rest, Expr)):
                solutions[atom] = -slope * rest
        if solutions:
            last: Symbol = max(solutions, key=lambda atom: self.ranks.get(atom.name, 0))
            self.relations[last] = solutions[last]

    def _stretch(self, a: Dim, b: Dim) -> Dim:
        a, b = self.resolve(a), self.resolve(b)
        if isinstance(a, int) != isinstance(b, int):  # the symbol may be 1 or that constant; the result is the same
            return (a if a != 1 else b) if isinstance(a, int) else (b if b != 1 else a)
        if isinstance(a, int):
            return self.equal(a, b) if 1 not in (a, b) else a * b
        if isinstance(a - b, Expr) and is_resolved((a, b)):  # an unresolved dimension may well be 1
            self._relate(a - b, may_fix=False)
        return expr.maximum(self.resolve(a), self.resolve(b))

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                if dim != 1 and dim != result[axis]:
                    result[axis] = dim if result[axis] == 1 else self._stretch(result[axis], dim)
        return tuple(result)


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
        return min(a, b, key=lambda dim: len(list(expr.atoms(dim))))

    def _stretch(self, a: Dim, b: Dim) -> Dim:
        sizes = [expr.evaluate(dim, self.example) for dim in (a, b)]
        if sizes[0] != sizes[1] and 1 in sizes:
            self.equal((a, b)[sizes.index(1)], 1)
            return (b, a)[sizes.index(1)]
        return self.equal(a, b)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return all(expr.evaluate(guard, sizes) >= 0 for guard in self.guards)
