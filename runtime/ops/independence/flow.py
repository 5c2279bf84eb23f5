"""The dependences of the values of a step, and the ways in which rules read them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index, Op, Unknown
from runtime.graph.views import broadcast_index, with_axis
from runtime.ops.independence.dependence import (
    Claim,
    Dependence,
    Dependences,
    Number,
    Obstacle,
    any_index,
    at_index,
    describe,
    is_fixed,
    moved,
    own_index,
    union,
)
from runtime.ops.independence.step import Step


class Flow:
    """With `ragged`, masks and positions are each row's own data. Without, no row is padded, so both are known."""

    def __init__(self, step: Step, *, ragged: bool) -> None:
        self.step = step
        self.ragged = ragged
        self.dependences: dict[ir.Value, Dependences] = {}  # a weight has no entry
        self.formulas: dict[ir.Value, Dim] = {}  # of the values whose elements are known integers

    def may_have_formula(self, value: ir.Value) -> bool:
        return value in self.formulas or self.step.analysis.facts[value].contents is not None

    def formula(self, value: ir.Value, at: Index) -> Dim | None:
        """The element at `at`, if it is a known integer."""
        if value in self.formulas:
            return at_index(self.formulas[value], self.step.analysis.shape(value), at)
        contents = self.step.analysis.facts[value].contents
        if contents is None or contents.size == 0:
            return None
        if all(isinstance(position, int) for position in at):
            element = contents[at]
        elif (contents == contents.flat[0]).all():
            element = contents.flat[0]
        else:
            return None
        if isinstance(element, expr.Expr):
            return element
        return int(element) if float(element).is_integer() else None


class Reader:
    """The inputs of one node. Its methods raise `Unknown` for a shape that is not known."""

    def __init__(self, flow: Flow, op: Op) -> None:
        self.flow = flow
        self.step = flow.step
        self.op = op
        self.origin = describe(op.node)

    def value(self, slot: int) -> ir.Value:
        value = self.op.node.inputs[slot]
        if value is None:
            raise Unknown
        return value

    def slots(self, start: int = 0) -> list[int]:
        """Those of the inputs that are given."""
        return [slot for slot in range(start, len(self.op.inputs)) if self.op.has(slot)]

    def output_shape(self, slot: int = 0) -> Shape:
        return self.step.analysis.shape(self.op.node.outputs[slot])

    def output_index(self, slot: int = 0) -> Index:
        return own_index(self.output_shape(slot))

    def numbers(self, *values: Dim) -> Dependences:
        return tuple(Number(value, self.origin) for value in values)

    def signs(self, *values: Dim) -> Dependences:
        return tuple(Number(value, self.origin, sign_only=True) for value in values)

    def formula(self, slot: int, at: Sequence[Dim]) -> Dim | None:
        return self.flow.formula(self.value(slot), tuple(at))

    def element(self, slot: int, at: Sequence[Dim]) -> Dependences:
        """The dependences of an input's element."""
        shape = self.op.shape(slot)
        at = tuple(at)
        found = self.flow.dependences.get(self.value(slot), ())
        if at == own_index(shape):
            return found
        if len(at) != len(shape):
            raise Unknown
        picks = [position for position, dim in zip(at, shape, strict=True) if isinstance(dim, int) and dim > 1]
        picks = [position for position in picks if not is_fixed(position)]
        return union([*(moved(each, shape, at) for each in found), *self.numbers(*picks)])

    def broadcast(self, slot: int, at: Index, shape: Shape) -> Index:
        """The index into an input that is broadcast to `shape`."""
        source = self.op.shape(slot)
        if len(source) > len(shape):  # a bound or a scale may be a vector of one element
            if expr.product(source) != 1:
                raise Unknown
            return (0,) * len(source)
        return broadcast_index(at, shape, source)

    def across(self, slot: int, at: Sequence[Dim], axes: Collection[int]) -> Dependences:
        """The dependences of all elements along `axes`, and of how many those are."""
        shape = self.op.shape(slot)
        for axis in axes:
            at = with_axis(at, axis, any_index(axis, shape[axis]))
        return (*self.numbers(*(shape[axis] for axis in axes)), *self.element(slot, at))

    def whole(self, slot: int) -> Dependences:
        shape = self.op.shape(slot)
        return self.across(slot, shape, range(len(shape)))

    def reduced(self, slot: int, at: Sequence[Dim], axes: Collection[int]) -> Dependences:
        """As `across`, for an op that sums or compares the elements."""
        found: list[Dependence] = []
        extents = [self.op.shape(slot)[axis] for axis in axes]
        if expr.mentions(extents, self.step.sequence) and self.op.dtype(slot).is_floating_point():
            found.append(Obstacle(Claim.CHUNKS, f"{self.origin} reduces over tokens that may come later", firm=True))
        return (*found, *self.across(slot, at, axes))


# Gives the dependences of each output; the last one also serves further outputs. Raises `Unknown` if it cannot.
Rule: TypeAlias = Callable[[Reader], list[Dependences]]
