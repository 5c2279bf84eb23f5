"""Quantized weights in other layouts, repacked for a plain `MatMulNBits`, which has the fast routes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, op_name
from runtime.graph.levels import LEVEL_TYPES, as_unsigned, pack_fields, padded, unpack_fields
from runtime.graph.quantized.operators import Expansion, inputs_of
from runtime.graph.writer import Writer

DEQUANTIZE_OPS = ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
_NBITS = f"{MICROSOFT}.MatMulNBits"
_BNB4 = f"{MICROSOFT}.MatMulBnb4"
SIGNS = (*DEQUANTIZE_OPS, _BNB4)  # the ops that show that there may be work here
_GROUP_INDEX = 4
_MIN_BLOCK = 16
_MAX_BLOCK = 128
# What the 16 codes of bitsandbytes stand for, by `quant_type`: FP4, whose last eight are negative, and NF4.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_CODEBOOKS = {0: (*_FP4, *(-each for each in _FP4)), 1: _NF4}


class _Repacked(NamedTuple):
    inputs: list[ir.Value]  # the levels, the scales, and perhaps the zero points
    sizes: dict[str, int]


def has_group_index(node: ir.Node) -> bool:
    return op_name(node) == _NBITS and inputs_of(node, _GROUP_INDEX + 1)[_GROUP_INDEX] is not None


def _array(value: ir.Value | None) -> np.ndarray | None:
    if value is None or not value.is_initializer() or value.const_value is None:
        return None
    return value.const_value.numpy()


class Repacker:
    """Matmuls that shared a weight or an input still do afterwards, so the planner can still pack them together."""

    def __init__(self) -> None:
        self._repacked: dict[tuple[ir.Node, bool], _Repacked | None] = {}
        self._reordered: dict[tuple[object, ...], ir.Value] = {}

    def expansions(self) -> dict[str, Expansion]:
        return {"Gemm": self._matmul, "MatMul": self._matmul, _NBITS: self._by_group, _BNB4: _bnb4}

    def _matmul(self, writer: Writer, node: ir.Node) -> ir.Value | None:
        """Of a `DequantizeLinear` of a constant."""
        is_by_row = bool(node.attributes.get_int("transB"))
        source = node.inputs[1].producer() if node.inputs[1] else None
        if source is not None and op_name(source) == "Transpose":
            is_by_row ^= list(source.attributes.get_ints("perm", (1, 0))) == [1, 0]
            source = source.inputs[0].producer() if source.inputs[0] else None
        if source is None or op_name(source) not in DEQUANTIZE_OPS:
            return None
        if (source, is_by_row) not in self._repacked:
            self._repacked[source, is_by_row] = _repack(writer, source, is_by_row=is_by_row)
        repacked = self._repacked[source, is_by_row]
        return None if repacked is None else writer.matmul_nbits(node, repacked.inputs, **repacked.sizes)

    def _by_group(self, writer: Writer, node: ir.Node) -> ir.Value | None:
        """`g_idx` names the block of each input channel. Both operands are sorted by it, so that blocks are runs."""
        source, levels_value, scales, zero_points, group_value, bias = inputs_of(node, 6)
        levels = _array(levels_value)
        groups = _array(group_value)
        n, k, block = (node.attributes.get_int(name, 0) for name in ("N", "K", "block_size"))
        bits = node.attributes.get_int("bits", 4)
        if levels is None or groups is None or min(n, k, block) < 1 or bits not in (2, 4, 8):
            return None
        blocks = -(-k // block)
        groups = groups.reshape(-1)[:k]
        sorted_groups = np.arange(k) // block
        order = np.argsort(groups, kind="stable")
        is_whole = levels.dtype == np.uint8 and levels.size * 8 == n * blocks * block * bits
        if not is_whole or node.attributes.get_int("weight_prepacked"):
            return None
        if not np.array_equal(groups[order], sorted_groups):
            return None
        if not np.array_equal(groups, sorted_groups):
            fields = unpack_fields(levels.reshape(n, -1), bits)[:, order]
            levels_value = writer.constant(pack_fields(padded(fields, block), bits).reshape(n, blocks, -1))
            key = (node.graph, source, order.tobytes())
            if key not in self._reordered:
                self._reordered[key] = writer.op("Gather", source, writer.constant(order.astype(np.int32)), axis=-1)
            source = self._reordered[key]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        inputs = [source, levels_value, scales, zero_points, None, bias]
        return writer.successor(node, node.op_type, inputs, **attributes).outputs[0]


def _repack(writer: Writer, node: ir.Node, *, is_by_row: bool) -> _Repacked | None:
    """`is_by_row` if the matrix is `[n, k]`. None unless 16 or more neighbours along `k` share each scale."""
    operands = inputs_of(node, 3)
    levels, scales, zero_points = map(_array, operands)
    if levels is None or scales is None or (zero_points is None and operands[2] is not None):
        return None
    dtype = ir.DataType.from_numpy(levels.dtype)
    result_type = node.attributes.get_int("output_dtype", 0)
    if levels.ndim != 2 or not levels.size or dtype not in LEVEL_TYPES:
        return None
    if result_type not in (0, ir.DataType.from_numpy(scales.dtype)):
        return None
    if zero_points is None:
        zero_points = np.zeros(scales.shape, levels.dtype)
    k_axis = int(is_by_row)
    k = levels.shape[k_axis]
    n = levels.shape[1 - k_axis]
    run = _run_along_k(node, levels.shape, scales.shape, k_axis)
    if run is None or zero_points.size != scales.size or zero_points.dtype != levels.dtype:
        return None
    block = math.gcd(run, _MAX_BLOCK)
    if block < _MIN_BLOCK and run < k:
        return None
    block = max(block, _MIN_BLOCK)

    def by_block(array: np.ndarray) -> np.ndarray:
        if scales.ndim < 2:
            return np.broadcast_to(array.reshape(-1, 1), (n, -(-k // block))).copy()
        rows = array.reshape(scales.shape) if is_by_row else array.reshape(scales.shape).T
        return np.ascontiguousarray(rows[:, np.arange(0, k, block) // run])

    bits = dtype.bitwidth
    fields = padded(as_unsigned(levels if is_by_row else levels.T), block)
    arrays = [pack_fields(fields, bits).reshape(n, -1, block * bits // 8), by_block(scales)]
    zeros = as_unsigned(zero_points)
    if (zeros != 1 << (bits - 1)).any():
        arrays.append(pack_fields(by_block(zeros), bits))
    return _Repacked(list(map(writer.constant, arrays)), {"k": k, "n": n, "bits": bits, "block_size": block})


def _run_along_k(node: ir.Node, shape: tuple[int, ...], scales_shape: tuple[int, ...], k_axis: int) -> int | None:
    """How many neighbours along `k` share a scale, if a scale belongs to one column or to all."""
    axis = node.attributes.get_int("axis", 1)
    block = node.attributes.get_int("block_size", 0)
    k = shape[k_axis]
    n = shape[1 - k_axis]
    is_along_k = axis in (k_axis, k_axis - 2)
    if block > 0:
        blocks = -(-k // block)
        return block if is_along_k and scales_shape == ((n, blocks) if k_axis else (blocks, n)) else None
    is_by_column = axis in (1 - k_axis, -1 - k_axis) and scales_shape == (n,)
    return k if scales_shape in ((), (1,)) or is_by_column else None


def _bnb4(writer: Writer, node: ir.Node) -> ir.Value | None:
    """Its codes are not evenly spaced, so each run looks the weight up again."""
    source, codes_value, scales_value = inputs_of(node, 3)
    codes = _array(codes_value)
    scales = _array(scales_value)
    n, k, block = (node.attributes.get_int(name, 0) for name in ("N", "K", "block_size"))
    codebook = _CODEBOOKS.get(node.attributes.get_int("quant_type", -1))
    if codes is None or scales is None or codebook is None or not node.attributes.get_int("transB", 1):
        return None
    if min(n, k, block) < 1 or codes.size != -(-n * k // 2) or scales.size != -(-n * k // block):
        return None
    in_order = unpack_fields(codes.reshape(-1, 1), 4)[:, ::-1].reshape(-1)  # the high half of a byte comes first
    indices = writer.constant(padded(in_order[: n * k], block).reshape(-1, block))
    table = writer.constant(np.array(codebook).astype(scales.dtype))
    numbers = writer.op("Gather", table, writer.op("Cast", indices, to=int(ir.DataType.INT32)))
    weight = writer.op("Mul", numbers, writer.constant(scales.reshape(-1, 1)))
    flat = writer.op("Reshape", weight, writer.constant(np.array([-1], np.int64)))
    flat = writer.op("Slice", flat, *(writer.constant(np.array([bound], np.int64)) for bound in (0, n * k)))
    rows = writer.op("Reshape", flat, writer.constant(np.array([n, k], np.int64)))
    return writer.op("MatMul", source, writer.op("Transpose", rows, perm=[1, 0]))
