"""The contents of elementwise results: constants by NumPy, shape values by algebra."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from runtime.graph import expr
from runtime.graph.dims import Dims
from runtime.graph.expr import Dim
from runtime.graph.facts import Unknown
from runtime.graph.op_table import ELEMENTWISE

_VARIADIC = ("Add", "Min", "Max")


def widened(array: np.ndarray) -> np.ndarray:
    """16-bit floats as float32, which is how kernels compute."""
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def fold(row: str, operands: Sequence[np.ndarray], dims: Dims) -> np.ndarray | None:
    """Apply a row of the op table. None if the result is not known before the model runs."""
    if all(operand.dtype != object for operand in operands):
        function = ELEMENTWISE[row].numpy
        arrays = [widened(operand) for operand in operands]
        with np.errstate(all="ignore"):
            return np.asarray(reduce(function, arrays) if row in _VARIADIC else function(*arrays))
    if any(operand.dtype.kind not in "Oib" for operand in operands):
        return None
    elementwise = np.frompyfunc(lambda *items: symbolic(row, items, dims), len(operands), 1)
    try:
        return np.asarray(elementwise(*(operand.astype(object) for operand in operands)))
    except Unknown:
        return None


def _is_nonnegative(dim: Dim, dims: Dims) -> bool:
    answer = dims.holds(dim)
    if answer is None:
        raise Unknown
    return answer


def nonzero(dim: Dim) -> Dim:
    """1 or 0. For a remainder it is a division, so that a floor division that is spelled out becomes one again."""
    for atom in expr.atoms(dim):
        if not isinstance(atom, expr.Call) or atom.function != "floordiv":
            continue
        divisor = atom.args[1]
        if isinstance(divisor, int) and expr.nonnegative(dim) and expr.nonnegative(divisor - 1 - dim):
            return expr.ceil_div(dim, divisor)
    return expr.minimum(expr.maximum(dim, -dim), 1)


def symbolic(row: str, items: Sequence[Any], dims: Dims) -> Dim:
    """One element of an op on integers, or on truth values as 0 and 1. Raises `Unknown` where algebra cannot say."""
    a = items[0]
    b = items[-1]
    match row:
        case "Add":
            return sum(items)
        case "Sub":
            return a - b
        case "Mul" | "And":
            return a * b
        case "Or":
            return a + b - a * b
        case "Not":
            return 1 - a
        case "Sign":
            return expr.maximum(expr.minimum(a, 1), -1)
        case "Neg":
            return -a
        case "Abs":
            return expr.maximum(a, -a)
        case "Min":
            return reduce(expr.minimum, items)
        case "Max":
            return reduce(expr.maximum, items)
        case "Div" | "Mod" | "Fmod" if b != 0 and _is_nonnegative(b, dims):
            if row == "Mod":
                return a % b
            quotient = a // b if _is_nonnegative(a, dims) else -(-a // b)  # toward zero
            return quotient if row == "Div" else a - quotient * b
        case "Where":
            return a * items[1] + (1 - a) * b
        case "Equal":
            at_least = dims.holds(a - b)
            at_most = dims.holds(b - a)
            if at_least is False or at_most is False:
                return False
            if at_least and at_most:
                return True
        case "Less":
            return _is_nonnegative(b - a - 1, dims)
        case "LessOrEqual":
            return _is_nonnegative(b - a, dims)
        case "Greater":
            return _is_nonnegative(a - b - 1, dims)
        case "GreaterOrEqual":
            return _is_nonnegative(a - b, dims)
    raise Unknown
