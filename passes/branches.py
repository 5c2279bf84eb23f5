"""Fuse the attention in the branches of a merged decoder, each as a model of its own.

Only a branch that reads nothing from outside but inputs and weights is taken: what is known of inputs then holds in it.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from passes.attention.from_operator import OPERATORS
from passes.attention.fuse import AttentionFusion
from passes.builder import tidy
from passes.check import Checker
from passes.interface import describe
from passes.log import Record
from passes.normalise import normalise
from passes.norms import fuse_norms
from passes.probing import Prober
from runtime.graph.facts import op_name
from runtime.graph.loading import lift_constants
from runtime.graph.walk import operands, subgraphs

_PREFIX = "fusewright."


def decoder_branches(model: ir.Model) -> list[ir.Graph]:
    return [
        branch
        for node in model.graph
        if op_name(node) == "If"
        for branch in subgraphs(node)
        if any(op_name(inner) in ("Softmax", *OPERATORS) for inner in branch)
        and all(value.producer() is None for value in _outer_values(branch))
        and all(value.producer() in branch for value in branch.outputs)
    ]


def _outer_values(branch: ir.Graph) -> list[ir.Value]:
    read = dict.fromkeys(value for node in branch for value in operands(node))
    return [value for value in read if value.graph is not branch]


def fuse_branch(model: ir.Model, branch: ir.Graph, label: str, *, assume_unpadded: bool) -> Iterator[Record]:
    """`label` sets the names of the branch's new nodes apart from all others."""
    outer = sorted(_outer_values(branch), key=lambda v: model.graph.inputs.index(v) if v.is_graph_input() else -1)
    stand_ins = {ir.Value(name=v.name, type=v.type, shape=v.shape, const_value=v.const_value): v for v in outer}
    alone = ir.Model(ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports)), ir_version=model.ir_version)
    _move(branch, alone.graph, {value: stand_in for stand_in, value in stand_ins.items()})
    for stand_in, value in stand_ins.items():
        (alone.graph.inputs.append if value.is_graph_input() else alone.graph.register_initializer)(stand_in)
    lift_constants(alone.graph)

    build = normalise(alone)
    prober = Prober(build.analysis, describe(build.analysis, {}))
    checker = Checker(prober)
    log = list(fuse_norms(build, checker))
    log += AttentionFusion(build, prober, checker, assume_unpadded=assume_unpadded).run(iter, ())
    tidy(alone.graph)

    def renamed(name: str | None) -> str | None:
        return f"{_PREFIX}{label}.{name.removeprefix(_PREFIX)}" if name and name.startswith(_PREFIX) else name

    alone.graph.inputs.clear()
    for stand_in in stand_ins:
        alone.graph.initializers.pop(stand_in.name or "", None)
    for named in (*alone.graph, *alone.graph.initializers.values(), *(v for n in alone.graph for v in n.outputs)):
        named.name = renamed(named.name)
    for value in (value for node in alone.graph for value in node.outputs if not value.is_graph_output()):
        value.type = value.shape = None  # the exporter's, which rewrites may have outdated
    _move(alone.graph, branch, stand_ins)
    model.opset_imports.update(alone.opset_imports)
    for entry in log:
        yield entry | {key: renamed(entry[key]) for key in ("node", "anchor") if key in entry}


def _move(source: ir.Graph, target: ir.Graph, replacements: dict[ir.Value, ir.Value]) -> None:
    nodes, outputs = list(source), list(source.outputs)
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
