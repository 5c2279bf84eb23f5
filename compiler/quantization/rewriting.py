"""The nodes that take the place of those whose weights are quantized."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from compiler.quantization.blocks import Format, Packed
from compiler.quantization.experts import Experts
from compiler.quantization.matrices import Matrix
from compiler.quantization.spill import Spill
from passes.axes import input_of
from passes.builder import PREFIX, by_slot
from runtime.graph.levels import pack_fields
from runtime.graph.writer import Writer
from runtime.ops import moe

_BYTE = ir.DataType.UINT8


class _Weight(NamedTuple):
    levels: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None = None


class Rewriter:
    """A new node has the name of the old one, and so has its result."""

    def __init__(self, model: ir.Model, spill: Spill) -> None:
        self._spill = spill
        self._writer = Writer(model, f"{PREFIX}quantized.")
        self._new_weights: list[tuple[ir.Graph, ir.Value]] = []

    def register_weights(self) -> None:
        """Once the spill has given them their contents."""
        for graph, value in self._new_weights:
            graph.register_initializer(value)

    def matrix(self, matrix: Matrix, form: Format, pieces: Iterable[Packed]) -> None:
        rows, depth = matrix.shape
        blocks = form.blocks(depth)
        levels_shape = (rows, blocks, form.block_bytes) if matrix.matmuls else (rows, blocks * form.block_bytes)
        weight = self._weight(matrix.stored.value, matrix.stored.dtype, pieces, levels_shape, (rows, blocks))
        for node in matrix.matmuls:
            result = self._writer.matmul_nbits(node, weight, k=depth, n=rows, bits=form.bits, block_size=form.block)
            self._writer.replace(node, result)
        for node in matrix.gathers:
            self._writer.replace(node, self._gather(node, matrix, weight, form))

    def experts(self, experts: Experts, form: Format, layers: Sequence[Iterable[Packed]]) -> ir.Node:
        node = experts.node
        geometry = experts.geometry
        inputs: dict[int | None, ir.Value | None] = dict(enumerate(node.inputs[:2]))
        for layer, pieces in enumerate(layers):
            slots = moe.QUANTIZED_LAYER_SLOTS[layer]
            weight = self._expert_weight(experts, layer, form, pieces)
            inputs |= zip((slots.weight, slots.scales, slots.zero_points), weight, strict=True)
            inputs[slots.bias] = experts.bias(layer)
        if not geometry.normalizes:  # without this input, onnxruntime's CPU kernel normalizes whatever it is told
            inputs[moe.ROUTER_WEIGHTS] = self._writer.op("Softmax", input_of(node, moe.SCORES), axis=1)
        attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
        attributes |= {"expert_weight_bits": form.bits, "weights_prepacked": 0}
        if experts.block(form):
            attributes["block_size"] = form.block
        new = self._writer.successor(node, moe.QUANTIZED_OP_TYPE, by_slot(inputs), **attributes)
        self._writer.replace(node, new.outputs[0])
        return new

    def _expert_weight(self, experts: Experts, layer: int, form: Format, pieces: Iterable[Packed]) -> _Weight:
        geometry = experts.geometry
        depth = experts.depths[layer]
        rows = (geometry.experts, geometry.hidden_size if layer else geometry.parts * geometry.width)
        row_bytes = depth * form.bits // 8
        source = experts.weight(layer)
        if experts.block(form):
            return self._weight(source, geometry.dtype, pieces, (*rows, row_bytes), (*rows, form.blocks(depth)))
        by_row = (_one_block_a_row(piece, row_bytes, form.bits) for piece in pieces)
        return self._weight(source, geometry.dtype, by_row, (*rows, row_bytes), rows)

    def _weight(
        self,
        source: ir.Value,
        dtype: ir.DataType,
        pieces: Iterable[Packed],
        levels_shape: tuple[int, ...],
        scales_shape: tuple[int, ...],
    ) -> _Weight:
        """The levels are streamed, and the rest is small enough to wait until they are written."""
        scales = []
        zero_points = []

        def levels() -> Iterable[np.ndarray]:
            for piece in pieces:
                scales.append(piece.scales)
                if piece.zero_points is not None:
                    zero_points.append(piece.zero_points)
                yield piece.levels

        def add(kind: str, shape: tuple[int, ...], dtype: ir.DataType, arrays: Iterable[np.ndarray]) -> ir.Value:
            assert source.graph is not None
            value = self._spill.add(self._writer.name(f"{source.name}.{kind}"), shape, dtype, arrays)
            self._new_weights.append((source.graph, value))
            return value

        weight = _Weight(add("levels", levels_shape, _BYTE, levels()), add("scales", scales_shape, dtype, scales))
        if not zero_points:
            return weight
        zero_points_shape = (*scales_shape[:-1], zero_points[0].shape[-1])
        return weight._replace(zero_points=add("zero_points", zero_points_shape, _BYTE, zero_points))

    def _gather(self, node: ir.Node, matrix: Matrix, weight: _Weight, form: Format) -> ir.Value:
        rows, depth = matrix.shape
        levels = weight.levels
        if matrix.matmuls:  # the two ops want the same bytes in different shapes
            levels = self._writer.op("Reshape", levels, self._writer.constant(np.array([rows, -1], np.int64)))
        attributes = {"bits": form.bits, "block_size": form.block, "gather_axis": 0, "quantize_axis": 1}
        result = self._writer.successor(
            node, "GatherBlockQuantized", [levels, node.inputs[1], *weight[1:]], **attributes
        )
        if depth % form.block == 0:
            return result.outputs[0]
        bounds = [self._writer.constant(np.array([each], np.int64)) for each in (0, depth, -1)]
        return self._writer.op("Slice", result.outputs[0], *bounds)


def _one_block_a_row(piece: Packed, row_bytes: int, bits: int) -> Packed:
    """A whole expert without the padding of its blocks. QMoE then packs the zero points of neighbouring rows."""
    zero_points = None if piece.zero_points is None else pack_fields(piece.zero_points[:, 0], bits)
    return Packed(piece.levels[:, 0, :row_bytes], piece.scales, zero_points)
