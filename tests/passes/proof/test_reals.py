"""What a proof says of floats and of constant tables must hold for the numbers themselves."""

import math
import random

import numpy as np
import onnx_ir as ir
import pytest

from passes.proof import reals
from passes.proof.cases import each_case
from passes.proof.reals import Real
from passes.proof.tables import Table
from runtime.graph import expr
from runtime.graph.op_table import ELEMENTWISE

TYPES = [ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16]
SIZES = [0, 1e-7, 0.5, 1, 3, 257, 2049, 1e4, 65504, 1e9, 3e38, math.inf]
UNARY = ["Abs", "Ceil", "Cos", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sqrt"]
BINARY = ["Add", "Div", "Max", "Min", "Mul", "Pow", "Sub"]


def stored(number, dtype):
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype.numpy())


def drawn(chance, dtype):
    """A number, and something true of it."""
    low, number, high = sorted(float(stored(chance.choice(SIZES) * chance.choice((1.0, -1.0)), dtype)) for _ in "abc")
    name = chance.random()
    choices = [(number, reals.constant(number)), (number, Real(name, low, high, may_be_nan=False))]
    return chance.choice([*choices, *choices, (math.nan, Real(name, low, high)), (math.nan, reals.constant(math.nan))])


def contains(real, number):
    if math.isnan(number):
        return real.may_be_nan
    return real.low <= number <= real.high and (not isinstance(real.integer, int) or real.integer == number)


def outcomes(function, *arguments):
    return list(each_case(lambda case: function(case, *arguments), 1))


@pytest.mark.parametrize("dtype", TYPES)
def test_arithmetic_contains_the_result(dtype):
    chance = random.Random(0)
    for op in (UNARY + 3 * BINARY) * 30:
        numbers, known = zip(*(drawn(chance, dtype) for _ in range(1 + (op in BINARY))), strict=True)
        with np.errstate(all="ignore"):
            result = float(stored(ELEMENTWISE[op].numpy(*map(np.float32, numbers)), dtype))
        assert any(contains(real, result) for real in outcomes(reals.apply, op, known, dtype)), (op, numbers, known)


@pytest.mark.parametrize("source", TYPES)
def test_casts_and_comparisons_contain_the_result(source):
    chance = random.Random(1)
    for dtype in TYPES * 200:
        a, of_a = drawn(chance, source)
        b, of_b = drawn(chance, source)
        assert any(contains(real, float(stored(a, dtype))) for real in outcomes(reals.cast, of_a, source, dtype))
        assert (a < b) in outcomes(reals.is_less, of_a, of_b)
        assert (a <= b) in outcomes(reals.is_at_most, of_a, of_b)
        assert (a == b) in outcomes(reals.are_equal, of_a, of_b)


def test_a_cast_between_16_bit_types_gives_another_number():
    real = Real("x", 0, 1, may_be_nan=False)
    (cast,) = outcomes(reals.cast, real, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    assert cast.identity != real.identity


@pytest.mark.parametrize(("dtype", "largest"), list(zip(TYPES, [2**24, 2048, 256], strict=True)))
def test_an_integer_is_exact_only_within_the_mantissa(dtype, largest):
    length = expr.symbol("n")
    found = each_case(lambda case: (reals.from_integer(case, length, dtype), case.bounds(length)), 2**30)
    assert {bounds: real.integer for real, bounds in found} == {(0, largest): length, (largest + 1, 2**30): None}


ROW, COLUMN = np.indices((9, 9))
TABLES = {
    "triangle": COLUMN <= ROW,
    "band": np.where((COLUMN <= ROW) & (ROW - COLUMN < 3), 0, -np.inf).astype(np.float16),
    "triangle with a hole": (COLUMN <= ROW) & ((ROW != 6) | (COLUMN != 2)),
    "distances": (ROW - COLUMN).astype(np.float32),
    "distances but one": ROW - COLUMN + (ROW * COLUMN == 64),
    "repeated row": (COLUMN > 4).astype(np.uint8),
    "with a NaN": np.where(ROW * COLUMN == 35, np.nan, COLUMN > ROW),
    "noise": np.random.default_rng(0).standard_normal((9, 9)),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_contains_its_elements(name):
    array = TABLES[name]
    at = (expr.index("row", 9), expr.index("column", 9))
    table, index = Table(array).narrowed(at)
    for (row, column), number in np.ndenumerate(array):

        def entry(case, row=row, column=column):
            for variable, position in zip(at, (row, column), strict=True):
                case.assume_index(variable - position, 1)
            return table.entry(case, index)

        (found,) = each_case(entry, 9)
        assert math.isnan(found.low) or found.low <= number <= found.high
        assert found.formula is None or expr.evaluate(found.formula, {"row": row, "column": column}) == number


def test_equal_columns_have_one_identity():
    half = np.random.default_rng(0).standard_normal((5, 4))
    table = Table(np.hstack([half, half, -half, half + np.eye(5, 4)]))
    row = expr.symbol("row")
    first, same, opposite, other = (table.identity([row, expr.index("pair", 4) + start]) for start in (0, 4, 8, 12))
    assert first == same
    assert opposite == (first[0], not first[1])
    assert other[0] != first[0]
