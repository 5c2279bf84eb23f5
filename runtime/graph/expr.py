"""Symbolic integers: polynomials over symbols, floor divisions, minima and maxima.

They serve as dimensions and as tensor indices. A remainder is written `x - d * (x // d)`, so splitting an offset into
indices and joining them again cancels by plain algebra. An expression without symbols is always a Python `int`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

_PROOF_DEPTH = 12


class Atom(str):
    """A factor of a polynomial. Its text is its identity, which makes hashing and ordering cheap and repeatable."""


class Symbol(Atom):
    """An integer in `[low, end)`. One with an `end` is an index; `payload` is how a kernel computes it, if it must."""

    name: str
    low: int
    end: Dim | None
    payload: Any


class Call(Atom):
    """`floordiv`, `min` or `max` of two expressions."""

    function: str
    args: tuple[Dim, Dim]


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """An immutable polynomial. `==` compares spelling; use `nonnegative` to reason about values."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int) and other == 1:
            return self
        total: dict[Monomial, int] = {}
        for right, right_coefficient in terms(other).items():
            for left, left_coefficient in self.terms.items():
                monomial = tuple(sorted(left + right)) if left and right else left or right
                total[monomial] = total.get(monomial, 0) + left_coefficient * right_coefficient
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other if isinstance(other, Expr) else int(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return _floordiv(int(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        return render(self, _describe)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def terms(value: Dim) -> dict[Monomial, int]:
    """The coefficient of each monomial. The constant term has the empty monomial."""
    return value.terms if isinstance(value, Expr) else {(): int(value)}


def _from_terms(found: dict[Monomial, int]) -> Dim:
    nonzero = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
    has_atoms = any(nonzero)
    return Expr(nonzero) if has_atoms else nonzero.get((), 0)


def of_atom(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def as_atom(value: Dim) -> Atom | None:
    """The atom, if `value` is nothing more than one."""
    if isinstance(value, Expr) and len(value.terms) == 1:
        ((monomial, coefficient),) = value.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def symbol(name: str, low: int = 0, end: Dim | None = None, payload: Any = None) -> Expr:
    end_text = "" if end is None else _identity(end)
    atom = Symbol(f"{name}[{low},{end_text})")
    atom.name = name
    atom.low = low
    atom.end = end
    atom.payload = payload
    return of_atom(atom)


def index(name: str, extent: Dim) -> Dim:
    """A variable that runs over `range(extent)`."""
    return 0 if extent == 1 else symbol(name, 0, extent)


def _identity(value: Dim) -> str:
    return render(value, str)


def _call(function: str, a: Dim, b: Dim) -> Expr:
    atom = Call(f"{function}({_identity(a)},{_identity(b)})")
    atom.function = function
    atom.args = (a, b)
    return of_atom(atom)


def _describe(atom: Atom) -> str:
    if isinstance(atom, Call):
        return f"{atom.function}({atom.args[0]}, {atom.args[1]})"
    assert isinstance(atom, Symbol)
    return atom.name


def _reading_order(term: tuple[Monomial, int]) -> tuple[bool, bool, Monomial]:
    """Positive terms, then negative ones, then the constant."""
    monomial, coefficient = term
    return not monomial, coefficient < 0, monomial


def render(value: Dim, spell: Callable[[Atom], str]) -> str:
    """Infix text, with each atom spelled by `spell`."""
    text = ""
    for monomial, coefficient in sorted(terms(value).items(), key=_reading_order):
        factors = [spell(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        if text:
            text += " - " if coefficient < 0 else " + "
        elif coefficient < 0:
            text = "-"
        text += " * ".join(factors)
    return text


def atoms(value: Dim) -> Iterator[Atom]:
    """Every atom in `value`, nested ones included."""
    for monomial in terms(value):
        for atom in monomial:
            yield atom
            if isinstance(atom, Call):
                for arg in atom.args:
                    yield from atoms(arg)


def symbols(*values: Dim) -> set[Symbol]:
    return {atom for value in values for atom in atoms(value) if isinstance(atom, Symbol)}


def mentions(values: Iterable[Dim], *variables: Dim) -> bool:
    """Whether any of `values` has a symbol of any of `variables`."""
    return not symbols(*values).isdisjoint(symbols(*variables))


def product(values: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for value in values:
        total = total * value
    return total


def fixed(shape: Iterable[Dim]) -> tuple[int, ...]:
    """A shape that the caller knows to have no symbols."""
    return tuple(evaluate(dim, {}) for dim in shape)


def ceil_div(value: Dim, divisor: int) -> Dim:
    return (value + (divisor - 1)) // divisor


@lru_cache(maxsize=1 << 16)
def minimum(a: Dim, b: Dim) -> Dim:
    if nonnegative(b - a):
        return a
    if nonnegative(a - b):
        return b
    return _call("min", *sorted((a, b), key=_identity))


@lru_cache(maxsize=1 << 16)
def maximum(a: Dim, b: Dim) -> Dim:
    if nonnegative(a - b):
        return a
    if nonnegative(b - a):
        return b
    return _call("max", *sorted((a, b), key=_identity))


def clamp(value: Dim, extent: Dim) -> Dim:
    """The nearest valid index."""
    return maximum(minimum(value, extent - 1), 0)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, or None if it lacks one of them."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divide(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Polynomial division: `value == quotient * divisor + rest`."""
    divisor_terms = terms(divisor)
    lead = max(divisor_terms, key=lambda monomial: (len(monomial), monomial))
    scale = divisor_terms[lead]
    quotient: Dim = 0
    for _ in range(2 * len(terms(value)) + 2):
        for monomial, coefficient in terms(value).items():
            rest = _without(monomial, lead)
            if coefficient and rest is not None and coefficient % scale == 0:
                step = _from_terms({rest: coefficient // scale})
                quotient = quotient + step
                value = value - step * divisor
                break
        else:
            break
    return quotient, value


@lru_cache(maxsize=1 << 16)
def _floordiv(value: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int) and divisor < 0:
        return (-value) // -divisor
    quotient, rest = divide(value, divisor)
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        if carry > 0:
            quotient = quotient + carry
            rest = rest - carry * divisor
        if _only_decreases(rest):
            return quotient - ceil_div(-rest, divisor)
    if not nonnegative(rest):
        if isinstance(divisor, Expr) and nonnegative(-1 - rest) and nonnegative(rest + divisor):
            return quotient - 1
        quotient = 0
        rest = value
    elif rest == 0 or nonnegative(divisor - 1 - rest):
        return quotient
    inner = as_atom(rest)
    if isinstance(inner, Call) and inner.function == "floordiv":
        return quotient + inner.args[0] // (inner.args[1] * divisor)
    for factor in _common_factors(rest, divisor):
        coarse, fine = divide(rest, factor)
        if coarse != 0 and nonnegative(fine) and nonnegative(factor - 1 - fine):
            return quotient + coarse // divide(divisor, factor)[0]
    return quotient + _call("floordiv", rest, divisor)


def _only_decreases(value: Dim) -> bool:
    """Whether `value` has symbols, none of them an index, and every term with one is negative."""
    slopes = [coefficient for monomial, coefficient in terms(value).items() if monomial]
    return bool(slopes) and max(slopes) < 0 and all(each.end is None for each in symbols(value))


def _common_factors(value: Dim, divisor: Dim) -> Iterator[Dim]:
    """Proper factors of `divisor` that also divide a term of `value`."""
    content = math.gcd(*terms(divisor).values())
    for monomial, coefficient in sorted(terms(value).items()):
        shared = tuple(atom for atom in dict.fromkeys(monomial) if all(atom in other for other in terms(divisor)))
        factor = _from_terms({shared: math.gcd(coefficient, content)})
        if factor != 1 and factor != divisor:
            yield factor


@lru_cache(maxsize=1 << 17)
def nonnegative(value: Dim, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `value >= 0` can be proved from the symbols' ranges. Divisors are taken to be positive."""
    if not isinstance(value, Expr):
        return value >= 0
    outermost = {atom for monomial in value.terms for atom in monomial}
    bounded = [atom for atom in outermost if not isinstance(atom, Symbol) or atom.end is not None]
    if not bounded:
        # Once every symbol starts at zero, no coefficient may be negative.
        shifts = {atom: of_atom(atom) + atom.low for atom in outermost if isinstance(atom, Symbol) and atom.low}
        return all(coefficient >= 0 for coefficient in terms(substitute(value, shifts)).values())
    if depth == 0:
        return False
    atom = max(bounded, key=lambda each: (len(each), each))  # a nested atom has the shorter text, and goes later
    return _nonnegative_at_worst(value, atom, depth - 1)


def _nonnegative_at_worst(value: Expr, atom: Atom, depth: int) -> bool:
    """Write `value` as `slope * atom + rest`, and prove it at the bound of `atom` where that is smallest."""
    slope, rest = divide(value, of_atom(atom))
    rising = nonnegative(slope, depth)
    if not rising and not nonnegative(-slope, depth):
        return False

    def holds_at(point: Dim) -> bool:
        return nonnegative(slope * point + rest, depth)

    if isinstance(atom, Symbol):
        assert atom.end is not None
        return holds_at(atom.low if rising else atom.end - 1)
    assert isinstance(atom, Call)
    a, b = atom.args
    if atom.function == "floordiv":
        if rising and nonnegative(a, depth) and holds_at(0):
            return True
        # b * (a // b) lies between a - b + 1 and a, and an integer is nonnegative if b times it is above -b.
        worst = a - b + 1 if rising else a
        return nonnegative(slope * worst + b * rest + b - 1, depth)
    one_side_suffices = rising == (atom.function == "max")
    if one_side_suffices:
        return holds_at(a) or holds_at(b)
    return holds_at(a) and holds_at(b)


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": lambda a, b: a // b, "min": minimum, "max": maximum}
_NUMERIC: dict[str, Callable[[Any, Any], Any]] = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}


def rewrite(value: Dim, replace: Callable[[Atom], Dim | None]) -> Dim:
    """Rebuild and simplify `value` with atoms replaced where `replace` gives a result."""
    if not isinstance(value, Expr):
        return value

    def rebuilt(atom: Atom) -> Dim:
        replacement = replace(atom)
        if replacement is not None:
            return replacement
        if isinstance(atom, Call):
            return _SYMBOLIC[atom.function](*(rewrite(arg, replace) for arg in atom.args))
        return of_atom(atom)

    total: Dim = 0
    for monomial, coefficient in value.terms.items():
        total = total + product(map(rebuilt, monomial)) * coefficient
    return total


def substitute(value: Dim, mapping: Mapping[Any, Dim]) -> Dim:
    return rewrite(value, mapping.get) if mapping else value


def evaluate(value: Dim, sizes: Mapping[str, Any]) -> Any:
    """The value when symbols, by name, are integers or integer arrays."""
    if not isinstance(value, Expr):
        return value
    total = 0
    for monomial, term in value.terms.items():
        for atom in monomial:
            if isinstance(atom, Call):
                term = term * _NUMERIC[atom.function](*(evaluate(arg, sizes) for arg in atom.args))
            else:
                assert isinstance(atom, Symbol)
                term = term * sizes[atom.name]
        total = total + term
    return total


def interval(value: Dim, limits: Mapping[str, int]) -> tuple[int, int]:
    """Bounds on `value` while each symbol stays between its `low` and its entry in `limits`."""
    low = high = 0
    for monomial, coefficient in terms(value).items():
        term_low = term_high = coefficient
        for atom in monomial:
            corners = [a * b for a in _atom_interval(atom, limits) for b in (term_low, term_high)]
            term_low = min(corners)
            term_high = max(corners)
        low += term_low
        high += term_high
    return low, high


def _atom_interval(atom: Atom, limits: Mapping[str, int]) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, limits[atom.name]
    assert isinstance(atom, Call)
    left = interval(atom.args[0], limits)
    right = interval(atom.args[1], limits)
    if atom.function == "floordiv":  # divisors are taken to be positive
        right = (max(right[0], 1), max(right[1], 1))
    corners = [int(_NUMERIC[atom.function](a, b)) for a in left for b in right]
    return min(corners), max(corners)


def ravel(indices: Sequence[Any], shape: Sequence[Dim]) -> Any:
    """The row-major offset of `indices`."""
    offset: Any = 0
    for position, extent in zip(indices, shape, strict=True):
        offset = offset * extent + position
    return offset


def unravel(offset: Any, shape: Sequence[Dim]) -> tuple[Any, ...]:
    """The indices at a row-major `offset` that lies inside `shape`."""
    indices = []
    for extent in reversed(shape[1:]):
        outer = offset // extent if extent != 0 else 0
        indices.append(offset - outer * extent)
        offset = outer
    return (offset, *reversed(indices)) if len(shape) else ()


def forget() -> None:
    """Drop the remembered proofs, and with them the payloads of the symbols in them.

    They are results of pure functions, so another thread that is planning loses only time.
    """
    for function in (minimum, maximum, _floordiv, nonnegative):
        function.cache_clear()
