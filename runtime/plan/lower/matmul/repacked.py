"""Quantized weights that a CUDA device holds in the layout of `ir/repacking.py`, for every kernel that reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.ops.routing import Target
from runtime.plan.ir import scalar
from runtime.plan.ir.matmul import QuantizedWeight, Repacked
from runtime.plan.ir.program import Program
from runtime.plan.ir.repacking import STEP, RepackedForm, Repacking
from runtime.plan.ir.scalar import Buffer, Scalar


def can_repack(form: RepackedForm, dtype: ir.DataType, target: Target) -> bool:
    """Whether tensor cores can multiply with the weight. No number of rows matters, so all plans hold it one way."""
    has_tensor_cores = target.backend == "cuda" and target.architecture >= 80 and dtype.bitwidth == 16
    blocks_fill_slices = form.block_size >= 16 and form.block_size.bit_count() == 1
    return has_tensor_cores and blocks_fill_slices and form.bits in (4, 8) and form.k > 0 and form.k % 8 == 0


def repack(
    program: Program,
    form: RepackedForm,
    dtype: ir.DataType,
    *,
    levels: Sequence[np.ndarray],
    scales: Sequence[np.ndarray],
    zero_points: Sequence[np.ndarray],
) -> QuantizedWeight:
    """Each sequence has an array for each of the weights that are laid end to end."""

    def buffer_of(arrays: Sequence[np.ndarray], stored: ir.DataType, repacking: Repacking) -> Buffer:
        column_size = sum(array.size for array in arrays) // form.n
        return program.repacked_buffer([array.reshape(-1, column_size) for array in arrays], stored, repacking)

    buffers = Repacked(
        form=form,
        levels=buffer_of(levels, ir.DataType.INT32, form.levels),
        scales=buffer_of(scales, dtype, form.scales),
        zero_points=buffer_of(zero_points, ir.DataType.INT32, form.zero_points) if zero_points else None,
    )

    def level(column: Dim, depth: Dim) -> Scalar:
        return _bit_field(buffers.levels, form.levels, column, depth)

    def scale(column: Dim, depth: Dim) -> Scalar:
        offset = _piece(form.scales, column, depth) * form.step_blocks + form.scales.field(depth)
        return scalar.load(buffers.scales, offset)

    def zero_point(column: Dim, depth: Dim) -> Scalar:
        if buffers.zero_points is None:
            return scalar.constant(1 << (form.bits - 1))
        return _bit_field(buffers.zero_points, form.zero_points, column, depth)

    return QuantizedWeight(
        n=form.n,
        k=form.k,
        bits=form.bits,
        level=level,
        scale=scale,
        zero_point=zero_point,
        vectors=None,
        repacked=buffers,
    )


def _piece(repacking: Repacking, column: Dim, depth: Dim) -> Dim:
    """The step is computed as data is, by `bits`. Index arithmetic would multiply out its terms, past 32 bits."""
    step = scalar.as_index(scalar.bits(scalar.dim(depth // STEP), 0, 31), repacking.steps)
    return step * repacking.columns + column


def _bit_field(words: Buffer, repacking: Repacking, column: Dim, depth: Dim) -> Scalar:
    """No offset counts the bits of the whole array, which 32 bits could not."""
    bits = repacking.field_bits
    piece = _piece(repacking, column, depth)
    bit = bits * repacking.field(depth)
    if repacking.piece_bytes == 2:
        word = piece // 2
        shift = piece % 2 * 16 + bit
    else:
        word = piece * (repacking.piece_bytes // 4) + bit // 32
        shift = bit % 32
    return scalar.convert(scalar.bits(scalar.load(words, word), shift, bits), "f")
