"""The table of elementwise ops and reductions. Shape inference, constant folding and both code generators read it.

Kernels compute in three kinds: `f` (float32), `i` (integer) and `b` (boolean). The source snippets are valid CUDA C++
and valid WGSL, given the preludes in `runtime/kernels`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Attribute(NamedTuple):
    name: str
    default: float


@dataclass(frozen=True)
class Elementwise:
    numpy: Callable[..., Any]
    source: dict[str, str]  # format strings, keyed by the kinds of operand that each serves
    predicate: bool = False  # whether the result is boolean, whatever the operands are
    attributes: tuple[Attribute, ...] = ()  # which become further operands

    def snippet(self, kind: str) -> str | None:
        """The source for operands of `kind`, or None if kernels have none."""
        for kinds, text in self.source.items():
            if kind in kinds:
                return text
        return None


def _divide(a: Any, b: Any) -> Any:
    if np.result_type(a, b).kind == "f":
        return np.divide(a, b)
    return (a - np.fmod(a, b)) // b  # integers round toward zero


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_erf = np.vectorize(math.erf, otypes=[np.float64])

ELEMENTWISE = {
    "Abs": Elementwise(np.abs, {"fi": "abs({0})"}),
    "Add": Elementwise(np.add, {"fi": "{0} + {1}"}),
    "And": Elementwise(np.logical_and, {"b": "{0} && {1}"}),
    "BitwiseAnd": Elementwise(np.bitwise_and, {"i": "{0} & {1}"}),
    "BitwiseOr": Elementwise(np.bitwise_or, {"i": "{0} | {1}"}),
    "BitwiseXor": Elementwise(np.bitwise_xor, {"i": "{0} ^ {1}"}),
    "Ceil": Elementwise(np.ceil, {"f": "ceil({0})"}),
    "Cos": Elementwise(np.cos, {"f": "cosine({0})"}),
    "Div": Elementwise(_divide, {"fi": "{0} / {1}"}),
    "Elu": Elementwise(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        {"f": "select({0}, {1} * (exp({0}) - 1.0f), {0} < 0.0f)"},
        attributes=(Attribute("alpha", 1.0),),
    ),
    "Equal": Elementwise(np.equal, {"fib": "{0} == {1}"}, predicate=True),
    "Erf": Elementwise(_erf, {"f": "erf({0})"}),
    "Exp": Elementwise(np.exp, {"f": "exp({0})"}),
    "Floor": Elementwise(np.floor, {"f": "floor({0})"}),
    "Fmod": Elementwise(np.fmod, {"f": "fmod({0}, {1})", "i": "{0} - {1} * ({0} / {1})"}),
    "Gelu": Elementwise(
        lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))), {"f": "0.5f * {0} * (1.0f + erf({0} * 0.70710678f))"}
    ),
    "GeluTanh": Elementwise(
        _gelu_tanh, {"f": "0.5f * {0} * (1.0f + hyperbolic({0} * (0.79788456f + 0.035677408f * {0} * {0})))"}
    ),
    "Greater": Elementwise(np.greater, {"fi": "{0} > {1}"}, predicate=True),
    "GreaterOrEqual": Elementwise(np.greater_equal, {"fi": "{0} >= {1}"}, predicate=True),
    "HardSigmoid": Elementwise(
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        {"f": "lesser_of(greater_of({1} * {0} + {2}, 0.0f), 1.0f)"},
        attributes=(Attribute("alpha", 0.2), Attribute("beta", 0.5)),
    ),
    "IsInf": Elementwise(
        lambda x, negative, positive: np.isinf(x) & np.where(x < 0, negative != 0, positive != 0),
        {"f": "is_infinite({0}) && select({2}, {1}, {0} < 0.0f) != 0.0f"},
        predicate=True,
        attributes=(Attribute("detect_negative", 1.0), Attribute("detect_positive", 1.0)),
    ),
    "IsNaN": Elementwise(np.isnan, {"f": "is_nan({0})"}, predicate=True),
    "LeakyRelu": Elementwise(
        lambda x, alpha: np.where(x < 0, alpha * x, x),
        {"f": "select({0}, {1} * {0}, {0} < 0.0f)"},
        attributes=(Attribute("alpha", 0.01),),
    ),
    "Less": Elementwise(np.less, {"fi": "{0} < {1}"}, predicate=True),
    "LessOrEqual": Elementwise(np.less_equal, {"fi": "{0} <= {1}"}, predicate=True),
    "Log": Elementwise(np.log, {"f": "log({0})"}),
    "Max": Elementwise(np.maximum, {"f": "greater_of({0}, {1})", "i": "max({0}, {1})"}),
    "Min": Elementwise(np.minimum, {"f": "lesser_of({0}, {1})", "i": "min({0}, {1})"}),
    "Mod": Elementwise(np.mod, {"i": "floor_mod({0}, {1})"}),
    "Mul": Elementwise(np.multiply, {"fi": "{0} * {1}"}),
    "Neg": Elementwise(np.negative, {"fi": "-{0}"}),
    "Not": Elementwise(np.logical_not, {"b": "!{0}"}),
    "Or": Elementwise(np.logical_or, {"b": "{0} || {1}"}),
    "Pow": Elementwise(lambda a, b: np.power(a, b, dtype=np.float64), {"f": "power({0}, {1})"}),
    "Reciprocal": Elementwise(lambda x: 1 / x, {"f": "1.0f / {0}"}),
    "Relu": Elementwise(lambda x: np.maximum(x, 0), {"f": "greater_of({0}, 0.0f)", "i": "max({0}, integer(0))"}),
    "Round": Elementwise(np.rint, {"f": "round_even({0})"}),
    # A clamp that makes a number of a NaN, for what becomes an integer next.
    "Saturate": Elementwise(lambda x, low, high: np.fmin(np.fmax(x, low), high), {"f": "min(max({0}, {1}), {2})"}),
    "Sigmoid": Elementwise(_sigmoid, {"f": "sigmoid({0})"}),
    "Sign": Elementwise(
        np.sign,
        {
            "f": "select(f32({0} > 0.0f) - f32({0} < 0.0f), {0}, is_nan({0}))",
            "i": "integer({0} > 0) - integer({0} < 0)",
        },
    ),
    "Sin": Elementwise(np.sin, {"f": "sine({0})"}),
    "Softplus": Elementwise(lambda x: np.logaddexp(x, 0), {"f": "softplus({0})"}),
    "Sqrt": Elementwise(np.sqrt, {"f": "sqrt({0})"}),
    "Sub": Elementwise(np.subtract, {"fi": "{0} - {1}"}),
    "Swish": Elementwise(
        lambda x, alpha: x * _sigmoid(alpha * x),
        {"f": "{0} * sigmoid({1} * {0})"},
        attributes=(Attribute("alpha", 1.0),),
    ),
    "Tanh": Elementwise(np.tanh, {"f": "hyperbolic({0})"}),
    "Where": Elementwise(np.where, {"fib": "select({2}, {1}, {0})"}),
    "Xor": Elementwise(np.logical_xor, {"b": "{0} != {1}"}),
}

_SAME_AS = {
    "Sum": "Add",
    "com.microsoft.Gelu": "Gelu",
}


def elementwise_row(op_type: str, attribute: Callable[[str], Any]) -> str | None:
    """The row of `ELEMENTWISE` that computes an op with these attributes."""
    if op_type == "Gelu" and attribute("approximate") == "tanh":
        return "GeluTanh"
    if op_type == "Mod" and attribute("fmod"):
        return "Fmod"
    row = _SAME_AS.get(op_type, op_type)
    return row if row in ELEMENTWISE else None


@dataclass(frozen=True)
class Reduction:
    """`after(combine(before(x), ...))`. Steps name rows of `ELEMENTWISE`, or are `Square` or `Mean`."""

    numpy: Callable[..., Any]
    combine: str
    start: float  # the identity of `combine`
    before: str | None = None
    after: str | None = None

    def of_nothing(self, dtype: np.dtype[Any]) -> float:
        """The result for an empty input. A type without infinities has its minimum and maximum in their place."""
        if dtype.kind == "b":
            return min(max(self.start, 0), 1)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return min(max(self.start, limits.min), limits.max)
        return self.start


REDUCTIONS = {
    "ReduceL1": Reduction(lambda x, **kwargs: np.sum(np.abs(x), **kwargs), "Add", 0, before="Abs"),
    "ReduceL2": Reduction(
        lambda x, **kwargs: np.sqrt(np.sum(x * x, **kwargs)), "Add", 0, before="Square", after="Sqrt"
    ),
    "ReduceMax": Reduction(np.max, "Max", -math.inf),
    "ReduceMean": Reduction(np.mean, "Add", 0, after="Mean"),
    "ReduceMin": Reduction(np.min, "Min", math.inf),
    "ReduceProd": Reduction(np.prod, "Mul", 1),
    "ReduceSum": Reduction(np.sum, "Add", 0),
    "ReduceSumSquare": Reduction(lambda x, **kwargs: np.sum(x * x, **kwargs), "Add", 0, before="Square"),
}
