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

_ARITHMETIC: dict[str, Callable[..., Dim]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_EXACT = (*_ARITHMETIC, "Abs", "Ceil", "Div", "Floor", "Fmod", "Max", "Min", "Neg", "Relu", "Round", "Sign")
# Runtimes approximate the other functions, but agree at these arguments.
_EXACT_AT = {"Exp": (0,), "Log": (0, 1), "Reciprocal": (1, -1), "Sqrt": (0, 1)}
_APPROXIMATION = 1e-5  # how far a runtime's function may be from the true one, relatively and absolutely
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


def is_exact(case: Case, number: Dim, dtype: ir.DataType) -> bool:
    """Whether `dtype` holds this integer and all that are nearer to zero."""
    return case.is_nonnegative(_largest_exact(dtype) - number) and case.is_nonnegative(_largest_exact(dtype) + number)


def from_integer(case: Case, number: Dim, dtype: ir.DataType) -> Real:
    """An integer as `dtype` holds it: exactly, up to the size of that type's mantissa."""
    low, high = case.bounds(number)
    if high - low == 1:
        low = high = high if case.is_nonnegative(number - int(high)) else low
    if low == high:
        return constant(_rounded(low, dtype))
    largest = _largest_exact(dtype)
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
    is_exact_op = op in _EXACT or (operands[0].is_constant and operands[0].low in _EXACT_AT.get(op, ()))
    divides_by_zero = op == "Div" and operands[1].low == 0  # the sign of a zero is not known
    if all(each.is_constant for each in operands) and is_exact_op and not divides_by_zero:
        return constant(_evaluate(op, [each.low for each in operands], dtype))
    if (simpler := _without_arithmetic(op, operands)) is not None:
        return simpler
    integers = [each.integer for each in operands if each.integer is not None]
    number = _on_integers(case, op, integers) if len(integers) == len(operands) else None
    if number is not None and all(abs(limit) < 2**53 for limit in case.bounds(number)):
        return from_integer(case, number, dtype)
    origin = (op, dtype, *(each.identity for each in operands))
    limits = _limits(op, operands, dtype)
    if not limits or any(each.may_be_nan for each in operands) or any(map(math.isnan, limits)):
        return Real(origin)
    if not is_exact_op:
        return Real(origin, _loosened(min(limits), -1, dtype), _loosened(max(limits), 1, dtype), may_be_nan=False)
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


def _largest_exact(dtype: ir.DataType) -> int:
    return 2 << int(ml_dtypes.finfo(dtype.numpy()).nmant)


def _on_integers(case: Case, op: str, integers: Sequence[Dim]) -> Dim | None:
    """The result before rounding, for the ops that make whole numbers of whole numbers."""
    first = integers[0]
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*integers)
    if op in ("Ceil", "Floor", "Round"):
        return first
    if op in ("Max", "Min"):
        return first if case.is_nonnegative(first - integers[1]) == (op == "Max") else integers[1]
    if op == "Relu":
        return first if case.is_nonnegative(first) else 0
    if op == "Abs":
        return first if case.is_nonnegative(first) else -first
    if op == "Sign":
        return int(case.is_nonnegative(first - 1)) - int(case.is_nonnegative(-first - 1))
    return None


def _without_arithmetic(op: str, operands: Sequence[Real]) -> Real | None:
    """The result, if it is one of the operands, its opposite, or the zero of `x - x`."""
    first, *rest = operands
    if op == "Neg":
        return -first
    if op == "Abs" and (first.low >= 0 or first.high <= 0):
        return first if first.low >= 0 else -first
    if len(rest) != 1:
        return None
    if op == "Sub" and first.identity == rest[0].identity and first.is_finite:
        return constant(0)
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
    if op in ("Log", "Sqrt") and first.low > 0:
        return [_evaluate(op, [end], dtype) for end in (first.low, first.high)]
    if op in ("Cos", "Sin") and first.is_finite:
        return [-1, 1]
    if op in _ARITHMETIC or (op == "Div" and not operands[1].low <= 0 <= operands[1].high):
        return [_evaluate(op, [a, b], dtype) for a in _corners(first) for b in _corners(operands[1])]
    return []


def _loosened(limit: float, direction: int, dtype: ir.DataType) -> float:
    """A limit of a function's true values, moved outwards by what an approximation and its rounding may add."""
    kind = ml_dtypes.finfo(dtype.numpy())
    finite = min(max(limit, float(kind.min)), float(kind.max))
    moved = finite + direction * (_APPROXIMATION + float(kind.eps)) * (1 + abs(finite))
    return _rounded(moved, dtype) if limit * direction < math.inf else limit


def _corners(real: Real) -> list[float]:
    """Zero is among them, since zero times infinity is NaN."""
    return [real.low, real.high, min(max(0, real.low), real.high)]


def _evaluate(op: str, numbers: Sequence[float], dtype: ir.DataType) -> float:
    with np.errstate(all="ignore"):
        return _rounded(ELEMENTWISE[op].numpy(*map(np.float64, numbers)), dtype)


def _rounded(number: float, dtype: ir.DataType) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number, np.float64).astype(dtype.numpy()))
