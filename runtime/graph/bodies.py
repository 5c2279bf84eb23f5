"""Shapes that come out of a Scan, a Loop or an If, from an analysis of its bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED, is_resolved
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Fact, Facts, Op, Unknown

# Infers the facts of a body's values from those of its inputs.
Analyser = Callable[[ir.Graph, Sequence[Fact]], Facts]


def _plain(fact: Fact) -> Fact:
    return Fact(fact.dtype, fact.shape)


def _carried(before: Fact, after: Fact) -> Fact:
    return Fact(before.dtype, before.shape if before.shape == after.shape else None)


def _stacked(fact: Fact, axis: int, count: Dim | None) -> Fact:
    if count is None or fact.shape is None or not is_resolved(fact.shape):
        return Fact(fact.dtype, None)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], count, *fact.shape[axis:]))


def _scan(op: Op, analyse: Analyser, _outer: Facts) -> list[Fact]:
    if op.opset < 9:  # with a batch axis and sequence lengths
        raise Unknown
    body, kept = op.attr("body"), len(op.inputs) - op.required("num_scan_inputs")
    given, length = [_plain(op.fact(slot)) for slot in range(kept)], None
    for slot, axis in enumerate(op.attr("scan_input_axes", [0] * (len(op.inputs) - kept)), kept):
        dims = list(op.shape(slot))
        length = dims.pop(axis)
        given.append(Fact(op.dtype(slot), tuple(dims)))
    facts = analyse(body, given)
    results = [facts[value] for value in body.outputs]
    axes = op.attr("scan_output_axes", [0] * (len(results) - kept))
    return [
        *map(_carried, given[:kept], results),
        *(_stacked(f, a, length) for f, a in zip(results[kept:], axes, strict=True)),
    ]


def _loop_body(op: Op, analyse: Analyser) -> tuple[Facts, Dim | None]:
    """The body's facts, and the number of iterations if the loop never ends early and its values keep their shapes."""
    body, carried = op.attr("body"), [_plain(op.fact(slot)) for slot in range(2, len(op.inputs))]
    count = op.values(0)[0] if op.has(0) and op.fact(0).contents is not None else None
    turn = Fact(ir.DataType.INT64, (), np.array(expr.symbol(f"{UNRESOLVED}turn", 0, count), object))
    facts = analyse(body, [turn, Fact(ir.DataType.BOOL, (), np.array(True)), *carried])
    conditions = [facts[body.outputs[0]].constant, *([op.fact(1).constant] if op.has(1) else [])]
    steady = all(old.shape == facts[new].shape for old, new in zip(carried, body.outputs[1:], strict=False))
    if not steady:
        raise Unknown
    return facts, count if all(condition is not None and condition.all() for condition in conditions) else None


def _loop(op: Op, analyse: Analyser, _outer: Facts) -> list[Fact]:
    (facts, count), kept = _loop_body(op, analyse), len(op.inputs) - 2
    results = [facts[value] for value in op.attr("body").outputs[1:]]
    return [
        *(_plain(op.fact(slot + 2)) for slot in range(kept)),
        *(_stacked(fact, 0, count) for fact in results[kept:]),
    ]


def _collected(op: Op, analyse: Analyser, outer: Facts) -> list[Fact]:
    """ConcatFromSequence of a list that starts empty and to which a Loop appends once an iteration."""
    sequence = op.node.inputs[0]
    loop = sequence.producer() if sequence else None
    if sequence is None or loop is None or loop.op_type != "Loop":
        raise Unknown
    slot, body = sequence.index() or 0, loop.attributes["body"].as_graph()
    start = loop.inputs[slot + 2] if slot + 2 < len(loop.inputs) else None
    first, insert = start.producer() if start else None, body.outputs[slot + 1].producer()
    if not first or not insert or (first.op_type, insert.op_type) != ("SequenceEmpty", "SequenceInsert"):
        raise Unknown
    if insert.inputs[0] is not body.inputs[slot + 2] or (item := insert.inputs[1]) is None:
        raise Unknown
    facts, count = _loop_body(Op(loop, outer, op.dims, op.opset), analyse)
    fact, axis = facts[item], op.required("axis")
    if op.attr("new_axis", 0) or count is None or fact.shape is None or not is_resolved(fact.shape):
        return [_stacked(fact, axis, count)]
    axis %= len(fact.shape)
    return [Fact(fact.dtype, (*fact.shape[:axis], fact.shape[axis] * count, *fact.shape[axis + 1 :]))]


def _if(op: Op, analyse: Analyser, outer: Facts) -> list[Fact]:
    sides = [[analyse(body, [])[v] for v in body.outputs] for body in (op.attr("then_branch"), op.attr("else_branch"))]
    single = _is_one_on(op.node, outer)

    def shape(pair: tuple[Fact, ...]) -> Shape | None:
        if single is None or pair[1 - single[1]].shape is None:
            return pair[0].shape if pair[0].shape == pair[1].shape else None
        special, general = (pair[side].shape for side in (single[1], 1 - single[1]))
        at_one = [tuple(expr.substitute(d, {expr.as_atom(single[0]): 1}) for d in s or ()) for s in (special, general)]
        return general if special is not None and at_one[0] == at_one[1] else None

    return [Fact(pair[0].dtype, shape(pair)) for pair in zip(*sides, strict=True)]


def _is_one_on(node: ir.Node, facts: Facts) -> tuple[Dim, int] | None:
    """For `if length == 1` or `if length > 1`: the length, and the branch on which it is 1."""
    test = node.predecessors()[0] if node.predecessors() else None
    while test is not None and test.op_type == "Cast" and test.predecessors():
        test = test.predecessors()[0]
    if test is None or test.op_type not in ("Equal", "Greater"):
        return None
    left, right = (facts[value].contents if value else None for value in test.inputs)
    if left is None or right is None or left.size != 1 or right.reshape(-1).tolist() != [1]:
        return None
    return left.reshape(-1)[0], int(test.op_type == "Greater")


BODY_RULES: dict[str, Callable[[Op, Analyser, Facts], list[Fact]]] = {
    "ConcatFromSequence": _collected,
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
