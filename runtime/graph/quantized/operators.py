"""onnxruntime's QOperator format, as a float op between conversions, or as `MatMulInteger`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import MICROSOFT
from runtime.graph.writer import Writer

Expansion = Callable[[Writer, ir.Node], ir.Value | None]  # None leaves the node, and has written nothing
Inputs = Sequence[ir.Value | None]
_SOFTMAX_BY_AXIS_OPSET = 13


def inputs_of(node: ir.Node, count: int) -> Inputs:
    """With None for the optional ones that are left out."""
    return [*node.inputs, *[None] * count][:count]


def _dequantized(writer: Writer, inputs: Inputs) -> list[ir.Value]:
    """Each operand is three inputs: its levels, its scale and its zero point."""
    return [writer.op("DequantizeLinear", *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _elementwise(op_type: str, operands: int, writer: Writer, node: ir.Node) -> ir.Value | None:
    *sources, scale, zero_point = inputs_of(node, 3 * operands + 2)
    if zero_point is None:  # which is what gives the result its type
        return None
    attributes = {name: attribute.value for name, attribute in node.attributes.items() if name != "opset"}
    result = writer.op(op_type, *_dequantized(writer, sources), **attributes)
    return writer.op("QuantizeLinear", result, scale, zero_point)


def _add(writer: Writer, node: ir.Node) -> ir.Value | None:
    """In onnxruntime's order: each operand goes straight to steps of the result."""
    *sources, scale, zero_point = inputs_of(node, 8)
    if zero_point is None:
        return None
    sources[1::3] = [writer.op("Div", own, scale) for own in sources[1::3]]
    return _rounded(writer, writer.op("Add", *_dequantized(writer, sources)), zero_point)


def _rounded(writer: Writer, steps: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    return writer.op("QuantizeLinear", steps, writer.constant(np.array(1, np.float32)), zero_point)


def _softmax(writer: Writer, node: ir.Node) -> ir.Value | None:
    """Before opset 13 a softmax takes in all axes from `axis` on, which is the same only for the last."""
    axis = node.attributes.get_int("axis", -1)
    source, *_, scale, zero_point = inputs = inputs_of(node, 5)
    assert node.graph is not None
    opsets = (node.attributes.get_int("opset", 0), node.graph.opset_imports.get("", 0))
    is_last = axis == -1 or (source is not None and source.shape is not None and axis == len(source.shape) - 1)
    if not is_last and min(opsets) < _SOFTMAX_BY_AXIS_OPSET <= max(opsets):
        return None
    result = writer.op("Softmax", *_dequantized(writer, inputs[:3]), axis=axis)
    return writer.op("QuantizeLinear", result, scale, zero_point)


def _concat(writer: Writer, node: ir.Node) -> ir.Value:
    scale, zero_point, *sources = node.inputs
    parts = [writer.op("QuantizeLinear", part, scale, zero_point) for part in _dequantized(writer, sources)]
    return writer.op("Concat", *parts, axis=node.attributes.get_int("axis"))


def _where(writer: Writer, node: ir.Node) -> ir.Value:
    condition, *sources, scale, zero_point = node.inputs
    result = writer.op("Where", condition, *_dequantized(writer, sources))
    return writer.op("QuantizeLinear", result, scale, zero_point)


def _as_float(writer: Writer, value: ir.Value | None) -> ir.Value:
    return writer.op("Cast", value, to=int(ir.DataType.FLOAT))


def _requantized(writer: Writer, sums: ir.Value, factor: ir.Value, output: Inputs) -> ir.Value:
    """In onnxruntime's order: the scales are combined first. Without a scale for the output, it stays float."""
    scale, zero_point = output
    if scale is None:
        return writer.op("Mul", _as_float(writer, sums), factor)
    steps = writer.op("Mul", _as_float(writer, sums), writer.op("Div", factor, _as_float(writer, scale)))
    return _rounded(writer, steps, zero_point)


def _is_single(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and all(dim == 1 for dim in value.shape)


def _matmul(writer: Writer, node: ir.Node) -> ir.Value | None:
    left, left_scale, left_zero, right, right_scale, right_zero, *output = node.inputs
    if not _is_single(left_scale) or not _is_single(output[0]):
        return None
    sums = writer.op("MatMulInteger", left, right, left_zero, right_zero)
    factor = writer.op("Mul", _as_float(writer, left_scale), _as_float(writer, right_scale))
    return _requantized(writer, sums, factor, output)


def _gemm(writer: Writer, node: ir.Node) -> ir.Value:
    left, left_scale, left_zero, right, right_scale, right_zero, bias, *output = inputs_of(node, 9)
    if node.attributes.get_int("transA", 0):
        left = writer.op("Transpose", left, perm=[1, 0])
    if node.attributes.get_int("transB", 0):
        right = writer.op("Transpose", right, perm=[1, 0])
    sums = writer.op("MatMulInteger", left, right, left_zero, right_zero)
    if bias is not None:
        sums = writer.op("Add", sums, bias)
    alpha = writer.constant(np.array(node.attributes.get_float("alpha", 1.0), np.float32))
    factor = writer.op("Mul", writer.op("Mul", alpha, left_scale), right_scale)
    return _requantized(writer, sums, factor, output)


EXPANSIONS: dict[str, Expansion] = {
    "QLinearMatMul": _matmul,
    f"{MICROSOFT}.QGemm": _gemm,
    f"{MICROSOFT}.QLinearAdd": _add,
    f"{MICROSOFT}.QLinearConcat": _concat,
    f"{MICROSOFT}.QLinearLeakyRelu": partial(_elementwise, "LeakyRelu", 1),
    f"{MICROSOFT}.QLinearMul": partial(_elementwise, "Mul", 2),
    f"{MICROSOFT}.QLinearSigmoid": partial(_elementwise, "Sigmoid", 1),
    f"{MICROSOFT}.QLinearSoftmax": _softmax,
    f"{MICROSOFT}.QLinearWhere": _where,
}
