"""A model as the planner reads it: nodes in order, with the work on weights alone already done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import Fact, op_name
from runtime.graph.folding import fold
from runtime.graph.inference import Analysis
from runtime.graph.loading import literal
from runtime.graph.quantized import restated
from runtime.graph.views import RESHAPES
from runtime.graph.walk import cone, operands
from runtime.ops.indexer import Indexers, find_indexers
from runtime.ops.shape_rules import analyse


class Body(NamedTuple):
    graph: ir.Graph
    analysis: Analysis
    arrays: dict[ir.Value, np.ndarray]  # these two are shared with the graph around it, so a weight is uploaded once
    derived: dict[tuple[ir.Value, object], np.ndarray]


class Graph:
    """The model's main graph, or the body of a Scan, a Loop or an If."""

    def __init__(self, model: ir.Model, body: Body | None = None) -> None:
        graph = body.graph if body else model.graph
        self.model = model
        self.analysis = body.analysis if body else analyse(model)
        self.outputs = list(graph.outputs)
        self.opset = model.opset_imports.get("", 0)
        self._arrays: dict[ir.Value, np.ndarray] = body.arrays if body else {}
        self._derived: dict[tuple[ir.Value, object], np.ndarray] = body.derived if body else {}
        live = set(cone(self.outputs)[0])
        self.nodes = [node for node in graph if node in live and not self._fold(node)]
        read = (value for node in self.nodes if node.op_type not in ("Shape", "Size") for value in operands(node))
        self.uses = Counter([*read, *self.outputs])

    @cached_property
    def indexers(self) -> Indexers:
        return find_indexers(self.analysis, self.nodes)

    @classmethod
    def to_run(cls, model: ir.Model, *, on_device: bool) -> Graph:
        return cls(restated(model) if on_device else model)

    def subgraph(self, graph: ir.Graph, analysis: Analysis) -> Graph:
        """The body of one of this graph's nodes, given the facts inside it."""
        return Graph(self.model, Body(graph, analysis, self._arrays, self._derived))

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        """The contents of a constant. It is the same array on every call, and a view of the file where it can be."""
        if value is not None and value not in self._arrays and value.is_initializer() and value.const_value is not None:
            self._arrays[value] = value.const_value.numpy()
        return None if value is None else self._arrays.get(value)

    def derived(self, value: ir.Value, layout: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A constant in another layout. It too is the same array on every call, so all plans share one upload."""
        if (value, layout) not in self._derived:
            array = self.array(value)
            assert array is not None
            self._derived[value, layout] = layout(array)
        return self._derived[value, layout]

    def is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value in self._arrays

    def constant_fact(self, value: ir.Value) -> Fact:
        fact = self.analysis.facts[value]
        return Fact(fact.dtype, fact.shape, fact.contents)

    def _fold(self, node: ir.Node) -> bool:
        """Compute a node now if it reads only constants, and say whether that was possible."""
        if op_name(node) == "Constant" and (tensor := literal(node)) is not None:
            self._arrays[node.outputs[0]] = tensor.numpy()
            return True
        if not operands(node) or not all(map(self.is_constant, operands(node))):
            return False
        facts = [self.analysis.facts[value] for value in node.outputs]
        arrays = [fact.constant if fact.constant is not None else self._on_weights(node, fact) for fact in facts]
        if any(array is None for array in arrays):
            return False
        self._arrays.update(zip(node.outputs, arrays, strict=True))  # type: ignore[arg-type]
        return True

    def _on_weights(self, node: ir.Node, fact: Fact) -> np.ndarray | None:
        """The result of a cheap op on weights that are too large for constant folding."""
        name = op_name(node)
        source = self.array(node.inputs[0])
        if source is None or fact.dtype is None or fact.shape is None:
            return None
        if name in RESHAPES:
            return source.reshape(fact.shape)  # type: ignore[arg-type]
        if name == "Transpose":
            return source.transpose(self.analysis.op(node).attr("perm"))
        if name in ("Slice", "Split") and fact.view is not None:
            first, second = (fact.view((position,) * source.ndim) for position in (0, 1))
            steps = tuple(slice(a, None, b - a) for a, b in zip(first, second, strict=True))
            return source[steps][tuple(map(slice, fact.shape))]
        if name == "Cast" and fact.dtype.is_floating_point():
            return source.astype(fact.dtype.numpy())
        if name in ("Add", "Sub", "Mul", "Div"):
            arrays = [array for value in node.inputs if (array := self.array(value)) is not None]
            return np.asarray(fold(name, arrays, self.analysis.dims)).astype(fact.dtype.numpy())
        return None
