"""Walking a graph's dataflow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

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
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        read = [*(value for inner in graph for value in operands(inner)), *graph.outputs]
        found.extend(dict.fromkeys(value for value in read if value not in own))
    return found


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def used_output(node: ir.Node, slot: int) -> ir.Value | None:
    return node.outputs[slot] if slot < len(node.outputs) and is_used(node.outputs[slot]) else None


def cone(outputs: Iterable[ir.Value], boundary: Collection[ir.Value] = ()) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that compute `outputs` from `boundary`, in an order that runs, and the values that they start from."""
    nodes: dict[ir.Node, None] = {}
    sources: dict[ir.Value, None] = {}
    pending: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(outputs))]
    while pending:
        node, rest = pending[-1]
        value = next(rest, None)
        if value is None:
            pending.pop()
            if node is not None:
                nodes[node] = None
        elif (producer := value.producer()) is None or value in boundary:
            sources[value] = None
        elif producer not in nodes:
            pending.append((producer, iter(operands(producer))))
    return list(nodes), list(sources)


def ancestors(value: ir.Value, follow: Callable[[ir.Value], Iterable[ir.Value]]) -> Iterator[ir.Value]:
    """`value` and what `follow` leads to, nearest first."""
    seen, queue = {value}, [value]
    for current in queue:
        yield current
        for other in follow(current):
            if other not in seen:
                seen.add(other)
                queue.append(other)
