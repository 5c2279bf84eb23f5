"""The body of a Scan, a Loop or an If as a graph that can be planned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED, Dims
from runtime.graph.facts import Fact, Facts
from runtime.graph.inference import Analysis, initializer_facts
from runtime.plan.ir.graph import Graph

COUNTER = "#"  # starts the name of a symbol that counts iterations


def counter_fact(value: ir.Value, shape: tuple[int, ...] = ()) -> Fact:
    """An iteration number is a symbol, so that indices and slices made from it are shape arithmetic."""
    return Fact(ir.DataType.INT64, shape, np.full(shape, expr.symbol(f"{COUNTER}{value.name}"), object))


def infer(outer: Graph, body: ir.Graph, given: Mapping[ir.Value, Fact]) -> Analysis:
    """The facts inside `body`, from those of its inputs and of the scopes around it."""
    analysis = Analysis(
        outer.model, {**outer.analysis.facts, **initializer_facts(body), **given}, Dims(), outer.analysis.rules
    )
    for node in body:
        analysis.add(node)
    return analysis


def body_graph(outer: Graph, body: ir.Graph, given: Facts, carried: Sequence[tuple[ir.Value, ir.Value]] = ()) -> Graph:
    """`given` describes the first iteration. `carried` pairs each input with the output that it takes next."""
    while True:
        analysis = infer(outer, body, given)
        wider = {value: _either(value, given[value], analysis.facts[result]) for value, result in carried}
        if all(fact.shape == given[value].shape for value, fact in wider.items()):
            return outer.subgraph(body, analysis)
        given = given | wider


def _either(value: ir.Value, first: Fact, later: Fact) -> Fact:
    """What holds of a carried value both in the first iteration and later."""
    if first.shape is None or later.shape is None or len(first.shape) != len(later.shape):
        return Fact(first.dtype, None)
    shape = []
    for axis, (before, after) in enumerate(zip(first.shape, later.shape, strict=True)):
        shape.append(before if before == after else expr.symbol(f"{UNRESOLVED}{value.name}[{axis}]"))
    return Fact(first.dtype, tuple(shape))


def gather_inputs(body: ir.Graph, scanned: Sequence[tuple[ir.Value, int, ir.Value]]) -> None:
    """Make the body take its last inputs itself, each from an outer value, along an axis, at an index."""
    nodes = []
    for value, (whole, axis, index) in zip(body.inputs[-len(scanned) :], scanned, strict=True):
        node = ir.node("Gather", [whole, index], {"axis": axis}, name=f"{value.name}/Gather")
        node.outputs[0].name = f"{value.name}/element"
        value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        nodes.append(node)
    if len(body):
        body.insert_before(body[0], nodes)
    else:
        body.extend(nodes)
