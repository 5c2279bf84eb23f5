"""The shapes that only this proof knows: those of routed tokens, and those inside a body."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from runtime.graph.expr import Shape
from runtime.graph.facts import Fact, Facts
from runtime.graph.inference import Analysis
from runtime.graph.walk import operands


class Shapes:
    """`analysis` lies over the compiler's own, which it leaves as it is."""

    def __init__(self, shared: Analysis) -> None:
        self._shared = shared
        self._revised: set[ir.Value] = set()
        self.analysis = replace(shared, facts=cast(Facts, ChainMap({}, shared.facts)))

    def revise(
        self, value: ir.Value, dtype: ir.DataType | None, shape: Shape, contents: np.ndarray | None = None
    ) -> None:
        self.analysis.facts[value] = Fact(dtype, shape, contents)
        self._revised.add(value)

    def update(self, node: ir.Node) -> None:
        """Infer a node's facts if it has none, or if those of an operand have changed."""
        facts = self.analysis.facts
        if node.outputs[0] in facts and self._revised.isdisjoint(operands(node)):
            return
        self.analysis.dims = self._shared.dims.fork()  # what this node equates must not reach the next
        self.analysis.add(node)
        for value in node.outputs:
            if value in facts and not is_same(facts[value], self._shared.facts.get(value)):
                self._revised.add(value)


def is_same(fact: Fact, other: Fact | None) -> bool:
    return other is not None and fact.shape == other.shape and fact.contents is None and other.contents is None
