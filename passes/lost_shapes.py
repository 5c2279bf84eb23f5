"""Find where a shape was lost, so that a miss can name that node."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from passes.log import Miss
from runtime.graph.dims import is_resolved
from runtime.graph.inference import Analysis
from runtime.graph.walk import operands


def lost_shape(analysis: Analysis, values: Iterable[ir.Value]) -> Miss | None:
    """The obstacle, if the shape of one of `values` is not a function of the inputs' dimensions."""

    def first_unresolved(candidates: Iterable[ir.Value]) -> ir.Value | None:
        for value in candidates:
            fact = analysis.facts.get(value)  # a value inside a body has none
            if fact is not None and fact.items is None and not is_resolved(fact.shape):
                return value
        return None

    value = first_unresolved(values)
    if value is None:
        return None
    while (node := value.producer()) is not None:
        earlier = first_unresolved(operands(node))
        if earlier is None:
            reason = f"a shape is not known: it is first lost at {node.op_type} node {node.name!r}"
            return Miss(reason, "export so that this node's shape follows from the shapes of the inputs")
        value = earlier
    return Miss(f"a shape is not known: input {value.name!r} declares none", "export with the shapes of all inputs")
