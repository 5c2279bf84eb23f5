"""Shape rules that also compute the contents of a small result: constant folding, and arithmetic on shapes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import FOLD_LIMIT, Fact, Op, Rules, Unknown, tidy
from runtime.graph.folding import fold, nonzero, widened
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from runtime.graph.views import RESHAPES, View


def _is_small(shape: Shape) -> bool:
    return all(isinstance(dim, int) for dim in shape) and math.prod(expr.fixed(shape)) <= FOLD_LIMIT


def _foldable_inputs(op: Op, shape: Shape) -> list[np.ndarray] | None:
    """The contents of every input, if all are known and a result of `shape` is worth folding."""
    arrays = []
    for fact in op.inputs:
        if fact is None:
            continue
        if fact.contents is None:
            return None
        arrays.append(fact.contents)
    return arrays if _is_small(shape) else None


def _fact(dtype: ir.DataType, shape: Shape, contents: object | None) -> Fact:
    if contents is None:
        return Fact(dtype, shape)
    return Fact(dtype, shape, tidy(contents, dtype).reshape(expr.fixed(shape)))


def view_fact(op: Op, view: View) -> Fact:
    """The fact of one output of a layout op."""
    contents = _view_contents(op, view)
    if contents is None:
        return Fact(op.dtype(), view.shape, view=view.source_index)
    return replace(_fact(op.dtype(), view.shape, contents), view=view.source_index)


def _view_contents(op: Op, view: View) -> np.ndarray | None:
    contents = op.fact(0).contents
    if contents is None or not _is_small(view.shape):
        return None
    if op.node.op_type in RESHAPES:
        return contents
    shape = expr.fixed(view.shape)
    at = view.source_index(tuple(np.indices(shape, sparse=True)))
    if any(np.asarray(position).dtype == object for position in at):  # a symbolic index
        return None
    return np.empty(0) if 0 in shape else np.broadcast_to(contents[at], shape)


def elementwise_fact(op: Op, row: str) -> Fact:
    """The fact of an op that is the row `row` of `ELEMENTWISE`."""
    entry = ELEMENTWISE[row]
    shape = op.dims.broadcast(*(op.shape(slot) for slot in range(len(op.inputs))))
    typed_slot = 1 if row == "Where" else 0
    dtype = ir.DataType.BOOL if entry.predicate else op.dtype(typed_slot)
    attributes = [np.asarray(op.attr(name, default), np.float32) for name, default in entry.attributes]
    inputs = _foldable_inputs(op, shape)
    contents = fold(row, inputs + attributes, op.dims) if inputs else None
    return _fact(dtype, shape, contents)


def _cast(op: Op) -> list[Fact]:
    dtype = op.dtype(1) if op.has(1) else ir.DataType(op.required("to"))
    contents = _cast_contents(op.fact(0).contents, dtype)
    return [_fact(dtype, op.shape(), contents)]


def _cast_contents(contents: np.ndarray | None, dtype: ir.DataType) -> np.ndarray | None:
    """What `_fact` is to convert, or None for a cast that is not folded."""
    if contents is None:
        return None
    is_symbolic = contents.dtype == object
    if dtype == ir.DataType.BOOL:
        return np.asarray(np.frompyfunc(nonzero, 1, 1)(contents)) if is_symbolic else contents
    if dtype.is_string() or dtype.bitwidth < 16:
        return None
    if is_symbolic and dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return None
    return contents


def _clip(op: Op) -> list[Fact]:
    contents = None
    if len(op.inputs) > 1 and _foldable_inputs(op, op.shape()):  # older opsets give the bounds as attributes
        contents = op.fact(0).contents
    for slot, row in ((1, "Max"), (2, "Min")):
        if contents is not None and op.has(slot):
            bound = np.asarray(op.fact(slot).contents).reshape(())
            contents = fold(row, [contents, bound], op.dims)
    return [_fact(op.dtype(), op.shape(), contents)]


def _shape(op: Op) -> list[Fact]:
    dims = op.shape()[op.attr("start", 0) : op.attr("end")]
    return [_fact(ir.DataType.INT64, (len(dims),), np.array(dims, dtype=object))]


def _size(op: Op) -> list[Fact]:
    return [_fact(ir.DataType.INT64, (), np.array(expr.product(op.shape()), dtype=object))]


def _concat(op: Op) -> list[Fact]:
    shapes = [op.shape(slot) for slot in range(len(op.inputs))]
    shapes = [shape for shape in shapes if shape != (0,)] or shapes  # PyTorch joins an empty vector to anything
    joined_axis = op.axis(op.required("axis"), len(shapes[0]))
    if len(set(map(len, shapes))) > 1:
        raise Mismatch("the ranks differ")
    result: list[Dim] = []
    for axis, dims in enumerate(zip(*shapes, strict=True)):
        result.append(sum(dims) if axis == joined_axis else reduce(op.dims.equal, dims))
    shape = tuple(result)
    parts = [part for part in _foldable_inputs(op, shape) or [] if part.ndim == len(shape)]
    return [_fact(op.dtype(), shape, np.concatenate(parts, joined_axis) if parts else None)]


def _gather(op: Op) -> list[Fact]:
    source = op.shape()
    axis = op.axis(op.attr("axis", 0))
    shape = (*source[:axis], *op.shape(1), *source[axis + 1 :])
    inputs = _foldable_inputs(op, shape)
    indices = op.fact(1).constant
    if not inputs or indices is None:
        return [Fact(op.dtype(), shape)]
    return [_fact(op.dtype(), shape, np.take(inputs[0], indices, axis))]


def _constant_of_shape(op: Op) -> list[Fact]:
    shape = tuple(op.values(0))
    fill = op.attr("value", ir.tensor(np.zeros(1, np.float32)))
    contents = np.full(expr.fixed(shape), fill.numpy().reshape(())) if _is_small(shape) else None
    return [_fact(fill.dtype, shape, contents)]


def _range(op: Op) -> list[Fact]:
    start = op.values(0)[0]
    stop = op.values(1)[0]
    step = op.values(2)[0]
    if isinstance(step, expr.Expr) or step == 0:
        raise Unknown
    if isinstance(step, int):
        distance = stop - start if step > 0 else start - stop
        count = expr.ceil_div(expr.maximum(distance, 0), abs(step))
    else:
        count = max(math.ceil((stop - start) / step), 0)
    contents = None
    if isinstance(count, int) and count <= FOLD_LIMIT and (not isinstance(start, expr.Expr) or count == 1):
        contents = [start + i * step for i in range(count)]
    return [_fact(op.dtype(), (count,), contents)]


def _reduced_shape(op: Op, axes: list[int]) -> Shape:
    if op.attr("keepdims", 1):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(op.shape()))
    return tuple(dim for axis, dim in enumerate(op.shape()) if axis not in axes)


def _reduce(op: Op) -> list[Fact]:
    axes = op.reduced_axes()
    shape = _reduced_shape(op, axes)
    contents = op.fact(0).contents
    if contents is None or contents.size == 0:
        return [Fact(op.dtype(), shape)]
    if contents.dtype == object and op.node.op_type not in ("ReduceSum", "ReduceProd"):
        return [Fact(op.dtype(), shape)]
    function = REDUCTIONS[op.node.op_type].numpy
    with np.errstate(all="ignore"):
        return [_fact(op.dtype(), shape, function(widened(contents), axis=tuple(axes)))]


def _arg_reduce(op: Op) -> list[Fact]:
    axis = op.axis(op.attr("axis", 0))
    return [Fact(ir.DataType.INT64, _reduced_shape(op, [axis]))]


RULES: Rules = {
    "ArgMax": _arg_reduce,
    "ArgMin": _arg_reduce,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
    **dict.fromkeys(REDUCTIONS, _reduce),
}
