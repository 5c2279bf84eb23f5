"""Models that cannot be quantized."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from compiler.quantization.matrices import FLOATS, row_pieces, uses_of
from runtime.errors import ModelError
from runtime.graph.weight_data import release, weights

_QUANTIZED_OPS = (
    *("ConvInteger", "DynamicQuantizeMatMul", "GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4", "MatMulInteger"),
    *("MatMulIntegerToFloat", "MatMulNBits", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul", "QMoE"),
)
_MULTIPLYING = ("Conv", "Einsum", "Gemm", "MatMul", "MoE", "Mul")
_EXPONENTS = {ir.DataType.FLOAT: 0x7F800000, ir.DataType.FLOAT16: 0x7C00, ir.DataType.BFLOAT16: 0x7F80}


def refuse_quantized(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        is_of_weight = node.op_type == "DequantizeLinear" and node.inputs[0] and node.inputs[0].is_initializer()
        if node.op_type in _QUANTIZED_OPS or is_of_weight:
            raise ModelError(
                f"the model is already quantized: node {node.name!r} is a {node.op_type}; quantize its original"
            )


def refuse_not_finite(model: ir.Model) -> None:
    """A mask or a bound may be infinite, so an infinity counts only in a weight that multiplies or is looked up."""
    for value in weights(model):
        tensor = value.const_value
        if tensor is None or tensor.dtype not in FLOATS or tensor.size < 2:
            continue
        for piece in row_pieces(tensor.numpy().reshape(-1)):
            if _is_finite(piece, _EXPONENTS[tensor.dtype]):
                continue
            has_nan = np.isnan(piece).any()
            if has_nan or _must_be_finite(value):
                raise ModelError(f"the weight {value.name!r} is not finite: it holds {'NaN' if has_nan else 'inf'}")
        release(tensor)


def _is_finite(array: np.ndarray, exponent: int) -> bool:
    """By the bits, which is many times faster for 16-bit floats."""
    return bool((array.view(f"u{array.itemsize}") & exponent).max() != exponent)


def _must_be_finite(weight: ir.Value) -> bool:
    readers = [node.op_type for node, _ in uses_of(weight)]
    return any(op in (*_MULTIPLYING, "Gather") or op.endswith("Normalization") for op in readers)
