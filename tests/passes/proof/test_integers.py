"""Linear systems and proofs by cases, against brute force."""

import itertools
import random

import pytest

from passes.proof import linear
from passes.proof.cases import TooManyCases, each_case
from passes.proof.linear import Inequality
from runtime.graph import expr

REACH = 4
VARIABLES = [(expr.as_atom(expr.symbol(name)),) for name in "xyz"]
POINTS = [dict(zip(VARIABLES, each, strict=True)) for each in itertools.product(range(-REACH, REACH + 1), repeat=3)]


def value_at(point, coefficients, constant):
    return constant + sum(each * point.get(variable, 0) for variable, each in coefficients.items())


@pytest.mark.parametrize("seed", range(4))
def test_a_system_agrees_with_brute_force(seed):
    chance = random.Random(seed)
    unsatisfiable = 0
    for _ in range(40):
        box = [({variable: sign}, REACH) for variable in VARIABLES for sign in (1, -1)]
        form, *drawn = [({v: chance.randint(-3, 3) for v in VARIABLES}, chance.randint(-6, 3)) for _ in range(5)]
        system = frozenset(Inequality.of(*each) for each in box + drawn)
        solutions = [point for point in POINTS if all(value_at(point, *each) >= 0 for each in drawn)]
        found = linear.solution(system)
        if not solutions:
            unsatisfiable += not linear.is_satisfiable(system)
            assert found is None
            continue
        low, high = linear.bounds(system, *form)
        assert linear.is_satisfiable(system)
        assert all(low <= value_at(point, *form) <= high for point in solutions)
        assert all(value_at(found, *each) >= 0 for each in box + drawn)
    assert unsatisfiable > 5


def drawn_number(chance, leaves, depth):
    if depth == 0:
        return chance.choice([*leaves, *leaves, chance.randint(-3, 5)])
    a = drawn_number(chance, leaves, depth - 1)
    b = drawn_number(chance, leaves, depth - 1)
    divisor = chance.choice([2, 3, leaves[0]])
    return chance.choice([a + b, a - b, a * b, a // divisor, a % divisor, expr.minimum(a, b), expr.maximum(a, b)])


@pytest.mark.parametrize("seed", range(30))
def test_the_cases_cover_every_input(seed):
    chance = random.Random(seed)
    length = expr.symbol("n", 1)
    leaves = [length, expr.index("i", length), expr.symbol("p")]
    *questions, measured = [drawn_number(chance, leaves, 2) for _ in range(4)]

    def run(case):
        answers = [case.is_nonnegative(question) for question in questions]
        example = case.example(leaves)
        assert example is None or answers == [expr.substitute(each, example) >= 0 for each in questions]
        return answers, case.bounds(measured)

    cases = list(each_case(run, 5))
    for sizes in ({"n": n, "i": i, "p": p} for n in range(1, 6) for i in range(n) for p in range(6)):
        answers = [expr.evaluate(question, sizes) >= 0 for question in questions]
        number = expr.evaluate(measured, sizes)
        assert any(found == answers and low <= number <= high for found, (low, high) in cases), sizes


def test_a_question_is_guessed_once():
    found = list(each_case(lambda case: [case.guess(question) for question in "aba"], 1))
    assert sorted(found) == [[a, b, a] for a in (False, True) for b in (False, True)]


def test_an_endless_proof_stops():
    with pytest.raises(TooManyCases):
        list(each_case(lambda case: [case.guess(question) for question in range(20)], 1))
