"""Fold the ops on constants that have no rule for their contents, by running them on onnxruntime."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from passes.builder import array_key, attribute_key, is_random
from runtime.graph import expr
from runtime.graph.facts import FOLD_LIMIT, Fact, Op, tidy
from runtime.graph.walk import subgraphs
from runtime.ops.host import HostError, HostRegion

# The size of their results depends on the contents, and is at most a small multiple of the input's.
_FILTERS = ("NonZero", "Unique", "Compress", "NonMaxSuppression")


class ConstantFolder:
    """Each distinct computation runs once, however many layers and analyses meet it."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._results: dict[Hashable, list[np.ndarray] | None] = {}

    def __call__(self, op: Op, facts: list[Fact]) -> list[Fact]:
        """`facts` of the node's outputs, with their contents if those are constant and small."""
        node = op.node
        if any(fact is not None and fact.constant is None for fact in op.inputs):
            return facts
        outputs = {value: fact for value, fact in zip(node.outputs, facts, strict=False) if value.name}
        if all(fact.contents is not None for fact in outputs.values()) or not _is_foldable(
            node, list(outputs.values())
        ):
            return facts
        operands = tuple(fact and fact.constant is not None and array_key(fact.constant) for fact in op.inputs)
        named = tuple(bool(value.name) for value in node.outputs)
        key = (node.op_type, attribute_key(node.attributes.values()), operands, named)
        if key not in self._results:
            self._results[key] = self._run(op, list(outputs))
        arrays = self._results[key]
        if arrays is None:
            return facts
        folded = {
            value: Fact(fact.dtype, array.shape, tidy(array, fact.dtype))
            for (value, fact), array in zip(outputs.items(), arrays, strict=True)
            if fact.dtype is not None
        }
        return [folded.get(value, fact) for value, fact in zip(node.outputs, facts, strict=False)]

    def _run(self, op: Op, outputs: list[ir.Value]) -> list[np.ndarray] | None:
        """None if onnxruntime has no kernel for the node or rejects its inputs, or if a result is too large."""
        given = {value: fact for value, fact in zip(op.node.inputs, op.inputs, strict=True) if value and fact}
        try:
            region = HostRegion(self._model, {value: fact.dtype for value, fact in given.items()}, outputs)
            arrays = region.run({value: np.asarray(fact.constant) for value, fact in given.items()})
        except HostError:
            return None
        are_small = all(isinstance(array, np.ndarray) and array.size <= FOLD_LIMIT for array in arrays)
        return arrays if are_small else None


def _is_foldable(node: ir.Node, results: list[Fact]) -> bool:
    if node.domain or not node.inputs or is_random(node) or subgraphs(node):
        return False
    if any(fact.dtype is None or fact.dtype.is_string() or fact.dtype.bitwidth < 8 for fact in results):
        return False
    if node.op_type == "DequantizeLinear" and len(results[0].shape or ()) > 1:  # a quantized weight stays quantized
        return False
    return node.op_type in _FILTERS or all(map(_is_small, results))


def _is_small(fact: Fact) -> bool:
    size = None if fact.shape is None else expr.product(fact.shape)
    return isinstance(size, int) and size <= FOLD_LIMIT
