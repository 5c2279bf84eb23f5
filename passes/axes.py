"""Following axes: name an element of a tensor by symbolic indices, and see where it came from.

No chain of Reshape, Transpose and Expand is ever listed. Each op maps indices, and algebra does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from passes.builder import Builder
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape, Symbol
from runtime.graph.facts import Index, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS, broadcast_index, with_axis

MOVES = frozenset({*VIEWS, "Cast", "Concat"})
SIGNED = MOVES | {"Neg"}
SCALED = SIGNED | {"Mul", "Div"}


@dataclass(frozen=True)
class Place:
    """`factor * value[at]`."""

    value: ir.Value
    at: Index
    factor: float = 1.0

    @property
    def op(self) -> str:
        node = self.value.producer()
        return "" if node is None else op_name(node)

    @property
    def node(self) -> ir.Node:
        node = self.value.producer()
        assert node is not None
        return node

    def where(self, variable: Dim, position: Dim) -> Place:
        """The same place with `position` put in for an index variable."""
        mapping: Mapping[object, Dim] = {expr.as_atom(variable): position} if variable != 0 else {}
        return replace(self, at=tuple(expr.substitute(dim, mapping) for dim in self.at))


class Run(NamedTuple):
    axis: int
    start: Dim
    stop: Dim


def variables(shape: Shape) -> Index:
    return tuple(expr.index(f"i{axis}", extent) for axis, extent in enumerate(shape))


def extent(variable: Dim) -> Dim:
    atom = expr.as_atom(variable)
    return atom.end if isinstance(atom, Symbol) and atom.end is not None else 1


def input_of(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value


def scalar_of(analysis: Analysis, value: ir.Value | None) -> float | None:
    """The number that fills a constant."""
    array = None if value is None else analysis.facts[value].constant
    if array is None or array.size == 0 or (array != array.flat[0]).any():
        return None
    return float(array.flat[0])


def operand(analysis: Analysis, place: Place, slot: int) -> Place:
    """The element of an elementwise op's input that goes into `place`."""
    value = input_of(place.node, slot)
    return Place(value, broadcast_index(place.at, analysis.shape(place.value), analysis.shape(value)), place.factor)


def holds(dtype: ir.DataType | None, other: ir.DataType) -> bool:
    """Whether `dtype` is a float that holds every number of the float type `other`."""
    return dtype is not None and dtype.is_floating_point() and (dtype == other or dtype.bitwidth > other.bitwidth)


def step_back(
    analysis: Analysis, place: Place, through: Collection[str], rounding: ir.DataType | None = None
) -> Place | None:
    """Undo one op of `through`. A Cast that rounds is undone only if it rounds to `rounding`."""
    if place.op not in through or any(v is not None and analysis.facts[v].shape is None for v in place.node.inputs):
        return None
    node = place.node
    fact = analysis.facts[place.value]
    if fact.view is not None:
        return Place(input_of(node, 0), fact.view(place.at), place.factor)
    op = analysis.op(node)
    is_float = fact.dtype is not None and fact.dtype.is_floating_point()
    if place.op == "Cast" and is_float and op.dtype().is_floating_point():
        return operand(analysis, place, 0) if fact.dtype == rounding or holds(fact.dtype, op.dtype()) else None
    if place.op == "Neg":
        return replace(operand(analysis, place, 0), factor=-place.factor)
    if place.op in ("Mul", "Div") and is_float:
        for slot in (1, 0) if place.op == "Mul" else (1,):
            if (scale := scalar_of(analysis, node.inputs[slot])) and math.isfinite(scale):
                factor = place.factor * scale if place.op == "Mul" else place.factor / scale
                return replace(operand(analysis, place, 1 - slot), factor=factor)
    if place.op == "Concat" and all(len(op.shape(slot)) == len(place.at) for slot in range(len(node.inputs))):
        axis = op.axis(op.attr("axis"))
        position = place.at[axis] % op.shape()[axis] if len(set(node.inputs)) == 1 else place.at[axis]
        for slot in range(len(node.inputs)):
            size = op.shape(slot)[axis]
            if expr.nonnegative(position) and expr.nonnegative(size - 1 - position):
                return Place(input_of(node, slot), with_axis(place.at, axis, position), place.factor)
            position = position - size
    if place.op == "ScatterND" and (run := overwritten_run(analysis, node)):
        position = place.at[run.axis]
        if expr.nonnegative(position - run.start) and expr.nonnegative(run.stop - 1 - position):
            return Place(input_of(node, 2), with_axis(place.at, run.axis, position - run.start), place.factor)
        if expr.nonnegative(run.start - 1 - position) or expr.nonnegative(position - run.stop):
            return replace(place, value=input_of(node, 0))
    return None


def overwritten_run(analysis: Analysis, scatter: ir.Node) -> Run | None:
    """What a ScatterND assigns, if that is a run of one axis and all of the others, as in `x[..., a:b] = y`."""
    op = analysis.op(scatter)
    *block, depth = op.shape(1)
    if depth != len(block) or op.attr("reduction", "none") != "none":
        return None
    at = variables(tuple(block))
    runs = []
    for axis, (position, size) in enumerate(zip(at, block, strict=True)):
        target = _counted(analysis, Place(input_of(scatter, 1), (*at, axis)))
        start = None if target is None else target - position
        if not isinstance(start, int) or start < 0:
            return None
        if start or size != op.shape()[axis]:
            runs.append(Run(axis, start, start + size))
    if len(runs) > 1 or not block:
        return None
    return runs[0] if runs else Run(0, 0, block[0])


def _counted(analysis: Analysis, place: Place) -> Dim | None:
    """An element of a Range, or of a constant that counts up by 1."""
    end = follow(analysis, place)[-1]
    array = analysis.facts[end.value].constant
    if array is not None:
        counts = array.size and array.reshape(-1).tolist() == list(range(array.item(0), array.item(0) + array.size))
        return array.item(0) + expr.ravel(end.at, array.shape) if counts else None
    if end.op == "Range" and scalar_of(analysis, end.node.inputs[2]) == 1:
        first = scalar_of(analysis, end.node.inputs[0])
        return None if first is None else int(first) + end.at[0]
    return None


def follow(
    analysis: Analysis, place: Place, through: Collection[str] = MOVES, rounding: ir.DataType | None = None
) -> list[Place]:
    """`place`, then each earlier place that holds the same number."""
    chain = [place]
    while (earlier := step_back(analysis, chain[-1], through, rounding)) is not None:
        chain.append(earlier)
    return chain


def types_along(analysis: Analysis, place: Place) -> list[ir.DataType]:
    """The types in which the number at `place` is held, back to the last op that computes or rounds it."""
    types = (analysis.facts[each.value].dtype for each in follow(analysis, place, SCALED))
    return [dtype for dtype in types if dtype is not None]


def group_size(head: Dim, *places: Place) -> int:
    """The longest run of consecutive heads that read the same elements."""
    (heads,) = expr.fixed([extent(head)])
    for group in (size for size in range(heads, 1, -1) if heads % size == 0):
        member = expr.index("g", group)
        grouped = expr.index("kv", heads // group) * group + member
        if not any(expr.mentions(place.where(head, grouped).at, member) for place in places):
            return group
    return 1


def storage_order(analysis: Analysis, place: Place, axes: Sequence[Dim]) -> list[Dim] | None:
    """If the tensor is exactly some of `axes`, permuted and reshaped: those axes, outermost first."""
    shape = analysis.shape(place.value)
    rest = expr.ravel(place.at, shape)
    order: list[Dim] = []
    strides = {}
    for axis in axes:
        if axis != 0 and expr.mentions([rest], axis):
            strides[axis], rest = expr.divide(rest, axis)
    size: Dim = 1
    while inner := [axis for axis, stride in strides.items() if stride == size and axis not in order]:
        order.append(inner[0])
        size = size * extent(inner[0])
    whole = rest == 0 and len(order) == len(strides) and size == expr.product(shape)
    return order[::-1] if whole else None


def earliest_whole(analysis: Analysis, chain: Sequence[Place], axes: Sequence[Dim]) -> Place | None:
    """The last place of a chain whose tensor is a permutation and reshape of all of `axes`."""
    for place in reversed(chain):
        order = storage_order(analysis, place, axes)
        if order is not None and len(order) == sum(axis != 0 for axis in axes):
            return place
    return None


def gather_earliest(build: Builder, place: Place, layout: Sequence[Sequence[Dim]]) -> ir.Value | None:
    """`gather_axes` before any broadcast, so that an axis which only repeats the tensor has size 1."""
    found = (gather_axes(build, each, layout) for each in reversed(follow(build.analysis, place, VIEWS)))
    return next((value for value in found if value is not None), None)


def _permute(build: Builder, value: ir.Value, order: Sequence[Dim], wanted: Sequence[Dim]) -> ir.Value:
    if list(order) == list(wanted):
        return value
    return build.transpose(build.reshape(value, [extent(axis) for axis in order]), [order.index(a) for a in wanted])


def gather_axes(build: Builder, place: Place, layout: Sequence[Sequence[Dim]]) -> ir.Value | None:
    """The tensor at `place` with one axis for each group of `layout`. Axes that it does not depend on have size 1."""
    axes = [axis for group in layout for axis in group]
    order = storage_order(build.analysis, place, axes)
    if order is None:
        return None
    value = _permute(build, place.value, order, [axis for axis in axes if axis in order])
    return build.reshape(value, [expr.product(extent(axis) for axis in group if axis in order) for group in layout])


def scatter_axes(build: Builder, value: ir.Value, axes: Sequence[Dim], place: Place) -> ir.Value:
    """The inverse of `gather_axes`: `value`, stored in the order of `axes`, laid out and typed as `place` is."""
    order = storage_order(build.analysis, place, axes)
    fact = build.facts[place.value]
    assert order is not None and fact.shape is not None and fact.dtype is not None
    value = _permute(build, value, [axis for axis in axes if axis != 0], order)
    return build.cast(build.reshape(value, fact.shape), fact.dtype)
