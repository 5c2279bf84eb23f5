"""Replacing a node by others, in a graph that has not been analysed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import MICROSOFT


class Writer:
    """Collects new nodes until `replace` puts them in an old one's place. Their names start with `prefix`."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self._model = model
        self._prefix = prefix
        self._count = 0
        self._nodes: list[ir.Node] = []

    def name(self, stem: str) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}.{stem}"

    def constant(self, array: np.ndarray) -> ir.Value:
        name = self.name("constant")
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self._model.graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes).outputs[0]

    def successor(self, old: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Node:
        """A node of `com.microsoft` with the name and the metadata of `old`."""
        self._model.opset_imports.setdefault(MICROSOFT, 1)
        node = self._node(op_type, inputs, attributes)
        node.domain = MICROSOFT
        node.name = old.name
        node.metadata_props.update(old.metadata_props)
        return node

    def replace(self, old: ir.Node, result: ir.Value) -> None:
        """`result` takes the name of the old node's."""
        assert old.graph is not None
        ir.convenience.replace_nodes_and_values(old.graph, old, [old], self._nodes, old.outputs, [result])
        self._nodes = []

    def matmul_nbits(
        self, old: ir.Node, weight: Sequence[ir.Value | None], *, k: int, n: int, bits: int, block_size: int
    ) -> ir.Value:
        """What a MatMul or a Gemm computes, with these levels, scales and zero points as its right operand."""
        left = old.inputs[0]
        scales = weight[1]
        assert scales is not None and scales.dtype is not None
        dtype = scales.dtype.numpy()
        if old.attributes.get_int("transA", 0):
            left = self.op("Transpose", left, perm=[1, 0])
        node = self.successor(old, "MatMulNBits", [left, *weight], K=k, N=n, bits=bits, block_size=block_size)
        result = node.outputs[0]
        alpha = old.attributes.get_float("alpha", 1.0)
        beta = old.attributes.get_float("beta", 1.0)
        if alpha != 1:
            result = self.op("Mul", result, self.constant(np.array(alpha, dtype)))
        bias = old.inputs[2] if len(old.inputs) > 2 and beta else None
        if bias is None:
            return result
        if beta != 1:
            bias = self.op("Mul", bias, self.constant(np.array(beta, dtype)))
        return self.op("Add", result, bias)

    def _node(self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.Node:
        name = self.name(op_type)
        self._nodes.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=f"{name}.out")], name=name))
        return self._nodes[-1]
