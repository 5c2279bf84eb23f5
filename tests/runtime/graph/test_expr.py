"""Symbolic integers and index maps against plain integers and NumPy, on seeded random cases."""

import operator
import random

import numpy as np
import pytest

from runtime.graph import expr
from runtime.graph.views import reshaped

A, B = expr.symbol("a", 1), expr.symbol("b", 0)
INDICES = {"i": A, "j": A + B, "k": 6}
STEPS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (expr.minimum, min), (expr.maximum, max)]


def drawn(chance, depth):
    """An expression, and a function that computes it with plain integers."""
    if depth == 0:
        name = chance.choice([*"abijk", chance.randint(-3, 12)])
        leaf = {"a": A, "b": B}.get(name) or (expr.index(name, INDICES[name]) if name in INDICES else name)
        return leaf, lambda sizes: sizes.get(name, name)
    left, compute = drawn(chance, depth - 1)
    if chance.random() < 0.4:
        divisor, step = chance.choice([2, 3, 12, A, A + B, 6 * A]), chance.choice([operator.floordiv, operator.mod])
        return step(left, divisor), lambda sizes: step(compute(sizes), expr.evaluate(divisor, sizes))
    (symbolic, plain), (right, other) = chance.choice(STEPS), drawn(chance, chance.randrange(depth))
    return symbolic(left, right), lambda sizes: plain(compute(sizes), other(sizes))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_proofs_and_bounds_are_sound(seed):
    chance = random.Random(seed)
    for _ in range(100):
        value, compute = drawn(chance, 3)
        low, high = expr.interval(value, {"a": 7, "b": 7, "i": 6, "j": 13, "k": 5})
        for _ in range(20):
            sizes = {"a": chance.randint(1, 7), "b": chance.randint(0, 7)}
            sizes |= {name: chance.randrange(expr.evaluate(end, sizes)) for name, end in INDICES.items()}
            assert expr.evaluate(value, sizes) == compute(sizes), value
            assert low <= compute(sizes) <= high
            assert compute(sizes) >= 0 or not expr.nonnegative(value)


def test_splitting_an_offset_and_joining_it_cancels():
    shape = (A, 4, A + B, 16)
    offset = expr.index("n", expr.product(shape))
    assert expr.ravel(expr.unravel(offset, shape), shape) == offset


def test_a_repeated_head_reads_its_group():
    head, channel = expr.index("h", 6), expr.index("d", 8)
    assert reshaped((head * 8 + channel,), (48,), (2, 3, 8)) == (head // 3, head % 3, channel)


@pytest.mark.parametrize(("shape", "source"), [((6, 1, 4), (2, 3, 2, 2)), ((4, 6), (6, 4)), ((2, 12), (2, 1, 3, 4, 1))])
def test_reshaped_agrees_with_numpy(shape, source):
    array = np.arange(24).reshape(source)
    assert np.array_equal(array[reshaped(tuple(np.indices(shape)), shape, source)], array.reshape(shape))
