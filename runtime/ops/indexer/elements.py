"""Which elements of its operands a node reads for one element of its result."""

from __future__ import annotations

import onnx_ir as ir

from runtime.graph.expr import Dim
from runtime.graph.facts import Fact, Index, Op, op_name
from runtime.graph.inference import Analysis
from runtime.graph.op_table import ELEMENTWISE, REDUCTIONS
from runtime.graph.views import broadcast_index

POINTWISE = frozenset({*ELEMENTWISE, "Cast", "Clip"})


def input_of(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None
    return value


def made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and op_name(node) == op_type else None


def readers(value: ir.Value) -> set[ir.Node | None]:
    """The nodes that read its contents, and None if it is an output of its graph."""
    found: set[ir.Node | None] = {node for node in value.consumers() if op_name(node) not in ("Shape", "Size")}
    return found | {None} if value.is_graph_output() else found


def fill_of(analysis: Analysis, value: ir.Value | None) -> Dim | float | None:
    """The one number, perhaps symbolic, that all elements of a value are known to be."""
    contents = None if value is None else analysis.facts[value].contents
    if contents is None or contents.size == 0 or not (contents == contents.flat[0]).all():
        return None
    fill: Dim | float = contents.item(0)
    return fill


def summed_extent(op: Op) -> Dim:
    """Of the axis over which a MatMul, or a reduction of one axis, runs."""
    return op.shape()[-1 if op.node.op_type == "MatMul" else op.reduced_axes()[0]]


def operand_index(op: Op, result: Fact, slot: int, at: Index, summed: Dim = 0) -> Index:
    """For a view, a pointwise op, a MatMul of matrices, or a reduction of one axis. `summed` counts their terms."""
    assert result.shape is not None
    if result.view is not None:
        return result.view(at)
    if op.node.op_type in REDUCTIONS:
        (axis,) = op.reduced_axes()
        return (*at[:axis], summed, *at[axis + bool(op.attr("keepdims", 1)) :])
    if op.node.op_type == "MatMul":
        batch = broadcast_index(at[:-2], result.shape[:-2], op.shape(slot)[:-2])
        return (*batch, summed, at[-1]) if slot else (*batch, at[-2], summed)
    return broadcast_index(at, result.shape, op.shape(slot))
