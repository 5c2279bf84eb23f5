"""How a proof reads the ops that place elements by position or by index tensors.

An index that is out of range makes the original model fail, so such inputs are left out.
"""

from __future__ import annotations

import onnx_ir as ir

from passes.proof import reals
from passes.proof.cases import Impossible
from passes.proof.elements import Element, Elements, Rule
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import Index, Unknown
from runtime.graph.rules import pad_amounts
from runtime.graph.views import with_axis


def wrapped(elements: Elements, index: Dim, extent: Dim) -> Dim:
    """An ONNX index, which counts from the end when negative."""
    index = index if elements.case.is_nonnegative(index) else index + extent
    elements.case.assume_index(index, extent)
    return index


def _concat(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    axis = op.axis(op.attr("axis"), len(at))
    position = at[axis]
    for slot in range(len(op.inputs)):
        size = op.shape(slot)[axis] if len(op.shape(slot)) == len(at) else 0
        if not elements.case.is_nonnegative(position - size):
            return elements.input(value, slot, with_axis(at, axis, position))
        position = position - size
    raise Impossible


def _constant_of_shape(elements: Elements, value: ir.Value, _at: Index) -> Element:
    fill = elements.op(value).attr("value")
    return elements.literal(0 if fill is None else fill.numpy().item(), elements.dtype(value))


def _range(elements: Elements, value: ir.Value, at: Index) -> Element:
    start, step = (elements.operand(value, slot, ()) for slot in (0, 2))
    dtype = elements.dtype(value)
    if not dtype.is_floating_point():
        return start + at[0] * step
    if start.integer is None or step.integer is None:
        raise Unknown
    offset = at[0] * step.integer
    if not all(reals.is_exact(elements.case, each, dtype) for each in (start.integer, offset, start.integer + offset)):
        raise Unknown  # runtimes differ in how they round
    return reals.from_integer(elements.case, start.integer + offset, dtype)


def _trilu(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    diagonal = elements.operand(value, 1, ()) if op.has(1) else 0
    above = at[-1] - at[-2] - diagonal
    if elements.case.is_nonnegative(above if op.attr("upper", 1) else -above):
        return elements.input(value, 0, at)
    return elements.literal(0, elements.dtype(value))


def _eye(elements: Elements, value: ir.Value, at: Index) -> Element:
    is_diagonal = elements.case.are_equal(at[1] - at[0], elements.op(value).attr("k", 0))
    return elements.literal(is_diagonal, elements.dtype(value))


def _pad(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    inner = tuple(position - before for position, (before, _) in zip(at, pad_amounts(op), strict=True))
    if all(map(elements.case.is_index, inner, op.shape())):
        return elements.input(value, 0, inner)
    if op.attr("mode", "constant") != "constant" or op.attr("value"):  # the fill, before opset 11
        raise Unknown
    return elements.operand(value, 2, ()) if op.has(2) else elements.literal(0, elements.dtype(value))


def _gather(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    axis = op.axis(op.attr("axis", 0))
    end = axis + len(op.shape(1))
    index = wrapped(elements, elements.input(value, 1, at[axis:end]), op.shape()[axis])
    return elements.input(value, 0, (*at[:axis], index, *at[end:]))


def _gather_elements(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    axis = op.axis(op.attr("axis", 0))
    index = wrapped(elements, elements.input(value, 1, at), op.shape()[axis])
    return elements.input(value, 0, with_axis(at, axis, index))


def _gather_nd(elements: Elements, value: ir.Value, at: Index) -> Element:
    op = elements.op(value)
    *outer, depth = op.shape(1)
    batch_rank = op.attr("batch_dims", 0)
    if not isinstance(depth, int):
        raise Unknown
    picked = [
        wrapped(elements, elements.input(value, 1, (*at[: len(outer)], column)), op.shape()[batch_rank + column])
        for column in range(depth)
    ]
    return elements.input(value, 0, (*at[:batch_rank], *picked, *at[len(outer) :]))


def _scatter_nd(elements: Elements, value: ir.Value, at: Index) -> Element:
    """Reads an assignment to a slice, `x[a:b, c:d] = y`."""
    op = elements.op(value)
    corner = _assigned_corner(elements, value)
    if corner is None or op.attr("reduction", "none") != "none":
        raise Unknown
    inner = tuple(position - start for position, start in zip(at, corner, strict=False))
    if all(map(elements.case.is_index, inner, op.shape(1))):
        return elements.input(value, 2, (*inner, *at[len(corner) :]))
    return elements.input(value, 0, at)


def _assigned_corner(elements: Elements, value: ir.Value) -> Index | None:
    """Where a ScatterND's block starts, if its indices are the positions of a block, in order."""
    *block, depth = elements.op(value).shape(1)
    if depth != len(block) or not block:
        return None
    at = tuple(expr.index(f"block{axis}", extent) for axis, extent in enumerate(block))

    def corner(inner: Elements) -> Index | None:
        indices = [inner.input(value, 1, (*at, column)) for column in range(len(block))]
        if inner.unknowns or inner.approximated or not all(map(inner.case.is_nonnegative, indices)):
            return None
        starts = tuple(index - position for index, position in zip(indices, at, strict=True))
        return None if expr.mentions(starts, *at) else starts

    found = set(elements.lemma(("corner", value), corner))
    return found.pop() if len(found) == 1 else None


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _range,
    "ScatterND": _scatter_nd,
    "Trilu": _trilu,
}
