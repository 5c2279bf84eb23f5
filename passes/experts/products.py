"""An element as a sum, over some variables, of a product of other elements."""

from __future__ import annotations

from dataclasses import dataclass, field

from passes.axes import Place, input_of
from passes.experts.elements import Elements
from passes.recurrence.algebra import einsum_labels
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Op
from runtime.graph.views import broadcast_index

SUMS = ("Einsum", "Gemm", "MatMul", "ReduceSum")


@dataclass
class Product:
    """`scale * sum(prod(factors))`, where the sum runs over all of `summed`."""

    factors: list[Place] = field(default_factory=list)
    summed: list[Dim] = field(default_factory=list)
    scale: float = 1.0

    def include(self, other: Product) -> None:
        self.factors += other.factors
        self.summed += other.summed
        self.scale *= other.scale


def varies(elements: Elements, place: Place, variable: Dim) -> bool:
    return expr.mentions(elements.source(place).at, variable)


def multiplied_out(elements: Elements, place: Place, channel: Dim | None = None, *, sums: bool = False) -> Product:
    """Take products apart, and with `sums` also contractions. With a `channel`, only those that vary along it."""
    if (number := elements.number(place)) is not None:
        return Product(scale=number)
    source = elements.source(place)
    parts = None
    if channel is None or expr.mentions(source.at, channel):
        parts = summed_once(elements, source) if sums and not has_bias(elements, source) else None
        parts = parts or _multiplied_once(elements, source)
    if parts is None:
        return Product([place])
    product = Product([], parts.summed, parts.scale)
    for factor in parts.factors:
        product.include(multiplied_out(elements, factor, channel, sums=sums))
    return product


def has_bias(elements: Elements, place: Place) -> bool:
    return place.op == "Gemm" and elements.analysis.op(place.node).has(2)


def _multiplied_once(elements: Elements, place: Place) -> Product | None:
    dtype = elements.analysis.facts[place.value].dtype
    if place.op not in ("Div", "Mul", "Pow", "Where") or dtype is None or not dtype.is_floating_point():
        return None
    first = elements.operand(place, 0)
    second = elements.operand(place, 1)
    if place.op == "Mul":
        return Product([first, second])
    if place.op == "Where":
        return Product([first, second]) if elements.number(elements.operand(place, 2)) == 0 else None
    number = elements.number(second)
    if place.op == "Pow":
        return Product([first, first]) if number == 2 else None
    return Product([first], scale=1 / number) if number else None


def summed_once(elements: Elements, place: Place) -> Product | None:
    """One contraction, without the bias of a Gemm."""
    if place.op not in SUMS:
        return None
    op = elements.analysis.op(place.node)
    if place.op == "ReduceSum":
        return reduced(elements, place)
    if place.op == "Einsum":
        inputs, output = einsum_labels(op)
    elif place.op == "Gemm":
        inputs = ["km" if op.attr("transA", 0) else "mk", "nk" if op.attr("transB", 0) else "kn"]
        output = "mn"
    else:
        inputs, output = _matmul_labels(op)
    shape = elements.analysis.shape(place.value)
    positions = dict(zip(output, place.at, strict=True))
    extents = dict(zip(output, shape, strict=True))
    product = Product(scale=op.attr("alpha", 1.0))
    for slot, labels in enumerate(inputs):
        for label, extent in zip(labels, op.shape(slot), strict=True):
            if label not in positions and extent != 1:
                extents[label] = extent
                positions[label] = elements.variable(extent)
                product.summed.append(positions[label])
    for slot, labels in enumerate(inputs):
        at = tuple(positions.get(label, 0) for label in labels)
        whole = tuple(extents.get(label, 1) for label in labels)
        product.factors.append(Place(input_of(place.node, slot), broadcast_index(at, whole, op.shape(slot))))
    return product


def _matmul_labels(op: Op) -> tuple[list[str], str]:
    batches = ["".join(map(str, reversed(range(len(op.shape(slot)) - 2)))) for slot in (0, 1)]
    row = "m" if len(op.shape(0)) > 1 else ""
    column = "n" if len(op.shape(1)) > 1 else ""
    return [f"{batches[0]}{row}k", f"{batches[1]}k{column}"], max(batches, key=len) + row + column


def reduced(elements: Elements, place: Place) -> Product:
    """The operand of a reduction, with a new variable on each axis that it reduces."""
    op = elements.analysis.op(place.node)
    axes = op.reduced_axes()
    kept = iter(position for axis, position in enumerate(place.at) if not op.attr("keepdims", 1) or axis not in axes)
    at: Index = tuple(elements.variable(size) if axis in axes else next(kept) for axis, size in enumerate(op.shape()))
    return Product([Place(input_of(place.node, 0), at)], [at[axis] for axis in axes if at[axis] != 0])
