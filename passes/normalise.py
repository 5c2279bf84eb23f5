"""Give equal things one spelling, so that recognition sees few.

Folds constants and branches on constants, turns split sequences into slices, computes every shape value straight from
the inputs' sizes, drops ops that do nothing, and merges duplicates. Constants are compared exactly: `x + 1e-9` stays.
Weights are never read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.rewriter import RewriteRule
from onnxscript.rewriter.pattern import AttrVar

from passes.axes import Place, follow, input_of, scalar_of, variables
from passes.builder import Builder, tidy
from passes.constants import ConstantFolder
from passes.idioms import first_match
from runtime.graph import expr
from runtime.graph.dims import is_resolved
from runtime.graph.facts import Op, Unknown, op_name
from runtime.graph.inference import Analysis
from runtime.graph.loading import lift_constants
from runtime.graph.views import RESHAPES
from runtime.graph.walk import cone, is_used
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


def normalise(model: ir.Model, rely_on: Callable[[Analysis], None] = lambda _: None) -> Builder:
    """Rewrite in place. The result knows the new graph's facts and nodes. `rely_on` sees the old graph's facts."""
    fold = ConstantFolder(model)
    analysis = analyse(model, fold)
    while _inline_branches(analysis) or _slice_sequences(analysis):
        analysis = analyse(model, fold)
    rely_on(analysis)
    _simplify_all(Builder(analysis))
    tidy(model.graph)
    build = Builder(analyse(model, fold))
    for node in model.graph:
        build.twin(node)
    return build


def _simplify_all(build: Builder) -> None:
    for value in list(build.graph.initializers.values()):
        if not value.is_graph_output():
            build.replace(value, build.twin_constant(value))
    for node in list(build.graph):
        twin = build.twin(node)
        for value, simpler in zip(node.outputs, twin.outputs, strict=True):
            if not value.name or not is_used(value):
                continue
            with suppress(Unknown):
                simpler = _simplify(build, node, value) or simpler
            can_take_name = simpler.producer() is not None and not simpler.is_graph_output()
            if can_take_name or not value.is_graph_output():
                build.replace(value, simpler)


def _inline_branches(analysis: Analysis) -> bool:
    """Replace each If whose condition is known by the branch that it takes."""
    graph = analysis.model.graph
    changed = False
    for node in [node for node in graph if op_name(node) == "If"]:
        condition = analysis.op(node).fact(0).constant
        if condition is not None:
            _inline(graph, node, node.attributes["then_branch" if condition.all() else "else_branch"].as_graph())
            changed = True
    if changed:
        tidy(graph)
        lift_constants(graph)
        common.NameFixPass()(analysis.model)
    return changed


def _inline(graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
    results = list(branch.outputs)
    inner = list(branch)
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


def _slice_sequences(analysis: Analysis) -> bool:
    """An element of SplitToSequence at a known place is a Slice."""
    graph = analysis.model.graph
    picks = [node for node in graph if op_name(node) == "SequenceAt" and _split_of(node) is not None]
    if not picks:
        return False
    build = Builder(analysis)
    changed = False
    for node in picks:
        if (piece := _piece(build, node)) is not None:
            build.replace(node.outputs[0], piece)
            changed = True
    tidy(graph)
    return changed


def _split_of(pick: ir.Node) -> ir.Node | None:
    node = input_of(pick, 0).producer()
    return node if node is not None and op_name(node) == "SplitToSequence" else None


def _piece(build: Builder, pick: ir.Node) -> ir.Value | None:
    node = _split_of(pick)
    assert node is not None
    split = build.analysis.op(node)
    place = build.analysis.op(pick).fact(1).constant
    sizes = split.fact(1).contents if split.has(1) else np.array(1)
    if sizes is None or place is None or place.item() < 0 or split.fact(0).shape is None:
        return None
    index = place.item()
    if sizes.ndim and index >= sizes.size:
        return None
    start = sum(sizes.tolist()[:index]) if sizes.ndim else index * sizes.item()
    size = sizes.tolist()[index] if sizes.ndim else sizes.item()
    shape = split.shape()
    if not build.can_compute(start, size, *shape):
        return None
    axis = split.axis(split.attr("axis", 0))
    piece = build.slice(input_of(node, 0), axis, start, start + size)
    if split.has(1) or split.attr("keepdims", 1):
        return piece
    return build.reshape(piece, (*shape[:axis], *shape[axis + 1 :]))


def _simplify(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    fact = build.facts[value]
    if fact.dtype is None or fact.shape is None or node.domain:
        return None
    if fact.constant is not None:
        return None if value.is_graph_output() else build.constant(fact.constant, fact.dtype)
    if node.op_type == "Shape" and not node.attributes and input_of(node, 0).is_graph_input():
        return None  # every other shape value is computed from this one
    if fact.contents is not None:
        dims = fact.contents.reshape(-1).tolist()
        read = value.is_graph_output() or any(_is_data(build, user) for user in value.consumers())
        if not read or not build.can_compute(*dims):
            return None
        direct = build.cast(build.reshape(build.vector(dims), fact.shape), fact.dtype)
        is_own_step = value in cone([direct], [value]).sources  # `a - a % b` is how the builder reaches `a // b * b`
        return None if is_own_step else direct
    if (same := _unchanged_operand(build, node, value)) is not None:
        return same
    if node.op_type == "CastLike":
        match = first_match(build, [_cast_like_rule(fact.dtype)], node)
        return None if match is None else match.new.outputs[0]
    if node.op_type in _LAYOUT and is_resolved(fact.shape) and build.can_compute(*fact.shape) and 0 not in fact.shape:
        return _shorter_layout(build, node, value) if build.can_reshape(fact.shape) else None
    return None


def _cast_like_rule(dtype: ir.DataType) -> RewriteRule:
    """For a CastLike whose result is known to be of this type."""

    def cast(op: Any, x: ir.Value, saturate: ir.Attr | None, **_: Any) -> Any:
        return op.Cast(x, to=int(dtype), saturate=saturate)

    def pattern(op: Any, x: Any, like: Any) -> Any:
        return op.CastLike(x, like, saturate=AttrVar("saturate", can_match_none=True))

    return RewriteRule(pattern, cast, remove_nodes=False)


def _is_data(build: Builder, node: ir.Node) -> bool:
    return any(value not in build.facts or build.facts[value].contents is None for value in node.outputs)


def _unchanged_operand(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    op = build.analysis.op(node)
    fact = build.facts[value]
    slot = _passed_slot(build, op, value)
    if slot is None or (op.fact(slot).dtype, op.fact(slot).shape) != (fact.dtype, fact.shape):
        return None
    return node.inputs[slot]


def _passed_slot(build: Builder, op: Op, value: ir.Value) -> int | None:
    """The input that `value` equals, provided that both have one type and shape."""
    node = op.node
    fact = build.facts[value]
    if node.op_type in ("Cast", "CastLike", "Expand", "Tile"):
        return 0
    if node.op_type == "Dropout" and value is node.outputs[0]:
        training = op.fact(2).constant if op.has(2) else np.False_
        return 0 if training is not None and not training.any() else None
    if node.op_type == "Concat":
        filled = [slot for slot in range(len(op.inputs)) if 0 not in op.shape(slot)]
        return filled[0] if len(filled) == 1 else None
    if node.op_type == "ScatterElements" and op.attr("reduction", "none") == "none":  # it may overwrite everything
        picks = follow(build.analysis, Place(input_of(node, 1), variables(op.shape(1))), {"Expand"})[-1].value
        axis = op.axis(op.attr("axis", 0))
        return 2 if op.shape()[axis] == 1 and scalar_of(build.analysis, picks) == 0 else None
    if node.op_type in _NEUTRAL:
        return slot_beside_neutral(op)
    if fact.view is not None and fact.shape is not None and op.fact(0).shape == fact.shape:
        at = variables(fact.shape)
        return 0 if fact.view(at) == at else None
    return None


def slot_beside_neutral(op: Op) -> int | None:
    """The slot of `x` in `x + 0`, `1 * x` and the like. The op may still broadcast it."""
    neutral, slots = _NEUTRAL.get(op.node.op_type, (None, ()))
    for slot in slots:
        array = op.fact(slot).constant
        if array is not None and (array == neutral).all():
            return 1 - slot
    return None


def _shorter_layout(build: Builder, node: ir.Node, value: ir.Value) -> ir.Value | None:
    """A chain of layout ops that keeps the order of the elements is one Reshape."""
    shape = build.analysis.shape(value)
    at = variables(shape)
    offset = expr.ravel(at, shape)
    chain = follow(build.analysis, Place(value, at), through=_LAYOUT)
    same = [p.value for p in chain[1:] if expr.ravel(p.at, build.analysis.shape(p.value)) == offset]
    if not same or (same[-1] is node.inputs[0] and node.op_type != "Reshape"):
        return None
    return build.reshape(same[-1], shape)
