"""Where a proof about a selection starts: at scores, of which it takes only that they are finite and small."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.builder import attribute_key
from passes.probing import Prober
from passes.proof.elements import MAX_ACTIVATION
from runtime.graph.defaults import constant_tensor
from runtime.graph.facts import MICROSOFT, op_name
from runtime.graph.walk import cone, operands

_MATMULS = ("MatMul", "Gemm", "Einsum", "MatMulNBits", "Conv", "Softmax", "Attention", "Scan", "Loop")
# These keep scores finite. A `Where` or a `Log` may put in the very infinities on which a selection relies.
_KEEP_FINITE = (
    *("Abs", "Add", "Cast", "Clip", "Concat", "Elu", "Erf", "Gather", "Gelu", "LeakyRelu", "Max", "Min", "Mul", "Neg"),
    *("Relu", "Sigmoid", "Softplus", "Sub", "Sum", "Swish", "Tanh", "AveragePool", "MaxPool"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceLogSumExp"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
)
_MAX_WEIGHTS = 1 << 20  # elements of a constant that is searched for a fill


def mixes(node: ir.Node) -> bool:
    """Whether a node is a matmul, or holds one."""
    return node.op_type in _MATMULS or (node.domain == MICROSOFT and "Rotary" not in node.op_type)


@dataclass(frozen=True)
class Region:
    """The `nodes` between some tensors and their `scores`. Layers whose `structure` is equal share their proofs."""

    nodes: list[ir.Node]
    scores: list[ir.Value]
    inputs: list[ir.Value]  # those of the graph whose contents it reads
    structure: Hashable


class Scores:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._facts = prober.analysis.facts
        self._is_score: dict[ir.Value, bool] = {}

    def region(self, outputs: Sequence[ir.Value]) -> Region:
        for node in cone(outputs, self._is_score)[0]:
            self._is_score.update({value: self._makes_score(node, value) for value in node.outputs})
        starts = self._starts(outputs)
        nodes, sources = cone(outputs, starts)
        scores = [value for value in sources if self._is_score.get(value)]
        values = [*sources, *(value for node in nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        steps = [
            (op_name(node), attribute_key(node.attributes.values()), *map(numbers.get, node.inputs))  # type: ignore[arg-type]
            for node in nodes
        ]
        structure = (tuple(map(self._source_key, sources)), tuple(steps), tuple(map(numbers.get, outputs)))
        return Region(nodes, scores, [value for value in sources if value.is_graph_input()], structure)

    def _starts(self, outputs: Sequence[ir.Value]) -> set[ir.Value]:
        """The nearest scores and lengths. Views of a score are read through, so that they stay equal to it."""
        starts = set()
        seen = set(outputs)
        pending = list(seen)
        while pending:
            value = pending.pop()
            fact = self._facts[value]
            node = value.producer()
            if node is None or fact.contents is not None or (self._is_score.get(value) and fact.view is None):
                starts.add(value)
                continue
            pending += set(operands(node)) - seen
            seen.update(operands(node))
        return starts

    def _source_key(self, value: ir.Value) -> Hashable:
        fact = self._facts[value]
        if self._is_score.get(value):
            return fact.dtype, fact.shape
        if value.producer() is None or fact.contents is None:
            return value
        return fact.dtype, fact.shape, tuple(fact.contents.flat)

    def _makes_score(self, node: ir.Node, value: ir.Value) -> bool:
        if not self._is_float(value):
            return False
        if mixes(node):
            return self._prober.is_activation(value) or not any(each.is_initializer() for each in operands(node))
        floats = [each for each in operands(node) if self._is_float(each)]
        if op_name(node) == "Div":
            divisor = self._facts[floats.pop()].constant
            if divisor is None or not (np.abs(divisor) >= 1 / MAX_ACTIVATION).all():
                return False
        elif op_name(node) not in _KEEP_FINITE and self._facts[value].view is None:
            return False
        others = [each for each in floats if not self._is_score.get(each)]
        return len(others) < len(floats) and all(map(_is_small_constant, others))

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts[value].dtype
        return dtype is not None and dtype.is_floating_point()


def _is_small_constant(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    if tensor is None or tensor.size > _MAX_WEIGHTS:
        return False
    return bool((np.abs(tensor.numpy().astype(np.float64)) <= MAX_ACTIVATION).all())
