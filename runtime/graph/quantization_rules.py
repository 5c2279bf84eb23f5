"""Shape rules of the ops that convert to and from levels."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.facts import MICROSOFT, Fact, Op, Rules


def scale_axis(op: Op) -> int | None:
    """The axis along which the scales of a QuantizeLinear or a DequantizeLinear vary, or None if there is one."""
    if op.attr("block_size", 0) == 0 and op.shape(1) in ((), (1,)):
        return None
    return op.axis(op.attr("axis", 1))


def _check_scales(op: Op) -> None:
    axis = scale_axis(op)
    shape = op.shape()
    block = op.attr("block_size", 0)
    if block < 0:
        raise Mismatch(f"block_size is {block}")
    if axis is None:
        if op.has(2):
            op.dims.equal(expr.product(op.shape(2)), 1)
        return
    wanted = (*shape[:axis], expr.ceil_div(shape[axis], block), *shape[axis + 1 :]) if block else (shape[axis],)
    op.require(1, *wanted)
    op.require(2, *wanted)


def _stated_type(op: Op) -> ir.DataType | None:
    number = op.attr("output_dtype", 0)
    return ir.DataType(number) if number else None


def _quantize(op: Op) -> list[Fact]:
    _check_scales(op)
    return [Fact(op.dtype(2) if op.has(2) else _stated_type(op) or ir.DataType.UINT8, op.shape())]


def _dequantize(op: Op) -> list[Fact]:
    _check_scales(op)
    return [Fact(_stated_type(op) or op.dtype(1), op.shape())]


def _quantize_dynamically(op: Op) -> list[Fact]:
    return [Fact(ir.DataType.UINT8, op.shape()), Fact(ir.DataType.FLOAT, ()), Fact(ir.DataType.UINT8, ())]


RULES: Rules = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
    f"{MICROSOFT}.DequantizeLinear": _dequantize,
    f"{MICROSOFT}.QuantizeLinear": _quantize,
}
