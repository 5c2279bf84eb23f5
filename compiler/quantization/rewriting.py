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
from passes.builder import PREFIX, by_slot, detach
from runtime.graph.facts import MICROSOFT
from runtime.ops import moe


class _Weight(NamedTuple):
    levels: ir.Value
    scales: ir.Value


class Rewriter:
    """A new node has the name of the old one, and so has its result."""

    def __init__(self, model: ir.Model, spill: Spill) -> None:
        self._spill = spill
        self._count = 0
        self._new_weights: list[tuple[ir.Graph, ir.Value]] = []
        self._written: list[ir.Node] = []  # for the node that is being replaced
        model.opset_imports.setdefault(MICROSOFT, 1)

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
            self._replace(node, self._matmul(node, matrix, weight, form))
        for node in matrix.gathers:
            self._replace(node, self._gather(node, matrix, weight, form))

    def experts(self, experts: Experts, form: Format, layers: Sequence[Iterable[Packed]]) -> ir.Node:
        node = experts.node
        geometry = experts.geometry
        inputs: dict[int | None, ir.Value | None] = dict(enumerate(node.inputs[:2]))
        for layer, pieces in enumerate(layers):
            slots = moe.QUANTIZED_LAYER_SLOTS[layer]
            inputs[slots.weight], inputs[slots.scales] = self._expert_weight(experts, layer, form, pieces)
            inputs[slots.bias] = experts.bias(layer)
        if not geometry.normalizes:  # without this input, onnxruntime's CPU kernel normalizes whatever it is told
            inputs[moe.ROUTER_WEIGHTS] = self._op("Softmax", input_of(node, moe.SCORES), axis=1)
        attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
        attributes |= {"expert_weight_bits": form.bits, "weights_prepacked": 0}
        if experts.has_blocks(form):
            attributes["block_size"] = form.block
        new = self._main(node, moe.QUANTIZED_OP_TYPE, by_slot(inputs), attributes)
        self._replace(node, new.outputs[0])
        return new

    def _expert_weight(self, experts: Experts, layer: int, form: Format, pieces: Iterable[Packed]) -> _Weight:
        geometry = experts.geometry
        depth = experts.depths[layer]
        rows = (geometry.experts, geometry.hidden_size if layer else geometry.parts * geometry.width)
        row_bytes = depth * form.bits // 8
        unpadded = (Packed(levels.reshape(len(levels), -1)[:, :row_bytes], scales) for levels, scales in pieces)
        scales_shape = (*rows, form.blocks(depth)) if experts.has_blocks(form) else rows
        return self._weight(experts.weight(layer), geometry.dtype, unpadded, (*rows, row_bytes), scales_shape)

    def _weight(
        self,
        source: ir.Value,
        dtype: ir.DataType,
        pieces: Iterable[Packed],
        levels_shape: tuple[int, ...],
        scales_shape: tuple[int, ...],
    ) -> _Weight:
        scales = []

        def levels() -> Iterable[np.ndarray]:
            for piece in pieces:
                scales.append(piece.scales)
                yield piece.levels

        weight = _Weight(
            self._spill.add(self._name(f"{source.name}.levels"), levels_shape, ir.DataType.UINT8, levels()),
            self._spill.add(self._name(f"{source.name}.scales"), scales_shape, dtype, scales),
        )
        assert source.graph is not None
        self._new_weights += [(source.graph, value) for value in weight]
        return weight

    def _matmul(self, node: ir.Node, matrix: Matrix, weight: _Weight, form: Format) -> ir.Value:
        rows, depth = matrix.shape
        dtype = matrix.stored.dtype.numpy()
        left = input_of(node, 0)
        if node.attributes.get_int("transA", 0):
            left = self._op("Transpose", left, perm=[1, 0])
        attributes = {"K": depth, "N": rows, "bits": form.bits, "block_size": form.block}
        result = self._main(node, "MatMulNBits", [left, *weight], attributes).outputs[0]
        alpha = node.attributes.get_float("alpha", 1.0)
        beta = node.attributes.get_float("beta", 1.0)
        if alpha != 1:
            result = self._op("Mul", result, self._constant(node, np.array(alpha, dtype)))
        bias = node.inputs[2] if len(node.inputs) > 2 and beta else None
        if bias is None:
            return result
        if beta != 1:
            bias = self._op("Mul", bias, self._constant(node, np.array(beta, dtype)))
        return self._op("Add", result, bias)

    def _gather(self, node: ir.Node, matrix: Matrix, weight: _Weight, form: Format) -> ir.Value:
        rows, depth = matrix.shape
        levels = weight.levels
        if matrix.matmuls:  # the two ops want the same bytes in different shapes
            levels = self._op("Reshape", levels, self._constant(node, np.array([rows, -1], np.int64)))
        attributes = {"bits": form.bits, "block_size": form.block, "gather_axis": 0, "quantize_axis": 1}
        result = self._main(node, "GatherBlockQuantized", [levels, node.inputs[1], weight.scales], attributes)
        if depth % form.block == 0:
            return result.outputs[0]
        bounds = [self._constant(node, np.array([each], np.int64)) for each in (0, depth, -1)]
        return self._op("Slice", result.outputs[0], *bounds)

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{PREFIX}quantized.{self._count}.{stem}"

    def _constant(self, reader: ir.Node, array: np.ndarray) -> ir.Value:
        name = self._name("constant")
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        assert reader.graph is not None
        self._new_weights.append((reader.graph, value))
        return value

    def _node(self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.Node:
        name = self._name(op_type)
        self._written.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=f"{name}.out")], name=name))
        return self._written[-1]

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes).outputs[0]

    def _main(self, old: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], attributes: Any) -> ir.Node:
        node = self._node(op_type, inputs, attributes)
        node.domain = MICROSOFT
        node.name = old.name
        node.metadata_props.update(old.metadata_props)
        return node

    def _replace(self, old: ir.Node, result: ir.Value) -> None:
        assert old.graph is not None
        ir.convenience.replace_nodes_and_values(old.graph, old, [old], self._written, old.outputs, [result])
        detach(old)
        self._written = []
