"""How a proof reads the ops that compute each element from the same element of their inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import ml_dtypes
import onnx_ir as ir

from passes.proof import reals
from passes.proof.cases import Case
from passes.proof.elements import Element, Elements, Rule
from passes.proof.reals import Real
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Unknown
from runtime.graph.op_table import ELEMENTWISE, elementwise_row

_BOOL = ir.DataType.BOOL
_RING: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_VARIADIC = ("Add", "Max", "Min")


def is_less(case: Case, a: Element, b: Element) -> bool:
    if isinstance(a, Real):
        return reals.is_less(case, a, b)
    return case.is_nonnegative(b - a - 1)


def is_at_most(case: Case, a: Element, b: Element) -> bool:
    if isinstance(a, Real):
        return reals.is_at_most(case, a, b)
    return case.is_nonnegative(b - a)


def are_equal(case: Case, a: Element, b: Element) -> bool:
    if isinstance(a, Real):
        return reals.are_equal(case, a, b)
    return case.are_equal(a, b)


def converted(case: Case, element: Element, source: ir.DataType, dtype: ir.DataType) -> Element:
    """What `Cast` makes of an element."""
    if dtype == _BOOL:
        return not are_equal(case, element, reals.constant(0) if isinstance(element, Real) else 0)
    if dtype.is_floating_point() and dtype.bitwidth < 16:  # such types saturate, or have no infinity
        raise Unknown
    if not isinstance(element, Real):
        number = int(element) if source == _BOOL else element
        return reals.from_integer(case, number, dtype) if dtype.is_floating_point() else held(case, number, dtype)
    if dtype.is_floating_point():
        return reals.cast(case, element, source, dtype)
    if element.integer is not None:
        return held(case, element.integer, dtype)
    if element.is_constant and element.is_finite:
        return held(case, int(element.low), dtype)
    raise Unknown


def combined(case: Case, op: str, operands: list[Element], dtype: ir.DataType) -> Element:
    """The result of an op of the op table that is neither a comparison nor logic."""
    if dtype.is_floating_point():
        return reals.apply(case, op, operands, dtype)
    first = operands[0]
    if op in _RING:
        return held(case, _RING[op](*operands), dtype)
    if op in ("Max", "Min"):
        return first if case.is_nonnegative(first - operands[1]) == (op == "Max") else operands[1]
    if op == "Relu":
        return first if case.is_nonnegative(first) else 0
    if op == "Abs":
        return first if case.is_nonnegative(first) else held(case, -first, dtype)
    if op == "Sign":
        return int(case.is_nonnegative(first - 1)) - int(case.is_nonnegative(-first - 1))
    if op in ("Div", "Mod", "Fmod"):
        return _divided(case, op, first, operands[1])
    raise Unknown


def held(case: Case, number: Dim, dtype: ir.DataType) -> Dim:
    """Nothing is known of an integer that overflows its type."""
    if case.is_nonnegative(number - int(dtype.min)) and case.is_nonnegative(int(dtype.max) - number):
        return number
    raise Unknown


def _divided(case: Case, op: str, dividend: Dim, divisor: Dim) -> Dim:
    if not case.is_nonnegative(divisor - 1):
        raise Unknown
    if op == "Mod":
        return dividend % divisor
    toward_zero = dividend // divisor if case.is_nonnegative(dividend) else -(-dividend // divisor)
    return toward_zero if op == "Div" else dividend - toward_zero * divisor


def _arithmetic(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    row = elementwise_row(op.node.op_type, op.attr)
    dtype = elements.dtype(value)
    assert row is not None
    slots = range(len(op.inputs))
    if any(op.dtype(slot) != dtype for slot in slots):  # as an exponent may be
        raise Unknown
    operands = [elements.operand(value, slot, at) for slot in slots]
    if row in _VARIADIC:
        return reduce(lambda a, b: combined(elements.case, row, [a, b], dtype), operands)
    operands += [reals.constant(op.attr(*attribute)) for attribute in ELEMENTWISE[row].attributes]
    return combined(elements.case, row, operands, dtype)


def _comparison(elements: Elements, value: ir.Value, at: Index) -> bool:
    op_type = elements.op(value).node.op_type
    a, b = (elements.operand(value, slot, at) for slot in ((1, 0) if op_type.startswith("Greater") else (0, 1)))
    if op_type == "Equal":
        return are_equal(elements.case, a, b)
    return is_at_most(elements.case, a, b) if op_type.endswith("OrEqual") else is_less(elements.case, a, b)


def _is_infinite(elements: Elements, value: ir.Value, at: Index) -> bool:
    op = elements.op(value)
    sides = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = [reals.constant(infinity) for name, infinity in sides.items() if op.attr(name, 1)]
    return any(reals.are_equal(elements.case, elements.operand(value, 0, at), each) for each in wanted)


def _cast(elements: Elements, value: ir.Value, at: Index) -> Element:
    source = elements.op(value).dtype()
    return converted(elements.case, elements.input(value, 0, at), source, elements.dtype(value))


def _clip(elements: Elements, value: ir.Value, at: Index) -> Element:
    """A limit that is not given is the largest finite number, so an infinity never passes."""
    op = elements.op(value)
    dtype = elements.dtype(value)
    if op.node.attributes:  # the limits, before opset 11
        raise Unknown
    element = elements.input(value, 0, at)
    for slot, row, sign in ((1, "Max", -1), (2, "Min", 1)):
        if op.has(slot):
            element = combined(elements.case, row, [element, elements.operand(value, slot, at)], dtype)
        elif dtype.is_floating_point():
            element = _clipped_by_default(element, sign * float(ml_dtypes.finfo(dtype.numpy()).max))
    return element


def _clipped_by_default(real: Real, limit: float) -> Real:
    """Runtimes differ in whether an infinity on the side of `limit` stays, so both results are allowed."""
    if math.copysign(math.inf, limit) not in (real.low, real.high):
        return real
    return Real(("Clip", real.identity, limit), min(real.low, limit), max(real.high, limit), real.may_be_nan)


def _logic(elements: Elements, value: ir.Value, at: Index) -> bool:
    """The second operand is read only if it matters, which saves cases."""
    op_type = elements.op(value).node.op_type.removeprefix("Bitwise")
    if elements.dtype(value) != _BOOL:
        raise Unknown
    first = elements.operand(value, 0, at)
    if op_type == "Not":
        return not first
    if op_type == "Xor":
        return first != elements.operand(value, 1, at)
    return first if first == (op_type == "Or") else elements.operand(value, 1, at)


def _where(elements: Elements, value: ir.Value, at: Index) -> Element:
    return elements.operand(value, 1 if elements.operand(value, 0, at) else 2, at)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "Sum"), _arithmetic),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _comparison),
    **dict.fromkeys(("And", "Not", "Or", "Xor", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), _logic),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "IsInf": _is_infinite,
    "IsNaN": lambda elements, value, at: reals.is_nan(elements.case, elements.operand(value, 0, at)),
    "Where": _where,
}
