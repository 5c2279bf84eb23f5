"""Shape rules: from the facts of a node's inputs to those of its outputs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from runtime.graph import expr, hybrid_rules
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Shape
from runtime.graph.facts import FOLD_LIMIT, MICROSOFT, Fact, Op, Rules, Unknown, op_name, tidy
from runtime.graph.folding import fold, nonzero, widened
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS, elementwise_row
from runtime.graph.views import RESHAPES, VIEWS, View, with_axis

INT64 = ir.DataType.INT64


def is_small(shape: Shape) -> bool:
    return all(isinstance(dim, int) for dim in shape) and math.prod(expr.fixed(shape)) <= FOLD_LIMIT


def _known(op: Op, shape: Shape) -> list[np.ndarray] | None:
    """The contents of every input, if all are known and the result is worth folding."""
    contents = [fact.contents for fact in op.inputs if fact is not None]
    return contents if is_small(shape) and all(c is not None for c in contents) else None  # type: ignore[return-value]


def _fact(dtype: ir.DataType, shape: Shape, contents: object = None) -> list[Fact]:
    return [Fact(dtype, shape, None if contents is None else tidy(contents, dtype).reshape(expr.fixed(shape)))]


def _view_fact(op: Op, view: View) -> Fact:
    shape, source = view
    contents = op.fact(0).contents
    if contents is None or not is_small(shape):
        return Fact(op.dtype(), shape, None, source)
    if op.node.op_type not in RESHAPES:
        at = source(tuple(np.indices(expr.fixed(shape), sparse=True)))
        if any(np.asarray(position).dtype == object for position in at):
            return Fact(op.dtype(), shape, None, source)
        contents = np.broadcast_to(contents[at], expr.fixed(shape)) if 0 not in shape else np.empty(0)
    return replace(_fact(op.dtype(), shape, contents)[0], view=source)


def _elementwise(op: Op, row: str) -> list[Fact]:
    shape = op.dims.broadcast(*(op.shape(slot) for slot in range(len(op.inputs))))
    entry = ELEMENTWISE[row]
    dtype = ir.DataType.BOOL if entry.predicate else op.dtype(1 if row == "Where" else 0)
    known = _known(op, shape)
    extra = [np.asarray(op.attr(*attribute), np.float32) for attribute in entry.attributes]
    return _fact(dtype, shape, known and fold(row, known + extra, op.dims))


def _cast(op: Op) -> list[Fact]:
    dtype = op.dtype(1) if op.has(1) else ir.DataType(op.required("to"))
    contents = op.fact(0).contents
    if contents is not None and contents.dtype == object and dtype == ir.DataType.BOOL:
        contents = np.frompyfunc(nonzero, 1, 1)(contents)
    elif (
        dtype.is_string()
        or (dtype.bitwidth < 16 and dtype != ir.DataType.BOOL)
        or (op.fact(0).constant is None and dtype not in (INT64, ir.DataType.INT32))
    ):
        contents = None
    return _fact(dtype, op.shape(), contents)


def _clip(op: Op) -> list[Fact]:
    contents = op.fact(0).contents if len(op.inputs) > 1 and _known(op, op.shape()) else None
    for slot, row in ((1, "Max"), (2, "Min")):
        if contents is not None and op.has(slot):
            contents = fold(row, [contents, np.asarray(op.fact(slot).contents).reshape(())], op.dims)
    return _fact(op.dtype(), op.shape(), contents)


def _shape(op: Op) -> list[Fact]:
    dims = op.shape()[op.attr("start", 0) : op.attr("end")]
    return _fact(INT64, (len(dims),), np.array(dims, dtype=object))


def _concat(op: Op) -> list[Fact]:
    shapes = [op.shape(slot) for slot in range(len(op.inputs))]
    shapes = [shape for shape in shapes if shape != (0,)] or shapes  # PyTorch joins an empty vector to anything
    axis = op.axis(op.required("axis"), len(shapes[0]))
    if len(set(map(len, shapes))) > 1:
        raise Mismatch("the ranks differ")
    columns = enumerate(zip(*shapes, strict=True))
    shape = tuple(sum(dims) if at == axis else reduce(op.dims.equal, dims) for at, dims in columns)
    known = [part for part in _known(op, shape) or [] if part.ndim == len(shape)]
    return _fact(op.dtype(), shape, np.concatenate(known, axis) if known else None)


def _gather(op: Op) -> list[Fact]:
    source, axis = op.shape(), op.axis(op.attr("axis", 0))
    shape = (*source[:axis], *op.shape(1), *source[axis + 1 :])
    known, picks = _known(op, shape), op.fact(1).constant
    return _fact(op.dtype(), shape, np.take(known[0], picks, axis) if known and picks is not None else None)


def _gather_nd(op: Op) -> list[Fact]:
    *outer, depth = op.shape(1)
    if not isinstance(depth, int):
        raise Unknown
    return _fact(op.dtype(), (*outer, *op.shape()[op.attr("batch_dims", 0) + depth :]))


def _constant_of_shape(op: Op) -> list[Fact]:
    shape, fill = tuple(op.values(0)), op.attr("value", ir.tensor(np.zeros(1, np.float32)))
    return _fact(fill.dtype, shape, np.full(expr.fixed(shape), fill.numpy().reshape(())) if is_small(shape) else None)


def _range(op: Op) -> list[Fact]:
    start, stop, step = (op.values(slot)[0] for slot in range(3))
    if isinstance(step, expr.Expr) or step == 0:
        raise Unknown
    if isinstance(step, int):
        count = expr.ceil_div(expr.maximum(stop - start if step > 0 else start - stop, 0), abs(step))
    else:
        count = max(math.ceil((stop - start) / step), 0)
    known = is_small((count,)) and (not isinstance(start, expr.Expr) or count == 1)
    return _fact(op.dtype(), (count,), [start + i * step for i in range(*expr.fixed([count]))] if known else None)


def _reduce(op: Op, dtype: ir.DataType | None = None) -> list[Fact]:
    axes = [op.axis(op.attr("axis", 0))] if dtype else op.reduced_axes()
    keep = op.attr("keepdims", 1)
    shape = tuple(1 if axis in axes else dim for axis, dim in enumerate(op.shape()) if keep or axis not in axes)
    contents, entry = op.fact(0).contents, REDUCTIONS.get(op.node.op_type)
    if contents is None or entry is None or contents.size == 0:
        return _fact(dtype or op.dtype(), shape)
    if contents.dtype == object and op.node.op_type not in ("ReduceSum", "ReduceProd"):
        return _fact(op.dtype(), shape)
    return _fact(op.dtype(), shape, entry.numpy(widened(contents), axis=tuple(axes)))


def _matmul(op: Op) -> list[Fact]:
    a, b = op.shape(0), op.shape(1)
    op.dims.equal(a[-1], b[-min(2, len(b))])
    return _fact(op.dtype(), (*op.dims.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


def swapped(shape: Shape, transposed: bool) -> Shape:
    """With its last two axes exchanged, if `transposed`."""
    return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape


def _gemm(op: Op) -> list[Fact]:
    (*rows, a), (b, columns) = (swapped(op.shape(s), op.attr(n, 0)) for s, n in enumerate(("transA", "transB")))
    op.dims.equal(a, b)
    if op.has(2):
        op.dims.broadcast((*rows, columns), op.shape(2))
    return _fact(op.dtype(), (*rows, columns))


def _matmul_nbits(op: Op) -> list[Fact]:
    op.dims.equal(op.shape()[-1], op.required("K"))
    return _fact(op.dtype(), (*op.shape()[:-1], op.required("N")))


def _gather_quantized(op: Op) -> list[Fact]:
    source, axis = op.shape(), op.axis(op.attr("gather_axis", 0))
    if op.dtype() == ir.DataType.UINT8:
        source = (*source[:-1], source[-1] * (8 // op.attr("bits", 4)))
    return _fact(op.dtype(2), (*source[:axis], *op.shape(1), *source[axis + 1 :]))


def pad_amounts(op: Op) -> list[tuple[expr.Dim, expr.Dim]]:
    pads, rank = op.ints(1, "pads") or [], len(op.shape())
    axes = [op.axis(axis) for axis in op.ints(3) or range(rank)]
    given = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


def _pad(op: Op) -> list[Fact]:
    return _fact(op.dtype(), tuple(dim + a + b for dim, (a, b) in zip(op.shape(), pad_amounts(op), strict=True)))


def _top_k(op: Op) -> list[Fact]:
    axis, count = op.axis(op.attr("axis", -1)), op.values(1)[0]
    if op.dims.holds(op.shape()[axis] - count) is False:
        raise Mismatch(f"k = {count} is more than the {op.shape()[axis]} candidates")
    shape = with_axis(op.shape(), axis, count)
    return _fact(op.dtype(), shape) + _fact(INT64, shape)


def _same(op: Op) -> list[Fact]:
    return _fact(op.dtype(), op.shape())


def _rotary(op: Op) -> list[Fact]:
    slot = 1 if op.node.domain or not op.has(3) else 3  # the positions, or else tables with a row for each token
    if len(op.shape(slot)) > 1 and not op.attr("is_packed_batching", 0):
        op.dims.broadcast((op.shape()[0], op.shape()[-2]), op.shape(slot)[:2])
    return _same(op)


def _one_hot(op: Op) -> list[Fact]:
    shape, depth = op.shape(), op.values(1)[0]
    axis = op.axis(op.attr("axis", -1), len(shape) + 1)
    return _fact(op.dtype(2), (*shape[:axis], int(depth) if isinstance(depth, float) else depth, *shape[axis:]))


def _norm(op: Op) -> list[Fact]:
    shape, axis = op.shape(), op.axis(op.attr("axis", -1))
    statistic = _fact(ir.DataType.FLOAT, (*shape[:axis], *[1] * (len(shape) - axis)))
    op.dims.broadcast(shape, op.shape(1))
    return _fact(op.dtype(1), shape) + statistic * 2


def _skip_norm(op: Op) -> list[Fact]:
    op.dims.broadcast(op.shape(), op.shape(1), op.shape(2))
    return _same(op) + _fact(ir.DataType.FLOAT, (*op.shape()[:-1], 1)) * 2 + _same(op)


def split_heads(shape: Shape, heads: int | None) -> Shape:
    """`[batch, heads, length, size]` of an attention operand, which may also be `[batch, length, heads * size]`."""
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or not heads:
        raise Mismatch(f"an attention operand cannot have shape {list(shape)}")
    return shape[0], heads, shape[1], shape[2] // heads


def _attention(op: Op) -> list[Fact]:
    standard = not op.node.domain
    heads = op.attr("q_num_heads" if standard else "num_heads")
    if not op.has(1) or not op.has(2):
        raise Unknown
    query = split_heads(op.shape(0), heads)
    key, value = (split_heads(op.shape(slot), op.attr("kv_num_heads", heads)) for slot in (1, 2))
    past_slot, mask_slot = (4, 3) if standard else (6, 5)
    total = op.dims.equal(key[2], value[2])
    if op.has(past_slot):
        for slot, new in ((past_slot, key), (past_slot + 1, value)):
            for axis in (0, 1, 3):
                op.dims.equal(op.shape(slot)[axis], new[axis])
        total = total + op.dims.equal(op.shape(past_slot)[2], op.shape(past_slot + 1)[2])
    scores = (*query[:3], total)
    if not standard and op.has(4) and len(op.shape(4)) > 1:
        op.dims.equal(op.shape(4)[-1], total)
    if op.has(mask_slot):
        op.dims.broadcast(scores, op.shape(mask_slot))
    output = (*query[:3], value[3]) if len(op.shape()) == 4 else (query[0], query[2], query[1] * value[3])
    return [Fact(op.dtype(), s) for s in (output, with_axis(key, 2, total), with_axis(value, 2, total), scores)]


RULES: Rules = {
    "ArgMax": partial(_reduce, dtype=INT64),
    "ArgMin": partial(_reduce, dtype=INT64),
    "Attention": _attention,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "GatherElements": lambda op: _fact(op.dtype(), op.shape(1)),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda op: _fact(INT64, (), np.array(expr.product(op.shape()), dtype=object)),
    "TopK": _top_k,
    f"{MICROSOFT}.GatherBlockQuantized": _gather_quantized,
    f"{MICROSOFT}.MatMulNBits": _matmul_nbits,
    f"{MICROSOFT}.MultiHeadAttention": _attention,
    f"{MICROSOFT}.SkipLayerNormalization": _skip_norm,
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_norm,
    **hybrid_rules.RULES,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _norm),
    **dict.fromkeys(("CumSum", "LogSoftmax", "LpNormalization", "Softmax", "Trilu"), _same),
    **dict.fromkeys(("ScatterElements", "ScatterND", "TensorScatter"), _same),
    **dict.fromkeys(("RotaryEmbedding", f"{MICROSOFT}.RotaryEmbedding"), _rotary),
    **dict.fromkeys((f"{MICROSOFT}.{name}" for name in ("BiasGelu", "FastGelu", "QuickGelu")), _same),
}


def apply_rule(op: Op, rules: Rules) -> list[Fact]:
    """Raises `Unknown` if there is no rule, or if it needs what only a run can tell."""
    name = op_name(op.node)
    if name in VIEWS and (views := VIEWS[name](op)) is not None:
        return [_view_fact(op, view) for view in views]
    if name in rules:
        return rules[name](op)
    if row := elementwise_row(name, op.attr):
        return _elementwise(op, row)
    raise Unknown
