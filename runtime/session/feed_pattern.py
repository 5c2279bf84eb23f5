"""The feeds that one plan serves, as a test that takes microseconds.

Feeds that pass it have passed every check of their types and shapes, so a repeated run makes none of those again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.compiled import compiled
from runtime.graph.expr import Dim, Shape
from runtime.graph.inference import declared_dims
from runtime.graph.requirements import Requirement, evaluate
from runtime.plan.plan import Plan
from runtime.session.signature import Signature


@dataclass(frozen=True)
class FeedRules:
    """What a model asks of its feeds."""

    inputs: Sequence[ir.Value]
    requirements: Sequence[Requirement]

    def pattern(self, signature: Signature, plan: Plan) -> FeedPattern | None:
        """None unless the plan depends on nothing but the types and the shapes of tensors."""
        shapes = {}
        for value in self.inputs:
            fact = signature.facts.get(value)
            if not isinstance(value.type, ir.TensorType):
                return None
            if fact is None and value.shape is not None:
                shapes[value] = _any_declared_shape(value)
            elif fact is not None and fact.shape is not None and fact.contents is None:
                shapes[value] = fact.shape
            else:
                return None
        conditions = [*plan.dims.guards, *_conditions(self.requirements, shapes)]
        for symbol in expr.symbols(*(dim for shape in shapes.values() for dim in shape)):
            if symbol.name in plan.limits:
                size = expr.of_atom(symbol)
                conditions += [size - symbol.low, plan.limits[symbol.name] - size]
        return FeedPattern(shapes, conditions, list(plan.limits))


def _any_declared_shape(value: ir.Value) -> Shape:
    """Of an input that the plan does not read."""
    dims = enumerate(declared_dims(value))
    return tuple(dim if isinstance(dim, int) else expr.symbol(f"{value.name}[{axis}]") for axis, dim in dims)


def _conditions(requirements: Sequence[Requirement], shapes: dict[ir.Value, Shape]) -> list[Dim]:
    """Each is at least 0 where `conform` finds these shapes right, and repeats no feed."""
    by_name = {value.name: shape for value, shape in shapes.items()}
    conditions: list[Dim] = []
    for requirement in requirements:
        if requirement.length is not None:
            conditions += [requirement.length - dim for shape in shapes.values() for dim in shape]
        if requirement.size is None:
            continue
        size = evaluate(requirement.size, lambda name, axis: by_name[name][axis])
        other = evaluate(requirement.other, lambda name, axis: by_name[name][axis])
        if requirement.kind == "broadcast":
            conditions.append(expr.maximum(size - 2, 1 - other))
        else:
            conditions.append(size - other)
        if requirement.kind == "equal":
            conditions.append(other - size)
    return conditions


class FeedPattern:
    """Each dimension of `shapes` is a number or a symbol, and each of `conditions` must be at least 0."""

    def __init__(self, shapes: dict[ir.Value, Shape], conditions: Sequence[Dim], symbols: list[str]) -> None:
        self._dtypes = [value.dtype and value.dtype.numpy() for value in shapes]
        places: dict[str, tuple[int, int]] = {}  # the input and the axis at which each symbol first occurs
        for index, shape in enumerate(shapes.values()):
            for axis, dim in enumerate(shape):
                for symbol in expr.symbols(dim):
                    places.setdefault(symbol.name, (index, axis))
        self._places = [(name, index, axis) for name, (index, axis) in places.items()]
        self._shapes = compiled(list(shapes.values()))
        self._conditions = compiled([0, *dict.fromkeys(conditions)])
        self._symbols = symbols
        self._last_match: tuple[object, dict[str, int]] = (None, {})  # shapes, and their sizes

    def match(self, dtypes: list[Any], shapes: tuple[tuple[int, ...], ...]) -> dict[str, int] | None:
        """The size of each of `symbols`, if the plan serves feeds of these types and shapes. Do not change them."""
        if dtypes != self._dtypes:
            return None
        if shapes == self._last_match[0]:
            return self._last_match[1]
        try:
            sizes = {name: shapes[index][axis] for name, index, axis in self._places}
        except IndexError:
            return None
        if self._shapes(sizes) != shapes or min(self._conditions(sizes)) < 0:
            return None
        self._last_match = (shapes, {name: sizes[name] for name in self._symbols})
        return self._last_match[1]
