"""What a proof knows of a floating-point element: limits on its value, and which other elements it equals."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from passes.proof.cases import Case
from runtime.graph.expr import Dim
from runtime.graph.op_table import ELEMENTWISE

_ARITHMETIC: dict[str, Callable[..., float]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_RISING = ("Ceil", "Erf", "Exp", "Floor", "Max", "Min", "Relu", "Round", "Sigmoid", "Softplus", "Tanh")


@dataclass(frozen=True)
class Real:
    """Two elements with the same `origin` are equal, or opposite if only one is `negated`."""

    origin: Hashable
    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = True
    negated: bool = False
    integer: Dim | None = None  # its exact value, if that is a whole number

    @property
    def is_constant(self) -> bool:
        return self.low == self.high and not self.may_be_nan

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high) and not self.may_be_nan

    @property
    def identity(self) -> Hashable:
        return self.low if self.is_constant else (self.origin, self.negated)

    def is_at_most(self, limit: float) -> bool:
        return self.high <= limit and not self.may_be_nan

    def is_at_least(self, limit: float) -> bool:
        return self.low >= limit and not self.may_be_nan

    def __neg__(self) -> Real:
        integer = None if self.integer is None else -self.integer
        return replace(self, low=-self.high, high=-self.low, negated=not self.negated, integer=integer)


def constant(number: float) -> Real:
    number = float(number)
    if math.isnan(number):
        return Real("NaN")
    return Real(number, number, number, may_be_nan=False, integer=int(number) if number.is_integer() else None)


def from_integer(case: Case, number: Dim, dtype: ir.DataType) -> Real:
    """An integer as `dtype` holds it: exactly, up to the size of that type's mantissa."""
    low, high = case.bounds(number)
    if high - low == 1:
        low = high = high if case.is_nonnegative(number - int(high)) else low
    if low == high:
        return constant(_rounded(low, dtype))
    largest = 2 << int(ml_dtypes.finfo(dtype.numpy()).nmant)
    if not case.is_nonnegative(largest - number):
        return Real((number, dtype), _rounded(max(low, largest), dtype), _rounded(high, dtype), may_be_nan=False)
    if not case.is_nonnegative(largest + number):
        return Real((number, dtype), _rounded(low, dtype), _rounded(min(high, -largest), dtype), may_be_nan=False)
    return Real(number, max(low, -largest), min(high, largest), may_be_nan=False, integer=number)


def cast(case: Case, real: Real, source: ir.DataType, dtype: ir.DataType) -> Real:
    if source == dtype or dtype.bitwidth > source.bitwidth:
        return real
    if real.integer is not None:
        return from_integer(case, real.integer, dtype)
    if real.is_constant:
        return constant(_rounded(real.low, dtype))
    return replace(real, origin=(real.origin, dtype), low=_rounded(real.low, dtype), high=_rounded(real.high, dtype))


def apply(case: Case, op: str, operands: Sequence[Real], dtype: ir.DataType) -> Real:
    """An op of the op table whose result is a float."""
    if all(each.is_constant for each in operands):
        return constant(_evaluate(op, [each.low for each in operands], dtype))
    if (simpler := _without_arithmetic(op, operands)) is not None:
        return simpler
    if op in _ARITHMETIC and all(each.integer is not None for each in operands):
        number = _ARITHMETIC[op](*(each.integer for each in operands))
        if all(abs(limit) < 2**53 for limit in case.bounds(number)):  # type: ignore[arg-type]
            return from_integer(case, number, dtype)  # type: ignore[arg-type]
    origin = (op, dtype, *(each.identity for each in operands))
    limits = _limits(op, operands, dtype)
    if not limits or any(each.may_be_nan for each in operands) or any(map(math.isnan, limits)):
        return Real(origin)
    if min(limits) == max(limits):
        return constant(limits[0])
    return Real(origin, min(limits), max(limits), may_be_nan=False)


def is_less(case: Case, a: Real, b: Real) -> bool:
    if a.low >= b.high or a.identity == b.identity:
        return False
    if a.high < b.low and not (a.may_be_nan or b.may_be_nan):
        return True
    if a.integer is not None and b.integer is not None:
        return case.is_nonnegative(b.integer - a.integer - 1)
    if a.integer is not None and b.is_constant:
        return case.is_nonnegative(math.ceil(b.low) - 1 - a.integer)
    if a.is_constant and b.integer is not None:
        return case.is_nonnegative(b.integer - math.floor(a.low) - 1)
    return case.guess(("Less", a.identity, b.identity))


def is_nan(case: Case, real: Real) -> bool:
    return real.may_be_nan and case.guess(("IsNaN", real.origin))


def is_at_most(case: Case, a: Real, b: Real) -> bool:
    return not (is_nan(case, a) or is_nan(case, b) or is_less(case, b, a))


def are_equal(case: Case, a: Real, b: Real) -> bool:
    return a.low <= b.high and b.low <= a.high and is_at_most(case, a, b) and is_at_most(case, b, a)


def _without_arithmetic(op: str, operands: Sequence[Real]) -> Real | None:
    """The result, if it is one of the operands or its opposite."""
    first, *rest = operands
    if op == "Neg":
        return -first
    if op == "Abs" and (first.low >= 0 or first.high <= 0):
        return first if first.low >= 0 else -first
    if len(rest) != 1:
        return None
    orders = [(first, rest[0])] if op in ("Sub", "Div") else [(first, rest[0]), (rest[0], first)]
    for kept, other in orders:
        if op in ("Mul", "Div") and other.is_constant and abs(other.low) == 1:
            return kept if other.low == 1 else -kept
        if op in ("Add", "Sub") and other.is_constant and other.low == 0:
            return kept
        if op == "Max" and other.is_at_most(kept.low) and not kept.may_be_nan:
            return kept
        if op == "Min" and other.is_at_least(kept.high) and not kept.may_be_nan:
            return kept
    return None


def _limits(op: str, operands: Sequence[Real], dtype: ir.DataType) -> list[float]:
    """Numbers between which the result lies, with a NaN among them if it may be one; none if nothing is known."""
    first = operands[0]
    if op in _RISING:
        return [_evaluate(op, ends, dtype) for ends in zip(*((each.low, each.high) for each in operands), strict=True)]
    if op == "Abs":
        return [0, max(-first.low, first.high)]
    if op in ("Cos", "Sin") and first.is_finite:
        return [-1, 1]
    if op in _ARITHMETIC or (op == "Div" and not operands[1].low <= 0 <= operands[1].high):
        return [_evaluate(op, [a, b], dtype) for a in _corners(first) for b in _corners(operands[1])]
    return []


def _corners(real: Real) -> list[float]:
    """Zero is among them, since zero times infinity is NaN."""
    return [real.low, real.high, min(max(0, real.low), real.high)]


def _evaluate(op: str, numbers: Sequence[float], dtype: ir.DataType) -> float:
    with np.errstate(all="ignore"):
        return _rounded(ELEMENTWISE[op].numpy(*map(np.float64, numbers)), dtype)


def _rounded(number: float, dtype: ir.DataType) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number, np.float64).astype(dtype.numpy()))
