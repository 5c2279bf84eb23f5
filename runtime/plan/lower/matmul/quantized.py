"""Weights quantized in blocks along `k`. They stay quantized on the device, and kernels unpack what they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import Mismatch
from runtime.graph.expr import Dim
from runtime.ops.routing import MAX_ELEMENTS
from runtime.plan.ir import scalar
from runtime.plan.ir.matmul import QuantizedWeight, WeightElement
from runtime.plan.ir.program import Program
from runtime.plan.ir.repacking import RepackedForm
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported
from runtime.plan.ir.tensor import Tensor, from_buffer
from runtime.plan.lower.context import LoweringContext
from runtime.plan.lower.matmul.repacked import can_repack, repack


class WeightSlots(NamedTuple):
    """The inputs of an op that hold its quantized weight."""

    levels: int
    scales: int
    zero_points: int


@dataclass(frozen=True, kw_only=True)
class _Blocking:
    """How each of `n` columns is cut into blocks along `k`."""

    n: int
    k: int
    bits: int
    block_size: int

    @property
    def blocks(self) -> int:
        return -(-self.k // self.block_size)

    @property
    def packed_zero_point_bytes(self) -> int:
        """A column's packed zero points are padded to whole bytes."""
        return -(-self.blocks * self.bits // 8)


def input_at(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def quantized_weight(
    ctx: LoweringContext, nodes: Sequence[ir.Node], slots: WeightSlots, *, n: int, k: int, block_size: int
) -> QuantizedWeight:
    """The weights of `nodes`, laid end to end in `n` columns."""
    program = ctx.program
    bits = ctx.op.attr("bits", 4)
    blocking = _Blocking(n=n, k=k, bits=bits, block_size=block_size)
    levels = _constants(ctx, nodes, slots.levels)
    scales = _constants(ctx, nodes, slots.scales)
    zero_points = _constants(ctx, nodes, slots.zero_points)
    has_computed_zero_points = ctx.op.has(slots.zero_points) and not zero_points
    if not _are_bytes(levels) or bits not in (2, 4, 8) or has_computed_zero_points:
        raise Unsupported("its weights are not constant bytes of 2, 4 or 8 bits a value")

    column_levels = _total_size(levels) // n * 8 // bits  # with the padding of the last block
    scale_count = _total_size(scales) if scales else ctx.input(slots.scales).count
    if column_levels < k or scale_count != n * blocking.blocks or not _zero_points_fit(zero_points, blocking):
        raise Mismatch("the sizes of its weights, scales and zero points do not agree")
    has_plain_blocks = bool(scales) and (not zero_points or _are_bytes(zero_points))
    form = RepackedForm(n=n, k=k, bits=bits, block_size=block_size, has_zero_points=bool(zero_points))
    if has_plain_blocks and ctx.op.dtype(slots.scales) == ctx.dtype and can_repack(form, ctx.dtype, program.target):
        return repack(program, form, ctx.dtype, levels=levels, scales=scales, zero_points=zero_points)

    all_scales = _concatenated(program, scales, ctx.op.dtype(slots.scales)) if scales else ctx.input(slots.scales)
    if n * column_levels > MAX_ELEMENTS and column_levels * bits % 32:
        raise Unsupported("it has more than 2^31 weights, in columns that do not fill whole words")
    words = _as_words(program, levels)

    def level(column: Dim, depth: Dim) -> Scalar:
        return _bit_field(words, column * column_levels + depth, bits)

    def scale(column: Dim, depth: Dim) -> Scalar:
        return all_scales.reshaped((column, depth // block_size), (n, blocking.blocks))

    zero_point = _zero_point_reader(ctx, zero_points, slots.zero_points, blocking)
    blocks_fill_vectors = bits > 2 and column_levels == k and block_size * bits % 128 == 0
    vectors = None
    if blocks_fill_vectors and has_plain_blocks:
        vectors = _in_one_binding(program, words)
    return QuantizedWeight(n=n, k=k, bits=bits, level=level, scale=scale, zero_point=zero_point, vectors=vectors)


def _constants(ctx: LoweringContext, nodes: Sequence[ir.Node], slot: int) -> list[np.ndarray]:
    """The input at `slot` of each node that has a constant there."""
    arrays = (ctx.values.graph.array(input_at(node, slot)) for node in nodes)
    return [array for array in arrays if array is not None]


def _are_bytes(arrays: Sequence[np.ndarray]) -> bool:
    return bool(arrays) and arrays[0].dtype == np.uint8


def _total_size(arrays: Sequence[np.ndarray]) -> int:
    return sum(array.size for array in arrays)


def _zero_points_fit(zero_points: Sequence[np.ndarray], blocking: _Blocking) -> bool:
    if not zero_points:
        return True
    column_size = blocking.packed_zero_point_bytes if _are_bytes(zero_points) else blocking.blocks
    return _total_size(zero_points) == blocking.n * column_size


def _zero_point_reader(
    ctx: LoweringContext, zero_points: Sequence[np.ndarray], slot: int, blocking: _Blocking
) -> WeightElement:
    """Zero points are absent, which means the middle level, or packed as the levels are, or one number each."""
    bits = blocking.bits
    block_size = blocking.block_size
    if not zero_points:
        return lambda _column, _depth: scalar.constant(1 << (bits - 1))
    if _are_bytes(zero_points):
        words = _as_words(ctx.program, zero_points)
        stride = blocking.packed_zero_point_bytes * 8 // bits
        return lambda column, depth: _bit_field(words, column * stride + depth // block_size, bits)
    numbers = _concatenated(ctx.program, zero_points, ctx.op.dtype(slot))
    return lambda column, depth: numbers.at((column * blocking.blocks + depth // block_size,))


def _in_one_binding(program: Program, words: Tensor) -> Buffer | None:
    (count,) = expr.fixed([words.count])
    return program.existing_buffer(words) if 4 * count <= program.target.binding_bytes else None


def _concatenated(program: Program, arrays: Sequence[np.ndarray], dtype: ir.DataType) -> Tensor:
    flat = [array.reshape(-1) for array in arrays]
    if len(flat) == 1:
        return program.constant(flat[0], dtype)
    buffer = program.constant_buffer(flat, dtype)
    return from_buffer(buffer, (buffer.count,), dtype)


def _as_words(program: Program, arrays: Sequence[np.ndarray]) -> Tensor:
    """Arrays of bytes as 32-bit words, since WebGPU has no smaller integer."""
    words = []
    for array in arrays:
        flat = array.reshape(-1)
        if flat.size % 4:
            flat = np.pad(flat, (0, -flat.size % 4))
        words.append(flat.view(np.int32))
    return _concatenated(program, words, ir.DataType.INT32)


def _bit_field(words: Tensor, index: Dim, bits: int) -> Scalar:
    """One of the unsigned fields that fill `words`, the lowest first, as a float."""
    word_fields = 32 // bits
    word = words.at((index // word_fields,))
    return scalar.convert(scalar.bits(word, index % word_fields * bits, bits), "f")
