"""The nodes that compute a recurrence's results from its operands, with those in the bodies of control flow."""

from __future__ import annotations

import hashlib
from collections import ChainMap, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from passes.builder import attribute_key
from passes.log import Miss
from passes.recurrence.core import STAYS
from runtime.graph.defaults import constant_tensor
from runtime.graph.facts import Fact, Op, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.walk import subgraphs

Branches: TypeAlias = Mapping[ir.Node, bool]  # the way that each If is taken to go


def named(node: ir.Node) -> str:
    return f"{node.op_type} node {node.name or node.outputs[0].name!r}"


def unproved(node: ir.Node, why: str) -> Miss:
    return Miss(f"it is not proved to be a delta rule: {named(node)} {why}", STAYS)


def branch_of(node: ir.Node, condition: bool) -> ir.Graph:
    return node.attributes["then_branch" if condition else "else_branch"].as_graph()


class Excerpt:
    """It starts from `operands`, from constants, and from values whose contents shape inference knows."""

    def __init__(self, analysis: Analysis, operands: Collection[ir.Value], results: Sequence[ir.Value]) -> None:
        self.graph = analysis.model.graph
        self.operands = operands
        self.results = results
        self.facts: ChainMap[ir.Value, Fact] = ChainMap({}, analysis.facts)
        self.nodes: list[ir.Node] = []  # each after those that it needs
        self._analyses: dict[ir.Graph | None, Analysis] = {self.graph: analysis}
        self._by_graph: dict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
        self._collect()

    def nodes_of(self, graph: ir.Graph) -> list[ir.Node]:
        return self._by_graph[graph]

    def analysis_of(self, node: ir.Node) -> Analysis:
        return self._analyses[node.graph]

    def op(self, node: ir.Node) -> Op:
        return self.analysis_of(node).op(node)

    def known_condition(self, node: ir.Node) -> bool | None:
        condition = self.op(node).fact(0).constant
        return None if condition is None else bool(condition.all())

    def structure(self) -> Hashable:
        """Equal for excerpts that compute the same function in the same way."""
        numbers: dict[ir.Value, int] = {}

        def key(value: ir.Value | None) -> Hashable:
            if value is None or not value.name:
                return None
            if value in numbers:
                return numbers[value]
            numbers[value] = len(numbers)
            return self._description(value)

        def node_key(node: ir.Node) -> Hashable:
            plain = [each for each in node.attributes.values() if each.type != ir.AttributeType.GRAPH]
            bodies = [(*body.inputs, *body.outputs) for body in self._bodies(node)]
            values = [node.inputs, node.outputs, *bodies]
            return op_name(node), attribute_key(plain), tuple(tuple(map(key, each)) for each in values)

        return tuple(map(key, self.operands)), tuple(map(node_key, self.nodes)), tuple(map(key, self.results))

    def _description(self, value: ir.Value) -> Hashable:
        fact = self.facts[value]
        contents = fact.contents
        if contents is None and (tensor := constant_tensor(value)) is not None and value not in self.operands:
            contents = tensor.numpy()
        if contents is None:
            return fact.dtype, fact.shape
        if contents.dtype == object:
            return fact.dtype, fact.shape, tuple(contents.flat)
        return fact.dtype, fact.shape, hashlib.sha256(np.ascontiguousarray(contents).tobytes()).digest()

    def _collect(self) -> None:
        seen: set[ir.Node] = set()
        pending: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(self.results))]
        while pending:
            node, unvisited = pending[-1]
            value = next(unvisited, None)
            if value is None:
                pending.pop()
                if node is not None:
                    self.nodes.append(node)
                    self._by_graph[node.graph].append(node)
                continue
            producer = value.producer()
            if producer is None or producer in seen or value in self.operands:
                continue
            if self.facts[value].contents is None:
                seen.add(producer)
                pending.append((producer, iter(self._needs(producer))))

    def _needs(self, node: ir.Node) -> list[ir.Value]:
        """An If does not need its condition, because the proof takes both of its branches."""
        needs = [] if op_name(node) == "If" else [value for value in node.inputs if value is not None and value.name]
        if not subgraphs(node):
            return needs
        try:
            analyses = self.analysis_of(node).of_bodies(node)
        except Unknown:
            raise unproved(node, "has a body whose shapes are not known") from None
        for body, analysis in analyses.items():
            self._analyses[body] = analysis
            defined = [*body.inputs, *body.initializers.values(), *(value for each in body for value in each.outputs)]
            self.facts.update({value: analysis.facts[value] for value in defined if value in analysis.facts})
        return needs + [value for body in self._bodies(node) for value in body.outputs]

    def _bodies(self, node: ir.Node) -> list[ir.Graph]:
        """Those that can run."""
        if op_name(node) != "If":
            return subgraphs(node)
        known = self.known_condition(node)
        return [branch_of(node, condition) for condition in (True, False) if known in (None, condition)]
