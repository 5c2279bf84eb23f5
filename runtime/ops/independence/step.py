"""One step of generation: the graph's shapes in terms of the batch, the new tokens and the past."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.errors import ModelError
from runtime.graph import expr
from runtime.graph.dims import Dims
from runtime.graph.expr import Dim, Symbol
from runtime.graph.facts import Fact, Index, op_name, tidy
from runtime.graph.inference import Analysis, constant_fact, initializer_facts
from runtime.graph.interface import BATCH, PAST, SEQUENCE, Interface, Port, lengths, port_shape
from runtime.graph.walk import cone
from runtime.ops.independence.dependence import own_index
from runtime.ops.shape_rules import SHAPE_RULES

_MAX_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class Step:
    analysis: Analysis
    nodes: list[ir.Node]  # in order; an If whose condition is known comes after the nodes of the branch that it takes
    aliases: dict[ir.Value, ir.Value]  # for each output of such an If, that of its branch
    ports: dict[ir.Value, Port]
    successors: dict[ir.Value, ir.Value]  # for each state input, the output that feeds it
    logits: ir.Value
    batch: Dim
    sequence: Dim
    past: Dim

    @property
    def total(self) -> Dim:
        return self.past + self.sequence

    def source(self, value: ir.Value, at: Index | None = None) -> tuple[ir.Value, Index]:
        """Where an element comes from, through layout ops and casts. By default `at` is the value's own index."""
        at = own_index(self.analysis.shape(value)) if at is None else at
        while (node := value.producer()) is not None:
            view = self.analysis.facts[value].view
            if value in self.aliases:
                value = self.aliases[value]
            elif view is not None or op_name(node) in ("Cast", "CastLike"):
                assert node.inputs[0] is not None
                at = view(at) if view else at
                value = node.inputs[0]
            else:
                break
        return value, at


def steps_of(model: ir.Model, interface: Interface) -> Iterator[Step]:
    """Most models have one kind of step. A merged decoder has another for the first call."""
    if interface.state:
        yield _step(model, interface, expr.symbol(PAST))
    has_flag = any(
        value.dtype == ir.DataType.BOOL and _is_past_length(value, interface) for value in model.graph.inputs
    )
    if has_flag or not interface.state:
        yield _step(model, interface, 0)


def _is_past_length(value: ir.Value, interface: Interface) -> bool:
    return value.name in interface.named("past_length")


def _step(model: ir.Model, interface: Interface, past: Dim) -> Step:
    """Raises `ModelError` if the graph cannot take every size."""
    symbolic = lengths(expr.symbol(BATCH, 1), expr.symbol(SEQUENCE, 1), past)
    tokens = interface.inputs[interface.named("tokens")[0]]
    batch, sequence = (1, 1, *port_shape(tokens, symbolic))[-2:]
    sizes = lengths(batch, sequence, past)
    ports = {value: interface.inputs[value.name] for value in model.graph.inputs if value.name in interface.inputs}
    defaults = {value: value.const_value for value in model.graph.inputs if value not in ports}
    given = initializer_facts(model.graph) | {value: _input_fact(value, port, sizes) for value, port in ports.items()}

    given |= {value: constant_fact(tensor) for value, tensor in defaults.items() if tensor is not None}

    dims = Dims()
    for _ in range(_MAX_ROUNDS):
        known_relations = len(dims.relations)
        analysis = Analysis(model, dict(given), dims, SHAPE_RULES)
        aliases: dict[ir.Value, ir.Value] = {}
        nodes = list(_infer(analysis, model.graph, aliases))
        if len(dims.relations) == known_relations:
            break
    if any(isinstance(atom, Symbol) and atom.name in sizes for atom in dims.relations):
        raise ModelError("the graph ties the batch, the new tokens and the past to each other")

    outputs = {value.name: value for value in model.graph.outputs}
    return Step(
        analysis=analysis,
        nodes=nodes,
        aliases=aliases,
        ports=ports,
        successors={value: outputs[port.output] for value, port in ports.items() if port.output},
        logits=outputs[interface.logits],
        batch=batch,
        sequence=sequence,
        past=past,
    )


def _input_fact(value: ir.Value, port: Port, sizes: dict[str, Dim]) -> Fact:
    shape = port_shape(port, sizes)
    if port.role != "past_length" or value.dtype is None or expr.symbols(*shape):
        return Fact(value.dtype, shape)
    number = sizes[PAST] != 0 if value.dtype == ir.DataType.BOOL else sizes[PAST]
    return Fact(value.dtype, shape, tidy(np.full(shape, number, object), value.dtype))


def _infer(analysis: Analysis, graph: ir.Graph, aliases: dict[ir.Value, ir.Value]) -> Iterator[ir.Node]:
    """Add the facts of the nodes that the graph's outputs need, and yield those nodes."""
    needed = set(cone(graph.outputs).nodes)
    for node in graph:
        if node not in needed:
            continue
        condition = analysis.op(node).fact(0).constant if op_name(node) == "If" else None
        if condition is None:
            analysis.add(node)
        else:
            branch = node.attributes["then_branch" if condition.all() else "else_branch"].as_graph()
            analysis.facts.update(initializer_facts(branch))
            yield from _infer(analysis, branch, aliases)
            for value, result in zip(node.outputs, branch.outputs, strict=True):
                fact = analysis.facts[result]
                analysis.facts[value] = Fact(fact.dtype, fact.shape, fact.contents)
                aliases[value] = result
        yield node
