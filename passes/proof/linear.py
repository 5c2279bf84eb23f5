"""Systems of linear inequalities over integers, decided by Fourier-Motzkin elimination.

"Unsatisfiable" is always right. "Satisfiable" may be wrong, when only fractions solve a system; `solution` then finds
nothing, and a proof that needed more is not made.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice, product
from typing import NamedTuple

from runtime.graph.expr import Monomial

Variable = Monomial  # a product of symbols counts as one unknown
_OBJECTIVE: Variable = ()
_MAX_INEQUALITIES = 250  # past this, some are dropped, which only weakens the system
_MAX_GUESSES = 2000
_GUESSES_EACH = 130


class Inequality(NamedTuple):
    """`sum(coefficient * variable) + constant >= 0`."""

    coefficients: tuple[tuple[Variable, int], ...]
    constant: int

    @classmethod
    def of(cls, coefficients: Mapping[Variable, int], constant: int) -> Inequality:
        """In lowest terms. Rounding the constant down loses no integer solution."""
        divisor = math.gcd(*coefficients.values()) or 1
        reduced = sorted((variable, each // divisor) for variable, each in coefficients.items() if each)
        return cls(tuple(reduced), constant // divisor)


System = frozenset[Inequality]


class _Step(NamedTuple):
    """A variable, and the inequalities that held it when it was eliminated."""

    variable: Variable
    bounds: list[Inequality]


class Box:
    """Limits on single variables and on the forms that a system names. They answer many questions at no cost."""

    def __init__(self) -> None:
        self._lowest: dict[tuple[tuple[Variable, int], ...], float] = {}

    def narrow(self, inequality: Inequality) -> None:
        self._raise_to(inequality.coefficients, -inequality.constant)
        for variable, coefficient in inequality.coefficients:
            rest = self._highest(term for term in inequality.coefficients if term[0] != variable)
            if rest != math.inf:
                sign = 1 if coefficient > 0 else -1
                self._raise_to(((variable, sign),), -((int(rest) + inequality.constant) // abs(coefficient)))

    def excludes(self, inequality: Inequality) -> bool:
        opposite = tuple((variable, -coefficient) for variable, coefficient in inequality.coefficients)
        highest = min(self._highest(inequality.coefficients), -self._lowest.get(opposite, -math.inf))
        return highest < -inequality.constant

    def _highest(self, terms: Iterable[tuple[Variable, int]]) -> float:
        return sum(
            -self._lowest.get(((variable, -1 if coefficient > 0 else 1),), -math.inf) * abs(coefficient)
            for variable, coefficient in terms
        )

    def _raise_to(self, form: tuple[tuple[Variable, int], ...], lowest: int) -> None:
        self._lowest[form] = max(lowest, self._lowest.get(form, -math.inf))


def is_satisfiable(system: System) -> bool:
    return _eliminate(system) is not None


def bounds(system: System, coefficients: Mapping[Variable, int], constant: int) -> tuple[float, float]:
    """Limits between which a linear form stays, which may be infinite. They are not always the tightest."""
    negated = {variable: -each for variable, each in coefficients.items()}
    definition = {
        Inequality.of({**coefficients, _OBJECTIVE: -1}, constant),
        Inequality.of({**negated, _OBJECTIVE: 1}, -constant),
    }
    steps = _eliminate(system | definition)
    return (-math.inf, math.inf) if steps is None else _range(steps[-1], {})


def solution(system: System) -> dict[Variable, int] | None:
    """Small integers that satisfy the system, if a short search finds some."""
    steps = _eliminate(system)
    if steps is None:
        return None
    guesses = iter(range(_MAX_GUESSES))

    def extended(values: dict[Variable, int], remaining: int) -> dict[Variable, int] | None:
        if not remaining:
            return values
        step = steps[remaining - 1]
        for number, _ in zip(_nearest_zero(*_range(step, values)), guesses, strict=False):
            if (found := extended(values | {step.variable: number}, remaining - 1)) is not None:
                return found
        return None

    return extended({}, len(steps))


def _nearest_zero(low: float, high: float) -> Iterator[int]:
    start = int(min(max(0, low), high))
    around = (start + sign * distance for distance in range(_GUESSES_EACH) for sign in (1, -1))
    return islice((number for number in dict.fromkeys(around) if low <= number <= high), _GUESSES_EACH)


def _range(step: _Step, values: Mapping[Variable, int]) -> tuple[float, float]:
    low: float = -math.inf
    high: float = math.inf
    for inequality in step.bounds:
        others = dict(inequality.coefficients)
        own = others.pop(step.variable)
        rest = inequality.constant + sum(each * values.get(variable, 0) for variable, each in others.items())
        if own > 0:
            low = max(low, -(rest // own))
        else:
            high = min(high, rest // -own)
    return low, high


@lru_cache(maxsize=4096)
def _eliminate(system: System) -> list[_Step] | None:
    """The steps that remove every variable, the objective last; or None if they meet a contradiction."""
    steps = []
    remaining = _tightest(sorted(system))
    while remaining:
        equation = _equation(remaining)
        variable = equation.variable if equation else _cheapest_variable(remaining)
        lower: list[Inequality] = []
        upper: list[Inequality] = []
        others = []
        for inequality in remaining:
            own = dict(inequality.coefficients).get(variable, 0)
            if own == 0:
                others.append(inequality)
            else:
                (lower if own > 0 else upper).append(inequality)
        steps.append(_Step(variable, lower + upper))
        pairs: Iterable[tuple[Inequality, Inequality]] = product(lower, upper)
        if equation:  # putting it in for the variable loses nothing, and adds no inequalities
            pairs = chain(product(equation.bounds[:1], upper), product(lower, equation.bounds[1:]))
        combined = (_cancelled(variable, below, above) for below, above in pairs)
        remaining = _tightest([*others, *islice(combined, _MAX_INEQUALITIES)])
    if remaining is None:
        return None
    if not steps or steps[-1].variable != _OBJECTIVE:
        steps.append(_Step(_OBJECTIVE, []))
    return steps


def _equation(inequalities: list[Inequality]) -> _Step | None:
    """A variable that equals a sum of others, with the lower and the upper bound that say so."""
    present = set(inequalities)
    for inequality in inequalities:
        opposite = Inequality(
            tuple((variable, -each) for variable, each in inequality.coefficients), -inequality.constant
        )
        if opposite in present:
            for variable, coefficient in inequality.coefficients:
                if coefficient == 1 and variable != _OBJECTIVE:
                    return _Step(variable, [inequality, opposite])
    return None


def _tightest(inequalities: Iterable[Inequality]) -> list[Inequality] | None:
    """The strongest of those that differ only in their constant; or None if one is plainly false."""
    constants: dict[tuple[tuple[Variable, int], ...], int] = {}
    for coefficients, constant in inequalities:
        if coefficients:
            constants[coefficients] = min(constant, constants.get(coefficients, constant))
        elif constant < 0:
            return None
    return [Inequality(*each) for each in islice(constants.items(), _MAX_INEQUALITIES)]


def _cheapest_variable(inequalities: list[Inequality]) -> Variable:
    """One whose coefficients are all 1 or -1 goes without loss. Among those, the one that adds the fewest."""
    found: dict[Variable, list[int]] = {}
    for inequality in inequalities:
        for variable, coefficient in inequality.coefficients:
            found.setdefault(variable, []).append(coefficient)

    def cost(variable: Variable) -> tuple[bool, bool, int]:
        lower = [each for each in found[variable] if each > 0]
        upper = [each for each in found[variable] if each < 0]
        is_lossy = max(lower, default=1) > 1 and min(upper, default=-1) < -1
        return variable == _OBJECTIVE, is_lossy, len(lower) * len(upper) - len(lower) - len(upper)

    return min(found, key=cost)


def _cancelled(variable: Variable, below: Inequality, above: Inequality) -> Inequality:
    first = dict(below.coefficients)
    second = dict(above.coefficients)
    total = {each: coefficient * -second[variable] for each, coefficient in first.items()}
    for each, coefficient in second.items():
        total[each] = total.get(each, 0) + coefficient * first[variable]
    return Inequality.of(total, below.constant * -second[variable] + above.constant * first[variable])
