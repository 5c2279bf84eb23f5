"""Give equal things one spelling, so that recognition sees few.

Folds constants and branches on constants, turns split sequences into slices, computes every shape value straight from
the inputs' sizes, drops ops that do nothing, and merges duplicates. Constants are compared exactly: `x + 1e-9` stays.
Weights are never read.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from passes.axes import Place, follow, input_of, scalar_of, variables
from passes.builder import Builder, tidy
from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.facts import Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import RESHAPES
from runtime.graph.walk import is_used
from runtime.ops.shape_rules import analyse

# The operand that changes nothing, and the slots in which it may stand.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "Sub": (0, (1,)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
    "And": (1, (0, 1)),
    "Or": (0, (0, 1)),
}
_LAYOUT = RESHAPES | {"Transpose"}


def normalise(model: ir.Model) -> Builder:
    """Rewrite in place. The result knows the new graph's facts and nodes."""
    analysis = analyse(model)
    while _inline_branches(analysis) or _slice_sequences(analysis):
        analysis = analyse(model)
    build = Builder(analysis)
    for value in list(model.graph.initializers.values()):
        if not value.is_graph_output():
            build.replace(value, build.twin_constant(value))
    for node in list(model.graph):
        twin = build.twin(node)
        for slot, value in enumerate(node.outputs):
            if value.name and is_used(value):
                simpler = twin.outputs[slot]
                with suppress(Unknown):
                    simpler = _simplify(build, node, value) or simpler
                if not value.is_graph_output() or (simpler.producer() is not None and not simpler.is_graph_output()):
                    build.replace(value, simpler)
    tidy(model.graph)
    build = Builder(analyse(model))
    for node in model.graph:
        build.twin(node)
    return build


def _inline_branches(analysis: Analysis) -> bool:
    graph, changed = analysis.model.graph, False
    for node in [node for node in graph if op_name(node) == "If"]:
        condition = analysis.op(node).fact(0).constant
        if condition is None:
            continue
        branch = node.attributes["then_branch" if condition.all() else "else_branch"].as_graph()
        results, inner = list(branch.outputs), list(branch)
        branch.outputs.clear()
        for name in list(branch.initializers):
            value = branch.initializers.pop(name)
            value.name = f"{node.name}.{name}"
            graph.register_initializer(value)
        branch.remove(inner)
        graph.insert_before(node, inner)
        for old, result in zip(node.outputs, results, strict=True):
            copy = ir.node("Identity", [result], outputs=[ir.Value(name=old.name, type=old.type, shape=old.shape)])
            graph.insert_before(node, copy)
            old.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
        changed = True
    if changed:
        tidy(graph)
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(analysis.model)
        common.NameFixPass()(analysis.model)
    return changed


def _slice_sequences(analysis: Analysis) -> bool:
    """An element of SplitToSequence at a known place is a Slice."""
    graph = analysis.model.graph
    picks = [
        n for n in graph if op_name(n) == "SequenceAt" and any(p.op_type == "SplitToSequence" for p in n.predecessors())
    ]
    build, changed = picks and Builder(analysis), False
    for node in picks:
        split, place = analysis.op(node.predecessors()[0]), analysis.op(node).fact(1).constant
        sizes = split.fact(1).contents if split.has(1) else np.array(1)
        if not build or sizes is None or place is None or place.item() < 0 or split.fact(0).shape is None:
            continue
        index, axis = place.item(), split.axis(split.attr("axis", 0))
        start, size = (
            (sum(sizes.tolist()[:index]), sizes.tolist()[index]) if sizes.ndim else (index * sizes.item(), sizes.item())
        )
        if build.can_compute(start, size, *split.shape()):
            piece = build.slice(input_of(split.node, 0), axis, start, start + size)
            kept = split.has(1) or split.attr("keepdims", 1)
            build.replace(
                node.outputs[0],
                piece if kept else build.reshape(piece, np.delete(np.array(split.shape(), object), axis).tolist()),
            )
            changed = True
    if picks:
        tidy(graph)
    return changed


def _simplify(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    fact = build.facts[value]
    if fact.dtype is None or fact.shape is None or node.domain:
        return None
    if fact.constant is not None:
        return None if value.is_graph_output() else build.constant(fact.constant, fact.dtype)
    if fact.contents is not None:
        dims = fact.contents.reshape(-1).tolist()
        read = value.is_graph_output() or any(_is_data(build, user) for user in value.consumers())
        if read and build.can_compute(*dims):
            return build.cast(build.reshape(build.vector(dims), fact.shape), fact.dtype)
        return None
    if (same := _unchanged_operand(build, node, value)) is not None:
        return same
    if node.op_type == "CastLike" and node.inputs[0] is not None:
        return build.cast(node.inputs[0], fact.dtype)
    if node.op_type in _LAYOUT and is_resolved(fact.shape) and build.can_compute(*fact.shape) and 0 not in fact.shape:
        return _shorter_layout(build, node, value)
    return None


def _is_data(build: Builder, node: ir.Node) -> bool:
    return any(value not in build.facts or build.facts[value].contents is None for value in node.outputs)


def _unchanged_operand(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    op, fact = build.analysis.op(node), build.facts[value]
    slot = None
    if node.op_type in ("Cast", "CastLike", "Expand", "Tile"):
        slot = 0
    elif node.op_type == "Dropout" and value is node.outputs[0]:
        training = op.fact(2).constant if op.has(2) else np.False_
        slot = 0 if training is not None and not training.any() else None
    elif node.op_type == "Concat":
        filled = [slot for slot in range(len(op.inputs)) if 0 not in op.shape(slot)]
        slot = filled[0] if len(filled) == 1 else None
    elif node.op_type == "ScatterElements" and op.attr("reduction", "none") == "none":  # which overwrites everything
        picks = follow(build.analysis, Place(input_of(node, 1), variables(op.shape(1))), {"Expand"})[-1].value
        slot = 2 if op.shape()[op.axis(op.attr("axis", 0))] == 1 and scalar_of(build.analysis, picks) == 0 else None
    elif node.op_type in _NEUTRAL:
        neutral, slots = _NEUTRAL[node.op_type]
        constants = {slot: op.fact(slot).constant for slot in slots}
        slot = next(
            (1 - slot for slot, array in constants.items() if array is not None and (array == neutral).all()), None
        )
    elif fact.view is not None and fact.shape is not None and op.fact(0).shape == fact.shape:
        at = variables(fact.shape)
        slot = 0 if fact.view(at) == at else None
    if slot is None or (op.fact(slot).dtype, op.fact(slot).shape) != (fact.dtype, fact.shape):
        return None
    return node.inputs[slot]


def _shorter_layout(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    """A chain of layout ops that keeps the order of the elements is one Reshape."""
    shape = build.analysis.shape(value)
    at = variables(shape)
    offset, chain = expr.ravel(at, shape), follow(build.analysis, Place(value, at), through=_LAYOUT)
    same = [p.value for p in chain[1:] if expr.ravel(p.at, build.analysis.shape(p.value)) == offset]
    if not same or (same[-1] is node.inputs[0] and node.op_type != "Reshape"):
        return None
    return build.reshape(same[-1], shape)
