"""A model that is one `If` on an input, such as a merged decoder, runs the chosen branch as if that were the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import onnx_ir as ir

from runtime.graph.facts import op_name
from runtime.plan.body import body_graph
from runtime.plan.ir.graph import Graph
from runtime.session.fed_back import Pairs
from runtime.session.workspace import Values


@dataclass(eq=False)
class Branch:
    graph: Graph
    outputs: dict[ir.Value, ir.Value]  # for each of the model's, the one of `graph` that gives it
    _last: tuple[list[object], Pairs] = field(default_factory=lambda: ([], ()))  # as a loop feeds back the same

    def pairs(self, feeds: Values) -> Pairs:
        """The inputs that are fed what this model gave as outputs. `feeds` has every input, in order."""
        origins: list[Any] = list(map(getattr, feeds.values(), repeat("origin"), repeat(None)))
        if origins != self._last[0]:
            fed = zip(feeds, origins, strict=True)
            self._last = (origins, tuple((value, self.outputs[each]) for value, each in fed if each in self.outputs))
        return self._last[1]


def condition_of(graph: Graph) -> ir.Value | None:
    """The input that chooses, if the graph is nothing but a sound `If` on it."""
    if len(graph.nodes) != 1 or op_name(graph.nodes[0]) != "If":
        return None
    (node,) = graph.nodes
    for name in ("then_branch", "else_branch"):
        attribute = node.attributes.get(name)
        if attribute is None or attribute.type != ir.AttributeType.GRAPH:
            return None
        if attribute.as_graph().inputs or len(attribute.as_graph().outputs) != len(node.outputs):
            return None
    gives_all_outputs = all(value.producer() is node for value in graph.outputs)
    if not gives_all_outputs or len(node.inputs) != 1 or node.inputs[0] not in graph.model.graph.inputs:
        return None
    return node.inputs[0]


def branch_of(graph: Graph, choice: bool | None) -> Branch:
    """With no choice, it is the whole graph."""
    if choice is None:
        return Branch(graph, {value: value for value in graph.outputs})
    (node,) = graph.nodes
    subgraph = node.attributes["then_branch" if choice else "else_branch"].as_graph()
    return Branch(body_graph(graph, subgraph, {}), dict(zip(node.outputs, subgraph.outputs, strict=True)))
