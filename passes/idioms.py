"""Applying onnxscript rewrite rules through the builder, so that every new value has its facts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir
from onnxscript.rewriter import RewriteRule

from passes.builder import Builder, detach
from runtime.graph.facts import Unknown
from runtime.graph.walk import is_used


@dataclass(frozen=True)
class Match:
    """A rule that applies. Its replacement is in the graph, and nothing reads it yet."""

    rule: RewriteRule
    bindings: Mapping[str, ir.Value]  # by the names of the pattern's variables
    old: ir.Value
    new: ir.Node


def first_match(build: Builder, rules: Iterable[RewriteRule], root: ir.Node) -> Match | None:
    """The first rule whose pattern ends in `root`. Each rule's replacement is one node."""
    for rule in rules:
        try:
            found = rule.try_rewrite(build.analysis.model, build.graph, root)
        except Unknown:  # its condition needs a shape that is not known
            continue
        if found is not None:
            (draft,) = found.new_nodes
            attributes = {name: attribute.value for name, attribute in draft.attributes.items()}
            new = build.node(draft.op_type, draft.inputs, domain=draft.domain, **attributes)
            detach(draft)
            return Match(rule, found.match.bindings, root.outputs[0], new)
    return None


def remove_unused(graph: ir.Graph, value: ir.Value) -> None:
    """Remove what only served `value`, if nothing reads it. Dead readers would keep the next rule from matching."""
    pending = [value.producer()]
    while pending:
        node = pending.pop()
        if node is not None and node.graph is graph and not any(map(is_used, node.outputs)):
            pending += node.predecessors()
            detach(node)
            graph.remove(node)
