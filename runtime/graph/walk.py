"""Walking a graph's dataflow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.is_ref():  # in a function's body, where the caller supplies it
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            found.extend(attribute.value)
    return found


def operands(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs read."""
    found = [value for value in node.inputs if value is not None and value.name]
    for graph in subgraphs(node):
        found += _captured(graph)
    return found


def _captured(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph reads and does not define, each once."""
    defined = {*graph.inputs, *graph.initializers.values()}
    read: list[ir.Value] = []
    for node in graph:
        defined.update(node.outputs)
        read += operands(node)
    read.extend(graph.outputs)
    return [value for value in dict.fromkeys(read) if value not in defined]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def used_output(node: ir.Node, slot: int) -> ir.Value | None:
    return node.outputs[slot] if slot < len(node.outputs) and is_used(node.outputs[slot]) else None


class Cone(NamedTuple):
    nodes: list[ir.Node]  # in topological order
    sources: list[ir.Value]  # the values that they start from: on the boundary, or without a producer


def cone(outputs: Iterable[ir.Value], boundary: Collection[ir.Value] = ()) -> Cone:
    """The part of a graph that computes `outputs` from `boundary`."""
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    # A depth-first search. Each entry is a node and the operands that it has yet to visit.
    pending: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(outputs))]
    while pending:
        node, unvisited = pending[-1]
        value = next(unvisited, None)
        if value is None:
            pending.pop()
            if node is not None:
                nodes[node] = None
            continue
        producer = value.producer()
        if producer is None or value in boundary:
            sources[value] = None
        elif producer not in nodes:
            pending.append((producer, iter(operands(producer))))
    return Cone(list(nodes), list(sources))


def ancestors(value: ir.Value, follow: Callable[[ir.Value], Iterable[ir.Value]]) -> Iterator[ir.Value]:
    """`value` and what `follow` leads to, nearest first."""
    seen = {value}
    queue = [value]
    for current in queue:
        yield current
        for other in follow(current):
            if other not in seen:
                seen.add(other)
                queue.append(other)
