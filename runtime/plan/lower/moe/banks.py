"""The weights of a node's two matmuls, cut into banks that each fit one binding. A kernel is launched for each bank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.ops.moe import Geometry, LayerSlots, layer_slots
from runtime.ops.routing import MAX_ELEMENTS, MAX_WEIGHT_ELEMENTS
from runtime.plan.ir import scalar
from runtime.plan.ir.kernel import Function, Work, reader
from runtime.plan.ir.scalar import Buffer, Scalar, Unsupported
from runtime.plan.lower.context import LoweringContext

_WORD_BITS = 32


@dataclass(frozen=True)
class _Part:
    """The gate or the up projection, or the whole of a matmul: every `step`-th row of a layer, from `first_row` on."""

    slots: LayerSlots
    layer_rows: int
    first_row: int = 0
    step: int = 1

    def row(self, column: Dim) -> Dim:
        return self.first_row + self.step * column


@dataclass(frozen=True, kw_only=True)
class Bank:
    """Some columns of some experts. `buffer` is `[part, expert, column, k]`, whatever the order of the node's rows.

    The methods count experts and columns from the bank's first.
    """

    ctx: LoweringContext
    geometry: Geometry
    parts: Sequence[_Part]
    experts: range
    columns: range
    k: int
    buffer: Buffer
    in_vectors: bool  # each column is whole vectors of four numbers, or whole words of levels
    activation: Callable[..., Scalar]  # of each part's sum

    def weight(self, part: int, expert: Dim, column: Dim, depth: Dim) -> Scalar:
        """An element of a bank that is not `in_vectors`."""
        offset = ((part * len(self.experts) + expert) * len(self.columns) + column) * self.k + depth
        bits = self.geometry.bits
        if not bits:
            return scalar.load(self.buffer, offset)
        level = _field(lambda byte: scalar.load(self.buffer, byte), offset, bits)
        return (level - self.zero_point(part, expert, column, depth)) * self.scale(part, expert, column, depth)

    def scale(self, part: int, expert: Dim, column: Dim, depth: Dim) -> Scalar:
        slot = self.parts[part].slots.scales
        assert slot is not None
        block_size = self.geometry.block_size or self.k
        return self._read(slot, expert, self._row(part, column) * (self.k // block_size) + depth // block_size)

    def zero_point(self, part: int, expert: Dim, column: Dim, depth: Dim) -> Scalar:
        """They are packed as the levels are: along a row's blocks, or along the rows if those have no blocks."""
        slot = self.parts[part].slots.zero_points
        bits = self.geometry.bits
        if slot is None or not self.ctx.op.has(slot):
            return scalar.constant(1 << (bits - 1))
        index = self._row(part, column)
        if block_size := self.geometry.block_size:
            padded_blocks = -(-self.k // block_size * bits // 8) * 8 // bits
            index = index * padded_blocks + depth // block_size
        return _field(lambda byte: self._read(slot, expert, byte), index, bits)

    def finish(self) -> Function:
        """`finish(expert, column, *sums)` adds the biases, and applies the activation."""
        expert = expr.index("expert", len(self.experts))
        column = expr.index("column", len(self.columns))
        arguments = tuple(scalar.argument(f"a{part}") for part in range(len(self.parts)))
        sums = list(arguments)
        for part, each in enumerate(self.parts):
            if self.ctx.op.has(each.slots.bias):
                sums[part] += self._read(each.slots.bias, expert, self._row(part, column))
        return Function(("expert", "column"), arguments, result=self.activation(*sums))

    def quantization(self) -> dict[str, Function]:
        """`scale0(expert, column, k)` and `zero_point0`, and the same for a second part. None for a dense weight."""
        extents = {"expert": len(self.experts), "column": len(self.columns), "k": self.k}
        functions = {}
        for part in range(len(self.parts) if self.geometry.bits else 0):
            functions[f"scale{part}"] = reader(extents, partial(self.scale, part))
            functions[f"zero_point{part}"] = reader(extents, partial(self.zero_point, part))
        return functions

    def least_work(self, pairs: Dim) -> Work:
        """For pairs that are spread evenly over the node's experts."""
        own_pairs = pairs * len(self.experts) // self.geometry.experts
        expert_bytes = self.buffer.size // len(self.experts)
        row_bytes = (self.k + len(self.columns)) * self.geometry.dtype.bitwidth // 8
        return Work(
            bytes_moved=expr.minimum(own_pairs, len(self.experts)) * expert_bytes + own_pairs * row_bytes,
            operations=2 * own_pairs * len(self.parts) * len(self.columns) * self.k,
        )

    def _row(self, part: int, column: Dim) -> Dim:
        return self.parts[part].row(self.columns.start + column)

    def _read(self, slot: int, expert: Dim, offset: Dim) -> Scalar:
        """An element of an input that has a slice for each expert."""
        array = _constant(self.ctx, slot).reshape(self.geometry.experts, -1)[self.experts.start : self.experts.stop]
        return self.ctx.program.constant(array, self.ctx.op.dtype(slot)).at((expert, offset))


def banks_of(ctx: LoweringContext, geometry: Geometry) -> tuple[list[Bank], list[Bank]]:
    """Those of the matmul up to an expert's width, and those of the one back down."""
    fc1, fc2, fc3 = layer_slots(ctx.op)
    width = geometry.width
    up_parts = {
        None: [_Part(fc1, width)],
        "interleaved": [_Part(fc1, 2 * width, 0, 2), _Part(fc1, 2 * width, 1, 2)],
        "halves": [_Part(fc1, 2 * width), _Part(fc1, 2 * width, width)],
        "separate": [_Part(fc1, width), _Part(fc3, width)],
    }[geometry.gating]
    hidden_size = geometry.hidden_size
    up = _banks(ctx, geometry, up_parts, width, hidden_size, lambda *sums: _activated(geometry, *sums))
    down = _banks(ctx, geometry, [_Part(fc2, hidden_size)], hidden_size, width, lambda total: total)
    return up, down


def _banks(
    ctx: LoweringContext,
    geometry: Geometry,
    parts: Sequence[_Part],
    columns: int,
    k: int,
    activation: Callable[..., Scalar],
) -> list[Bank]:
    program = ctx.program
    layers = [_constant(ctx, part.slots.weight).reshape(geometry.experts, part.layer_rows, -1) for part in parts]
    dtype = geometry.dtype
    in_vectors = k % 4 == 0
    if geometry.bits:
        in_vectors = (geometry.block_size or k) * geometry.bits % _WORD_BITS == 0
        dtype = ir.DataType.INT32 if in_vectors else ir.DataType.UINT8
        layers = [np.ascontiguousarray(layer).view(dtype.numpy()) for layer in layers]
    views = [layer[:, part.first_row :: part.step][:, :columns] for layer, part in zip(layers, parts, strict=True)]

    fitting_columns = program.target.max_elements(dtype) // (len(parts) * views[0].shape[2])
    max_elements = MAX_WEIGHT_ELEMENTS if in_vectors else MAX_ELEMENTS
    max_columns = max(min(fitting_columns, max_elements // (len(parts) * k)), 1)
    banks = []
    for experts, some in product(_cut(geometry.experts, max_columns // columns), _cut(columns, max_columns)):
        pieces = [view[experts.start : experts.stop, some.start : some.stop] for view in views]
        bank = Bank(
            ctx=ctx,
            geometry=geometry,
            parts=parts,
            experts=experts,
            columns=some,
            k=k,
            buffer=program.constant_buffer(pieces, dtype),
            in_vectors=in_vectors,
            activation=activation,
        )
        banks.append(bank)
    return banks


def _cut(total: int, size: int) -> list[range]:
    size = max(size, 1)
    return [range(start, min(start + size, total)) for start in range(0, total, size)]


def _constant(ctx: LoweringContext, slot: int) -> np.ndarray:
    array = ctx.values.graph.array(ctx.node.inputs[slot])
    if array is None:
        raise Unsupported("the weights of its experts are not constant")
    return array


def _field(read_byte: Callable[[Dim], Scalar], index: Dim, bits: int) -> Scalar:
    """One of the unsigned fields that fill some bytes, the lowest first, as a float."""
    per_byte = 8 // bits
    return scalar.convert(scalar.bits(read_byte(index // per_byte), index % per_byte * bits, bits), "f")


def _activated(geometry: Geometry, gate: Scalar, up: Scalar | None = None) -> Scalar:
    if geometry.activation == "swiglu":
        assert up is not None
        if geometry.limit is not None:
            limit = scalar.constant(geometry.limit)
            gate = scalar.apply("Min", gate, limit)
            up = scalar.apply("Max", scalar.apply("Min", up, limit), scalar.constant(-geometry.limit))
        up += scalar.constant(geometry.beta)
        gate *= scalar.apply("Sigmoid", gate * scalar.constant(geometry.alpha))
    elif geometry.activation == "silu":
        gate *= scalar.apply("Sigmoid", gate)
    elif geometry.activation != "identity":
        gate = scalar.apply({"relu": "Relu", "gelu": "GeluTanh"}[geometry.activation], gate)
    return gate if up is None else gate * up
