"""Shapes that come out of a Scan, a Loop or an If, from an analysis of its bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED, is_resolved
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Fact, Facts, Op, Unknown
from runtime.graph.views import with_axis

# Infers the facts of a body's values from those of its inputs.
BodyAnalyzer = Callable[[ir.Graph, Sequence[Fact]], Facts]

# A Loop's carried values follow two other inputs. In its body they do so too, and follow one other output.
_FIRST_CARRIED_INPUT = 2
_FIRST_CARRIED_OUTPUT = 1


def _without_contents(fact: Fact) -> Fact:
    return Fact(fact.dtype, fact.shape)


def _carried(before: Fact, after: Fact) -> Fact:
    """A value that one iteration hands to the next. Its shape is known only if an iteration keeps it."""
    return Fact(before.dtype, before.shape if before.shape == after.shape else None)


def _stacked(fact: Fact, axis: int, count: Dim | None) -> Fact:
    """The results of `count` iterations, along a new axis."""
    if count is None or fact.shape is None or not is_resolved(fact.shape):
        return Fact(fact.dtype, None)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], count, *fact.shape[axis:]))


def _scan(op: Op, analyze: BodyAnalyzer, _outer: Facts) -> list[Fact]:
    if op.opset < 9:  # with a batch axis and sequence lengths
        raise Unknown
    body = op.attr("body")
    num_scanned = op.required("num_scan_inputs")
    num_carried = len(op.inputs) - num_scanned
    inputs = [_without_contents(op.fact(slot)) for slot in range(num_carried)]
    length = None
    for slot, axis in enumerate(op.attr("scan_input_axes", [0] * num_scanned), num_carried):
        dims = list(op.shape(slot))
        length = dims.pop(axis)
        inputs.append(Fact(op.dtype(slot), tuple(dims)))
    facts = analyze(body, inputs)
    results = [facts[value] for value in body.outputs]
    axes = op.attr("scan_output_axes", [0] * (len(results) - num_carried))
    carried = [_carried(before, after) for before, after in zip(inputs[:num_carried], results, strict=False)]
    stacked = [_stacked(fact, axis, length) for fact, axis in zip(results[num_carried:], axes, strict=True)]
    return carried + stacked


class _LoopBody(NamedTuple):
    facts: Facts
    carried: list[Fact]
    iterations: Dim | None  # known only if the loop never ends early


def _analyze_loop(op: Op, analyze: BodyAnalyzer) -> _LoopBody:
    """Raises `Unknown` unless the carried values keep their shapes."""
    body = op.attr("body")
    carried = [_without_contents(op.fact(slot)) for slot in range(_FIRST_CARRIED_INPUT, len(op.inputs))]
    trip_count = op.values(0)[0] if op.has(0) and op.fact(0).contents is not None else None
    counter = expr.symbol(f"{UNRESOLVED}turn", 0, trip_count)
    iteration = Fact(ir.DataType.INT64, (), np.array(counter, object))
    keep_going = Fact(ir.DataType.BOOL, (), np.array(True))
    facts = analyze(body, [iteration, keep_going, *carried])
    conditions = [facts[body.outputs[0]].constant]
    if op.has(1):
        conditions.append(op.fact(1).constant)
    for before, value in zip(carried, body.outputs[_FIRST_CARRIED_OUTPUT:], strict=False):
        if before.shape != facts[value].shape:
            raise Unknown
    runs_to_the_end = all(condition is not None and condition.all() for condition in conditions)
    return _LoopBody(facts, carried, trip_count if runs_to_the_end else None)


def _loop(op: Op, analyze: BodyAnalyzer, _outer: Facts) -> list[Fact]:
    body = _analyze_loop(op, analyze)
    results = [body.facts[value] for value in op.attr("body").outputs[_FIRST_CARRIED_OUTPUT:]]
    return body.carried + [_stacked(fact, 0, body.iterations) for fact in results[len(body.carried) :]]


def _concat_from_sequence(op: Op, analyze: BodyAnalyzer, outer: Facts) -> list[Fact]:
    """Known for a list that starts empty and to which a Loop appends once an iteration."""
    sequence = op.node.inputs[0]
    loop = sequence.producer() if sequence else None
    if sequence is None or loop is None or loop.op_type != "Loop":
        raise Unknown
    item = _appended_item(loop, sequence.index() or 0)
    body = _analyze_loop(Op(loop, outer, op.dims, op.opset), analyze)
    fact = body.facts[item]
    axis = op.required("axis")
    if op.attr("new_axis", 0) or body.iterations is None or fact.shape is None or not is_resolved(fact.shape):
        return [_stacked(fact, axis, body.iterations)]
    axis %= len(fact.shape)
    return [Fact(fact.dtype, with_axis(fact.shape, axis, fact.shape[axis] * body.iterations))]


def _appended_item(loop: ir.Node, output_slot: int) -> ir.Value:
    """What the body appends to one of a Loop's lists, which must start empty."""
    body = loop.attributes["body"].as_graph()
    input_slot = _FIRST_CARRIED_INPUT + output_slot
    initial = loop.inputs[input_slot] if input_slot < len(loop.inputs) else None
    create = initial.producer() if initial else None
    insert = body.outputs[_FIRST_CARRIED_OUTPUT + output_slot].producer()
    if create is None or create.op_type != "SequenceEmpty":
        raise Unknown
    if insert is None or insert.op_type != "SequenceInsert" or insert.inputs[0] is not body.inputs[input_slot]:
        raise Unknown
    item = insert.inputs[1]
    if item is None:
        raise Unknown
    return item


class _LengthTest(NamedTuple):
    """The condition `length == 1` or `length > 1`."""

    length: Dim
    true_at_one: bool


def _if(op: Op, analyze: BodyAnalyzer, outer: Facts) -> list[Fact]:
    then_results = _branch_results(op.attr("then_branch"), analyze)
    else_results = _branch_results(op.attr("else_branch"), analyze)
    test = _length_test(op.node, outer)
    return [
        Fact(if_true.dtype, _shape_of_both(if_true.shape, if_false.shape, test))
        for if_true, if_false in zip(then_results, else_results, strict=True)
    ]


def _branch_results(branch: ir.Graph, analyze: BodyAnalyzer) -> list[Fact]:
    facts = analyze(branch, [])
    return [facts[value] for value in branch.outputs]


def _shape_of_both(if_true: Shape | None, if_false: Shape | None, test: _LengthTest | None) -> Shape | None:
    """A shape that holds on both branches. One that runs only for a length of 1 need agree only at that length."""
    if if_true is None or if_false is None:
        return None
    if test is None:
        return if_true if if_true == if_false else None
    at_one = {expr.as_atom(test.length): 1}
    if [expr.substitute(dim, at_one) for dim in if_true] != [expr.substitute(dim, at_one) for dim in if_false]:
        return None
    return if_false if test.true_at_one else if_true


def _length_test(node: ir.Node, facts: Facts) -> _LengthTest | None:
    comparison = node.predecessors()[0] if node.predecessors() else None
    while comparison is not None and comparison.op_type == "Cast" and comparison.predecessors():
        comparison = comparison.predecessors()[0]
    if comparison is None or comparison.op_type not in ("Equal", "Greater"):
        return None
    left, right = (facts[value].contents if value else None for value in comparison.inputs)
    if left is None or right is None or left.size != 1 or right.reshape(-1).tolist() != [1]:
        return None
    return _LengthTest(left.reshape(-1)[0], true_at_one=comparison.op_type == "Equal")


# A rule also gets the facts of the graph around its node.
BODY_RULES: dict[str, Callable[[Op, BodyAnalyzer, Facts], list[Fact]]] = {
    "ConcatFromSequence": _concat_from_sequence,
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
