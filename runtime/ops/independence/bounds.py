"""Bounds on one element of a mask or of the scores that it is added to."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, op_name
from runtime.graph.views import with_axis
from runtime.ops.independence.dependence import any_index
from runtime.ops.independence.flow import Flow, Reader

MAX_ACTIVATION = 2000.0  # what comes out of a matmul is taken to be small beside the number that hides a key
_SOFTMAX_GAP = 200.0  # a score this far below another has a weight of 0 in float32
_MAX_ELEMENTS = 200  # that one question may read


class Bounds(NamedTuple):
    low: float
    high: float


ZERO = Bounds(0, 0)
_ONE = Bounds(1, 1)
_EITHER = Bounds(0, 1)
_ANY = Bounds(-math.inf, math.inf)


class Bounder:
    """With `all_padding`, every element of the padding mask is 0."""

    def __init__(self, flow: Flow, *, all_padding: bool = False) -> None:
        self._flow = flow
        self._all_padding = all_padding
        self._known: dict[tuple[ir.Value, Index], Bounds] = {}

    def of(self, value: ir.Value, at: Index) -> Bounds:
        if (value, at) not in self._known:
            is_boolean = self._flow.step.analysis.facts[value].dtype == ir.DataType.BOOL
            self._known[value, at] = _ANY
            found = self._compute(value, at) if len(self._known) < _MAX_ELEMENTS else _ANY
            if math.isnan(found.low) or math.isnan(found.high):
                found = _ANY
            self._known[value, at] = _truth(found) if is_boolean else found
        return self._known[value, at]

    def is_outweighed(self, value: ir.Value, at: Index, rival: Index) -> bool:
        """Whether a Softmax gives the score at `at` no weight beside that at `rival`."""
        return self.of(value, at).high + _SOFTMAX_GAP < self.of(value, rival).low

    def _compute(self, value: ir.Value, at: Index) -> Bounds:
        step = self._flow.step
        fact = step.analysis.facts[value]
        formula = self._flow.formula(value, at)
        if isinstance(formula, int):
            return Bounds(formula, formula)
        if fact.constant is not None and fact.constant.size:
            return Bounds(float(fact.constant.min()), float(fact.constant.max()))
        node = value.producer()
        if node is None:
            return ZERO if self._all_padding and value in step.ports and step.ports[value].role == "mask" else _ANY
        read = Reader(self._flow, step.analysis.op(node))
        name = op_name(node)
        if fact.view is not None:
            return self.of(read.value(0), fact.view(at))
        if name in _ELEMENTWISE:
            operands = [
                self.of(read.value(slot), read.broadcast(slot, at, read.output_shape())) for slot in read.slots()
            ]
            return _ELEMENTWISE[name](*operands)
        return _RULES[name](self, read, at) if name in _RULES else _ANY

    def cast(self, read: Reader, at: Index) -> Bounds:
        source = self.of(read.value(0), at)
        dtype = read.step.analysis.facts[read.op.node.outputs[0]].dtype
        is_exact = dtype is not None and (dtype.is_floating_point() or dtype == ir.DataType.BOOL)
        return source if is_exact or read.op.dtype() == ir.DataType.BOOL else _ANY

    def comparison(self, read: Reader, at: Index) -> Bounds:
        name = read.op.node.op_type
        indices = [read.broadcast(slot, at, read.output_shape()) for slot in (0, 1)]
        left, right = map(read.formula, (0, 1), indices)
        if left is not None and right is not None:
            at_least = _sign(left - right)
            at_most = _sign(right - left)
        else:
            first, second = map(self.of, map(read.value, (0, 1)), indices)
            at_least = Bounds(first.low >= second.high, first.high >= second.low)
            at_most = Bounds(first.high <= second.low, first.low <= second.high)
        outcomes = {
            "GreaterOrEqual": at_least,
            "LessOrEqual": at_most,
            "Less": _not(at_least),
            "Greater": _not(at_most),
            "Equal": _minimum(at_least, at_most),
        }
        return outcomes[name]

    def gathered(self, read: Reader, at: Index) -> Bounds:
        return self.of(read.value(0), tuple(any_index(axis, dim) for axis, dim in enumerate(read.op.shape())))

    def filled(self, read: Reader, at: Index) -> Bounds:
        fill = read.op.attr("value")
        number = 0.0 if fill is None else float(fill.numpy().item())
        return Bounds(number, number)

    def triangle(self, read: Reader, at: Index) -> Bounds:
        above = at[-1] - at[-2] - (read.op.values(1)[0] if read.op.has(1) else 0)
        return _where(_sign(above if read.op.attr("upper", 1) else -above), self.of(read.value(0), at), ZERO)

    def softmax(self, read: Reader, at: Index) -> Bounds:
        axis = read.op.axis(read.op.attr("axis", -1))
        query = query_slot(read, 0, at, axis)
        if query is not None and self.is_outweighed(read.value(0), at, with_axis(at, axis, query)):
            return ZERO
        return _EITHER


def query_slot(read: Reader, slot: int, at: Index, key_axis: int) -> Dim | None:
    """The slot of the query that an element belongs to, if the input has an axis of queries and this one of keys."""
    shape = read.op.shape(slot)
    axes = [axis for axis, dim in enumerate(shape) if dim == read.step.sequence and axis != key_axis]
    if shape[key_axis] != read.step.total or len(axes) != 1 or isinstance(read.step.sequence, int):
        return None
    return read.step.past + at[axes[0]]


def _sign(number: Dim) -> Bounds:
    """Of whether a number is at least 0."""
    return Bounds(expr.nonnegative(number), not expr.nonnegative(-number - 1))


def _truth(bounds: Bounds) -> Bounds:
    return Bounds(bounds.low > 0 or bounds.high < 0, bounds != ZERO)


def _not(bounds: Bounds) -> Bounds:
    return Bounds(1 - bounds.high, 1 - bounds.low)


def _minimum(*operands: Bounds) -> Bounds:
    return Bounds(min(each.low for each in operands), min(each.high for each in operands))


def _maximum(*operands: Bounds) -> Bounds:
    return Bounds(max(each.low for each in operands), max(each.high for each in operands))


def _where(condition: Bounds, if_true: Bounds, if_false: Bounds) -> Bounds:
    if condition in (ZERO, _ONE):
        return if_true if condition == _ONE else if_false
    return Bounds(min(if_true.low, if_false.low), max(if_true.high, if_false.high))


def _product(left: Bounds, right: Bounds) -> Bounds:
    corners = [a * b for a in left for b in right]
    return _ANY if any(map(math.isnan, corners)) else Bounds(min(corners), max(corners))


def _quotient(left: Bounds, right: Bounds) -> Bounds:
    """Widened by 1, as integers round."""
    if right.low <= 0:
        return _ANY
    exact = _product(left, Bounds(1 / right.high, 1 / right.low))
    return Bounds(exact.low - 1, exact.high + 1)


_ELEMENTWISE: dict[str, Callable[..., Bounds]] = {
    "Add": lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    "And": _minimum,
    "Div": _quotient,
    "Max": _maximum,
    "Min": _minimum,
    "Mul": _product,
    "Not": _not,
    "Or": _maximum,
    "Sub": lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    "Where": _where,
}
_RULES: dict[str, Callable[[Bounder, Reader, Index], Bounds]] = {
    **dict.fromkeys(("Cast", "CastLike"), Bounder.cast),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), Bounder.comparison),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), Bounder.gathered),
    **dict.fromkeys(("Einsum", "MatMul"), lambda *_: Bounds(-MAX_ACTIVATION, MAX_ACTIVATION)),
    "ConstantOfShape": Bounder.filled,
    "Softmax": Bounder.softmax,
    "Tanh": lambda *_: Bounds(-1, 1),
    "Trilu": Bounder.triangle,
}
