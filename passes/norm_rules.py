"""RMS and layer norms over the last axis, as onnxscript rewrite rules.

One rule finds `x / sqrt(mean(x * x) + epsilon)`. The others each take one more neighbour into the node that it made.
Constants are variables in the patterns and are compared exactly in the conditions: a pattern's own have a tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule
from onnxscript.rewriter.pattern import OrValue, Var

from passes.axes import input_of, scalar_of
from passes.builder import Builder
from runtime.graph.expr import fixed
from runtime.graph.norm_functions import needs_function

_RMS_NORM_OPSET = 23
_NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LAYER_NORM = "LayerNormalization"
_EXPONENTS = (0.5, -0.5, -1.0)  # of a Pow. With these, no step on the way to the root can overflow.

Condition = Callable[..., bool]


def _ordered(op_function: Callable[..., Any], first: Any, second: Any, swapped: bool, **options: Any) -> Any:
    return op_function(second, first, **options) if swapped else op_function(first, second, **options)


def _mean(op: Any, value: Any, name: str) -> Any:
    return op.ReduceMean(value, _allow_other_inputs=True, _outputs=[name])


def _power(op: Any, base: Any, step: int) -> Any:
    """Any one op that may raise `base` to a power."""
    exponent = Var(f"exponent{step}")
    numerator = Var(f"numerator{step}")
    return OrValue([op.Sqrt(base), op.Reciprocal(base), op.Pow(base, exponent), op.Div(numerator, base)])


def _core_pattern(last_op: str, swapped: bool, steps: int, epsilon_first: bool) -> Callable[..., Any]:
    def pattern(op: Any, x: Any, epsilon: Any) -> Any:
        square = OrValue([op.Pow(x, Var("two")), op.Mul(x, x)])
        factor = _ordered(op.Add, _mean(op, square, "mean"), epsilon, epsilon_first, _outputs=["variance"])
        for step in range(steps):
            factor = _power(op, factor, step)
        return _ordered(getattr(op, last_op), x, factor, swapped)

    return pattern


class NormRules:
    """The rules for one graph. A rule's name is the sentence that its condition proves."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._analysis = build.analysis
        self._rms_norm = "RMSNormalization" if build.opset >= _RMS_NORM_OPSET else "SimplifiedLayerNormalization"
        self.core = {"Div": self._core_rules("Div", [False]), "Mul": self._core_rules("Mul", [False, True])}
        self.centring = [self._centring_rule()]
        # In the order in which they apply. Each ends in the only reader of the norm.
        self.readers = [
            [self._cast_rule(op_type) for op_type in (self._rms_norm, _LAYER_NORM)],
            [self._gain_rule(*form) for form in product((self._rms_norm, _LAYER_NORM), (False, True))],
            [self._bias_rule(swapped) for swapped in (False, True)],
        ]

    def _core_rules(self, last_op: str, orders: list[bool]) -> list[RewriteRule]:
        def rewrite(op: Any, x: ir.Value, epsilon: ir.Value, **_: Any) -> Any:
            return self._norm(op, self._rms_norm, x, scalar_of(self._analysis, epsilon))

        name = "the graph computes x / sqrt(mean(x * x) + epsilon) over the last axis, with one epsilon of 0 or more"
        condition = partial(self._is_rms_norm, 0.5 if last_op == "Div" else -0.5)
        forms = product(orders, (1, 2, 3), (False, True))
        return [RewriteRule(_core_pattern(last_op, *form), rewrite, condition, name=name) for form in forms]

    def _is_rms_norm(
        self,
        power: float,
        context: Any,
        x: ir.Value,
        epsilon: ir.Value,
        mean: ir.Value,
        variance: ir.Value,
        **more: Any,
    ) -> bool:
        """`power` is that to which the variance must be raised where it meets `x`."""
        analysis = self._analysis
        shape = analysis.shape(x)
        if analysis.facts[x].dtype not in (ir.DataType.FLOAT, *_NARROW_TYPES):
            return False
        if not shape or not isinstance(shape[-1], int) or shape[-1] == 0:
            return False
        if analysis.shape(context.root.outputs[0]) != shape:  # a constant may broadcast the result
            return False
        if more.get("two") is not None and scalar_of(analysis, more["two"]) != 2:
            return False
        number = scalar_of(analysis, epsilon)
        if number is None or not 0 <= number < math.inf:
            return False
        factor = input_of(context.root, 1 if context.root.inputs[0] is x else 0)
        return self._is_row_mean(mean) and self._exponent(factor, variance) == power

    def _is_row_mean(self, mean: ir.Value) -> bool:
        node = mean.producer()
        assert node is not None
        op = self._analysis.op(node)
        return op.reduced_axes() == [len(op.shape()) - 1] and bool(op.attr("keepdims", 1))

    def _exponent(self, value: ir.Value, base: ir.Value) -> float:
        """The power of `base` that `value` is, after the steps of `_power`. NaN if it is none."""
        if value is base:
            return 1.0
        node = value.producer()
        assert node is not None
        if node.op_type == "Div":
            step = -1.0 if scalar_of(self._analysis, node.inputs[0]) == 1 else math.nan
            return step * self._exponent(input_of(node, 1), base)
        if node.op_type == "Pow":
            exponent = scalar_of(self._analysis, node.inputs[1])
            step = exponent if exponent is not None and exponent in _EXPONENTS else math.nan
        else:
            step = 0.5 if node.op_type == "Sqrt" else -1.0
        return step * self._exponent(input_of(node, 0), base)

    def _centring_rule(self) -> RewriteRule:
        def pattern(op: Any, x: Any) -> Any:
            return _norm_pattern(op, self._rms_norm, op.Sub(x, _mean(op, x, "mean")))

        def condition(_: Any, mean: ir.Value, **__: Any) -> bool:
            return self._is_row_mean(mean)

        def rewrite(op: Any, x: ir.Value, normed: ir.Value, **_: Any) -> Any:
            return self._norm(op, _LAYER_NORM, x, epsilon_of(normed))

        return _extension("its input is x - mean(x) over the same axis", pattern, condition, rewrite)

    def _cast_rule(self, op_type: str) -> RewriteRule:
        def pattern(op: Any, x: Any) -> Any:
            return op.Cast(_norm_pattern(op, op_type, op.Cast(x)))

        def condition(context: Any, x: ir.Value, normed: ir.Value, **_: Any) -> bool:
            narrow, wide, result = (self._analysis.facts[each].dtype for each in (x, normed, context.root.outputs[0]))
            return narrow in _NARROW_TYPES and wide == ir.DataType.FLOAT and result == narrow

        def rewrite(op: Any, x: ir.Value, normed: ir.Value, **_: Any) -> Any:
            return self._norm(op, op_type, x, epsilon_of(normed))

        return _extension("it is widened to float32, and cast back to its own type", pattern, condition, rewrite)

    def _gain_rule(self, op_type: str, swapped: bool) -> RewriteRule:
        def pattern(op: Any, x: Any, weight: Any) -> Any:
            return _ordered(op.Mul, _norm_pattern(op, op_type, x), weight, swapped)

        def rewrite(op: Any, x: ir.Value, weight: ir.Value, normed: ir.Value, **_: Any) -> Any:
            return self._norm(op, op_type, x, epsilon_of(normed), gain=weight)

        return _extension("the gain is one weight for each channel", pattern, self._is_per_channel, rewrite)

    def _bias_rule(self, swapped: bool) -> RewriteRule:
        def pattern(op: Any, x: Any, weight: Any) -> Any:
            return _ordered(op.Add, _norm_pattern(op, _LAYER_NORM, x), weight, swapped)

        def rewrite(op: Any, x: ir.Value, gain: ir.Value, weight: ir.Value, normed: ir.Value, **_: Any) -> Any:
            return self._norm(op, _LAYER_NORM, x, epsilon_of(normed), gain=gain, bias=weight)

        return _extension("the bias is one weight for each channel", pattern, self._is_per_channel, rewrite)

    def _is_per_channel(self, _: Any, x: ir.Value, weight: ir.Value, **__: Any) -> bool:
        return weight.is_initializer() and self._analysis.shape(weight) == self._analysis.shape(x)[-1:]

    def _norm(
        self,
        op: Any,
        op_type: str,
        x: ir.Value,
        epsilon: float | None,
        gain: ir.Value | None = None,
        bias: ir.Value | None = None,
    ) -> Any:
        dtype = self._analysis.facts[x].dtype
        assert dtype is not None
        channels = fixed(self._analysis.shape(x)[-1:])
        inputs = [x, gain or self._build.constant(np.ones(channels), dtype)]
        if bias is not None:
            inputs.append(bias)
        elif op_type == _LAYER_NORM and needs_function(op_type, self._build.opset):  # which has no optional input
            inputs.append(self._build.constant(np.zeros(channels), dtype))
        return getattr(op, op_type)(*inputs, axis=-1, epsilon=epsilon, stash_type=1)


def epsilon_of(normed: ir.Value) -> float:
    node = normed.producer()
    assert node is not None
    return node.attributes["epsilon"].as_float()


def _norm_pattern(op: Any, op_type: str, x: Any) -> Any:
    """A norm that an earlier rule made. The order of the rules tells whether it has a gain or a bias yet."""
    return getattr(op, op_type)(x, Var("gain"), _allow_other_inputs=True, _outputs=["normed"])


def _extension(
    name: str, pattern: Callable[..., Any], condition: Condition, rewrite: Callable[..., Any]
) -> RewriteRule:
    """What such a rule takes in may have other readers too, for which it then stays."""
    return RewriteRule(pattern, rewrite, condition, name=name, remove_nodes=False)
