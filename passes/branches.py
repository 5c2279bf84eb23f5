"""Fuse the attention in the branches of a merged decoder, each as a model of its own.

Only a branch that reads nothing from outside but inputs and weights is taken: what is known of inputs then holds in it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from passes.attention.from_operator import OPERATORS
from passes.builder import PREFIX, tidy
from passes.context import Context
from passes.fusions import Attention, Norms
from passes.log import Record
from passes.padding.rows import Demand, merged
from passes.padding.stage import ContainPadding
from passes.stage import Stage
from runtime.graph.facts import op_name
from runtime.graph.loading import lift_constants
from runtime.graph.walk import operands, subgraphs
from runtime.ops.independence.dependence import describe


class DecoderBranches(Stage):
    def run(self) -> Iterator[Record]:
        context = self.context
        branches = _decoder_branches(context.build.graph)
        known = dict(context.leaks)
        changing: list[str] = []
        records: list[Record] = []
        for number, branch in enumerate(branches):
            records += self._fuse(branch, f"branch{number}", changing)
            context.answered.update(branch.all_nodes())
        if branches:
            context.invalidate()
        yield from records
        # The branches share their state, so a leak in one or after one counts for all.
        demands = [demand for anchor, demand in context.leaks.items() if demand != known.get(anchor)]
        demands += [Demand(reason, is_firm=True) for reason in _later_readers(context.model.graph, branches)]
        if not any(each["kind"] == "unpadded" for entry in records for each in entry.get("requires", ())):
            demands += [known[anchor]._replace(is_firm=True) for anchor in changing if anchor in known]
        if demands:
            strongest = max(demands, key=lambda demand: demand.is_firm)
            context.leaks = merged(context.leaks, dict.fromkeys(changing, strongest))

    def _fuse(self, branch: ir.Graph, label: str, changing: list[str]) -> Iterator[Record]:
        """`label` sets the names of the branch's new nodes apart from all others.

        The anchors whose nodes may change the rows of padding tokens are added to `changing`.
        """
        model = self.context.model
        alone, stand_ins = _extract(model, branch)
        inner = Context(alone, replace(self.context.options, roles={}, progress=False), self.context.leaks)
        if "norms" not in inner.options.skipped:
            Norms(inner)(alone)
        Attention(inner)(alone)
        ContainPadding(inner)(alone)
        self.context.leaks |= inner.leaks
        if not inner.options.assume_unpadded:
            changing += [rows.anchor for rows in inner.fused_rows if rows.changes]
        tidy(alone.graph)
        _put_back(alone.graph, branch, stand_ins, label)
        model.opset_imports.update(alone.opset_imports)
        for entry in inner.log:
            yield entry | {key: _labelled(entry[key], label) for key in ("node", "anchor") if key in entry}


def _decoder_branches(graph: ir.Graph) -> list[ir.Graph]:
    return [
        branch
        for node in graph
        if op_name(node) == "If"
        for branch in subgraphs(node)
        if any(op_name(inner) in ("Softmax", *OPERATORS) for inner in branch)
        and all(value.producer() is None for value in _outer_values(branch))
        and all(value.producer() in branch for value in branch.outputs)
    ]


def _later_readers(graph: ir.Graph, branches: list[ir.Graph]) -> Iterator[str]:
    """The proof of a branch ends at its outputs, so any node that computes with them counts as a leak."""
    results = {value for node in graph if any(each in branches for each in subgraphs(node)) for value in node.outputs}
    for node in graph:
        if results.isdisjoint(operands(node)):
            continue
        if op_name(node) in ("Cast", "Identity"):
            results.update(node.outputs)
        else:
            yield f"the proof cannot follow the rows of padding tokens out of a branch into {describe(node)}"


def _outer_values(branch: ir.Graph) -> list[ir.Value]:
    read = dict.fromkeys(value for node in branch for value in operands(node))
    return [value for value in read if value.graph is not branch]


def _extract(model: ir.Model, branch: ir.Graph) -> tuple[ir.Model, dict[ir.Value, ir.Value]]:
    """Move a branch's nodes into a new model. Also gives the outer value for each of its inputs and weights."""
    places = {value: place for place, value in enumerate(model.graph.inputs)}
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports))
    stand_ins = {}
    for value in sorted(_outer_values(branch), key=lambda value: places.get(value, -1)):
        stand_in = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
        stand_in.meta.update(value.meta)
        stand_ins[stand_in] = value
        if value.is_graph_input():
            graph.inputs.append(stand_in)
        else:
            graph.register_initializer(stand_in)
    _move(branch, graph, {value: stand_in for stand_in, value in stand_ins.items()})
    lift_constants(graph)
    return ir.Model(graph, ir_version=model.ir_version), stand_ins


def _put_back(graph: ir.Graph, branch: ir.Graph, stand_ins: dict[ir.Value, ir.Value], label: str) -> None:
    graph.inputs.clear()
    for stand_in in stand_ins:
        graph.initializers.pop(stand_in.name or "", None)
    results = [value for node in graph for value in node.outputs]
    for named in (*graph, *graph.initializers.values(), *results):
        named.name = _labelled(named.name, label)
    for value in results:
        if not value.is_graph_output():  # rewrites may have outdated what the exporter declared
            value.type = None
            value.shape = None
    _move(graph, branch, stand_ins)


def _labelled(name: str | None, label: str) -> str | None:
    if name and name.startswith(PREFIX):
        return f"{PREFIX}{label}.{name.removeprefix(PREFIX)}"
    return name


def _move(source: ir.Graph, target: ir.Graph, replacements: dict[ir.Value, ir.Value]) -> None:
    nodes = list(source)
    outputs = list(source.outputs)
    for node in source.all_nodes():
        for slot, value in enumerate(node.inputs):
            if value is not None and value in replacements:
                node.replace_input_with(slot, replacements[value])
    source.outputs.clear()
    source.remove(nodes)
    for name in list(source.initializers):
        target.register_initializer(source.initializers.pop(name))
    target.extend(nodes)
    target.outputs.extend(outputs)
