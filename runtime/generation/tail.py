"""The end of a model, which treats each position alone. Generation needs it only at the last position."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.facts import MICROSOFT, op_name
from runtime.graph.op_table import elementwise_row
from runtime.graph.walk import operands
from runtime.plan.ir.graph import Graph

_NORMS = (
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    f"{MICROSOFT}.SkipLayerNormalization",
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
)


def tail_of(graph: Graph, logits: ir.Value, state: set[ir.Value]) -> list[ir.Node]:
    """Such nodes, in order, that lead to the logits, touch no `state`, and whose results no other node reads."""
    at_last = {logits}
    at_every = set(state)
    tail = list[ir.Node]()
    for node in reversed(graph.nodes):
        only_last = at_every.isdisjoint(node.outputs) and not at_last.isdisjoint(node.outputs)
        if only_last and state.isdisjoint(operands(node)) and _by_position(graph, node):
            tail.append(node)
            at_last.update(operands(node))
        else:
            at_every.update(operands(node))
    return tail[::-1]


def _by_position(graph: Graph, node: ir.Node) -> bool:
    """Whether a node on `[batch, position, channel]` computes each position from that position, and in the same way."""
    name = op_name(node)
    constants = [value for value in operands(node) if graph.is_constant(value)]
    shapes = [graph.constant_fact(value).shape or () for value in constants]
    if name in ("MatMul", f"{MICROSOFT}.MatMulNBits"):
        return operands(node)[1:] == constants and (name != "MatMul" or len(shapes[0]) == 2)
    if any(len(shape) > 1 and shape[-2] != 1 for shape in shapes):
        return False
    if name in _NORMS or name == "Split":
        return node.attributes.get_int("axis", 0 if name == "Split" else -1) in (-1, 2)
    return name in ("Cast", "Identity", "Clip") or elementwise_row(name, lambda _: None) is not None
