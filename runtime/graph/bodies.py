"""Shapes that come out of a Scan, a Loop or an If, from an analysis of its bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from runtime.graph import expr
from runtime.graph.dims import UNRESOLVED, Dims, is_resolved
from runtime.graph.expr import Atom, Dim, Shape, Symbol
from runtime.graph.facts import Fact, Facts, Op, Run, Unknown, op_name
from runtime.graph.sequences import sequence_fact, stacked
from runtime.graph.views import with_axis


class Body(Protocol):
    """The analysis of a body."""

    facts: Facts
    dims: Dims


class BodyAnalyzer(Protocol):
    """Infers a body's facts from those of its inputs, and from the sizes that hold whenever it runs."""

    def __call__(self, body: ir.Graph, inputs: Sequence[Fact], sizes: Mapping[Atom, int] | None = None) -> Body: ...


# A Loop's carried values follow two other inputs. In its body they do so too, and follow one other output.
FIRST_CARRIED_INPUT = 2
FIRST_CARRIED_OUTPUT = 1

_EARLIER_ITEMS = Run(None, 1)  # stands for whatever a sequence holds when an iteration starts
_COUNTING_TYPES = (ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_ENDLESS = 2**63 - 1  # the trip count of a while loop


def _without_contents(fact: Fact) -> Fact:
    return Fact(fact.dtype, fact.shape)


def _relate_outside(op: Op, *bodies: Body) -> None:
    """One of `bodies` is sure to run. So two dimensions of inputs that are the same in all are the same outside too."""
    for atom, dim in bodies[0].dims.relations.items():
        pair = (expr.of_atom(atom), dim)
        are_symbols = all(isinstance(expr.as_atom(each), Symbol) for each in pair) and is_resolved(pair)
        if are_symbols and all(body.dims.resolve(pair[0]) == body.dims.resolve(dim) for body in bodies):
            op.dims.broadcast(pair[:1], pair[1:])


def _carried(before: Fact, after: Fact) -> Fact:
    """A value that one iteration hands to the next. Its shape is known only if an iteration keeps it."""
    return Fact(before.dtype, before.shape if before.shape == after.shape else None)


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
    analysis = analyze(body, inputs)
    if length is not None and expr.nonnegative(length - 1):
        _relate_outside(op, analysis)
    results = [analysis.facts[value] for value in body.outputs]
    axes = op.attr("scan_output_axes", [0] * (len(results) - num_carried))
    carried = [_carried(before, after) for before, after in zip(inputs[:num_carried], results, strict=False)]
    return carried + [stacked(fact, axis, length) for fact, axis in zip(results[num_carried:], axes, strict=True)]


def _single(fact: Fact) -> Dim | None:
    """The integer in a tensor that has only one."""
    if fact.contents is None or fact.contents.size != 1 or fact.contents.dtype.kind not in "Oi":
        return None
    number: Dim = fact.contents.item()
    return number


def iteration_symbol(fact: Fact) -> Symbol:
    """The symbol for the iteration's number, from the fact of a Loop body's first input."""
    (symbol,) = expr.symbols(_single(fact) or 0)
    return symbol


class _AtLeastZero(NamedTuple):
    """A condition, as `margin >= 0`, or as `margin == 0` with `exactly`; or else the opposite of that."""

    margin: Dim
    exactly: bool = False
    negated: bool = False


def _comparison(condition: ir.Value | None, facts: Mapping[ir.Value, Fact]) -> _AtLeastZero | None:
    node = None if condition is None else condition.producer()
    if node is None:
        return None
    name = op_name(node)
    if name in ("Cast", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze"):
        inner = _comparison(node.inputs[0], facts)
        return inner._replace(negated=not inner.negated) if inner and name == "Not" else inner
    if name not in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        return None
    left, right = (_single(facts[value]) if value is not None and value in facts else None for value in node.inputs)
    if left is None or right is None:
        return None
    margin = right - left if name.startswith("Less") else left - right
    return _AtLeastZero(margin if name.endswith("Equal") else margin - 1, exactly=name == "Equal")


def _trip_count(op: Op, facts: Mapping[ir.Value, Fact]) -> Dim | None:
    return _whole_number(op.node.inputs[0], facts) if op.has(0) else _ENDLESS


def _whole_number(value: ir.Value | None, facts: Mapping[ir.Value, Fact]) -> Dim | None:
    """Also through floats, in which TorchScript counts a `range` as `ceil(distance / step)`, exactly up to 2**24."""
    if value is None:
        return None
    node = value.producer()
    number = _single(facts[value])
    if number is not None or node is None or facts[value].dtype not in _COUNTING_TYPES:
        return number
    if op_name(node) not in ("Cast", "Ceil"):
        return None
    inner = node.predecessors()[0] if node.predecessors() else None
    if node.op_type == "Cast" or inner is None or op_name(inner) != "Div":
        return _whole_number(node.inputs[0], facts)
    dividend, divisor = inner.inputs
    distance = _whole_number(dividend, facts)
    step = None if divisor is None else facts[divisor].constant
    if distance is None or step is None or step.size != 1 or step.item() < 1 or step.item() % 1:
        return None
    return expr.ceil_div(distance, int(step.item()))


def _is_true(fact: Fact) -> bool:
    return fact.constant is not None and bool(fact.constant.all())


def loop_iterations(op: Op, facts: Mapping[ir.Value, Fact]) -> Dim | None:
    """How often a Loop runs, if it never ends early or only counts up to a limit. `facts` covers its body."""
    body = op.attr("body")
    count = _trip_count(op, facts)
    if count is None or (op.has(1) and not _is_true(op.fact(1))):
        return None
    if _is_true(facts[body.outputs[0]]):
        return None if count == _ENDLESS else expr.maximum(count, 0)
    test = _comparison(body.outputs[0], facts)
    if test is None or test.exactly or not op.has(1):
        return None
    margin = -test.margin - 1 if test.negated else test.margin
    counter = expr.of_atom(iteration_symbol(facts[body.inputs[0]]))
    limit = margin + counter + 2  # the last iteration is the first with a negative margin
    if expr.mentions([limit], counter) or not is_resolved((limit,)) or not expr.nonnegative(limit - 1):
        return None
    return limit if count == _ENDLESS else expr.minimum(count, limit)


def _increment(body: ir.Graph, slot: int) -> int | None:
    """The constant that each iteration adds to a carried integer, if that is all it does to it."""
    node = body.outputs[FIRST_CARRIED_OUTPUT + slot].producer()
    carried = body.inputs[FIRST_CARRIED_INPUT + slot]
    if node is None or op_name(node) != "Add" or node.inputs.count(carried) != 1:
        return None
    other = node.inputs[1 - node.inputs.index(carried)]
    tensor = None if other is None or other.is_graph_input() else ir.convenience.get_const_tensor(other)
    return int(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def growing_axis(body: ir.Graph, slot: int) -> int | None:
    """The axis along which each iteration appends to a carried tensor, if that is all it does with it."""
    node = body.outputs[FIRST_CARRIED_OUTPUT + slot].producer()
    carried = body.inputs[FIRST_CARRIED_INPUT + slot]
    if node is None or op_name(node) != "Concat" or list(carried.uses()) != [(node, 0)] or node.outputs[0].uses():
        return None
    is_stacked_too = sum(value is node.outputs[0] or value is carried for value in body.outputs) > 1
    return None if is_stacked_too else node.attributes.get_int("axis")


def _body_inputs(op: Op, iterations: Dim | None) -> list[Fact]:
    body = op.attr("body")
    height = sum(node.op_type == "Loop" for node in body.all_nodes())  # which sets nested loops apart
    counter = expr.symbol(f"{UNRESOLVED}iteration{height}", 0, iterations)
    inputs = [Fact(ir.DataType.INT64, (), np.array(counter, object)), Fact(ir.DataType.BOOL, (), np.array(True))]
    for slot in range(len(op.inputs) - FIRST_CARRIED_INPUT):
        initial = op.fact(FIRST_CARRIED_INPUT + slot)
        fact = _without_contents(initial)
        start = _single(initial)
        if initial.items is not None:
            fact = sequence_fact(initial.dtype, [_EARLIER_ITEMS])
        elif start is not None and (step := _increment(body, slot)):
            fact = replace(fact, contents=np.full(expr.fixed(initial.shape or ()), start + counter * step, object))
        inputs.append(fact)
    return inputs


def _loop(op: Op, analyze: BodyAnalyzer, outer: Facts) -> list[Fact]:
    body = op.attr("body")
    count = _trip_count(op, outer)
    bound = None if count == _ENDLESS else count
    analysis = analyze(body, _body_inputs(op, bound))
    iterations = loop_iterations(op, analysis.facts)
    if iterations is not None and iterations != bound:
        analysis = analyze(body, _body_inputs(op, iterations))
    if iterations is not None and expr.nonnegative(iterations - 1):
        _relate_outside(op, analysis)
    results = [analysis.facts[value] for value in body.outputs[FIRST_CARRIED_OUTPUT:]]
    initial = [op.fact(slot) for slot in range(FIRST_CARRIED_INPUT, len(op.inputs))]
    carried = []
    for slot, (before, after) in enumerate(zip(initial, results, strict=False)):
        axis = growing_axis(body, slot)
        carried.append(
            _after_loop(before, after, iterations) if axis is None else _grown(before, after, axis, iterations)
        )
    return carried + [stacked(fact, 0, iterations) for fact in results[len(initial) :]]


def _grown(before: Fact, after: Fact, axis: int, iterations: Dim | None) -> Fact:
    """`after` is what one iteration makes of `before`."""
    if iterations is None or before.shape is None or after.shape is None or not is_resolved(after.shape):
        return Fact(before.dtype, None)
    axis %= len(after.shape)
    start = before.shape[axis] if len(before.shape) == len(after.shape) else 0
    if len(before.shape) != len(after.shape) and not expr.nonnegative(iterations - 1):
        return Fact(before.dtype, None)
    return Fact(before.dtype, with_axis(after.shape, axis, start + (after.shape[axis] - start) * iterations))


def _after_loop(before: Fact, after: Fact, iterations: Dim | None) -> Fact:
    """Raises `Unknown` if an iteration changes a tensor's shape, since the body was analyzed with the first one."""
    if before.items is None:
        if before.shape != after.shape:
            raise Unknown
        return _without_contents(before)
    if after.items is None or _EARLIER_ITEMS not in after.items or iterations is None:
        return Fact(before.dtype, None)
    added = [Run(run.shape, run.count * iterations) for run in after.items if run != _EARLIER_ITEMS]
    if not all(is_resolved(run.shape) and is_resolved((run.count,)) for run in added):
        return Fact(before.dtype, None)
    return sequence_fact(after.dtype, [*before.items, *added])


class LengthTest(NamedTuple):
    """A condition that tells a length of 1 from all greater ones."""

    length: Dim
    true_at_one: bool


def length_test(node: ir.Node, facts: Mapping[ir.Value, Fact]) -> LengthTest | None:
    """Of an If, in any spelling: `length == 1`, `length != 1`, `length > 1`, `2 > length` and so on."""
    test = _comparison(node.inputs[0], facts)
    symbols = expr.symbols(test.margin) if test else set()
    if test is None or len(symbols) != 1:
        return None
    symbol = symbols.pop()
    length = expr.of_atom(symbol)
    if test.exactly and test.margin in (length - 1, 1 - length):
        return LengthTest(length, not test.negated)
    if not test.exactly and symbol.low >= 1 and test.margin in (length - 2, 1 - length):
        return LengthTest(length, (test.margin == 1 - length) != test.negated)
    return None


def _if(op: Op, analyze: BodyAnalyzer, outer: Facts) -> list[Fact]:
    known = op.fact(0).constant
    test = length_test(op.node, outer)
    bodies = []
    results = []
    for condition in (True, False) if known is None else (bool(known.all()),):
        branch = op.attr("then_branch" if condition else "else_branch")
        sizes = {}
        if test is not None and test.true_at_one == condition:
            sizes = dict.fromkeys(expr.atoms(test.length), 1)
        bodies.append(analyze(branch, [], sizes))
        results.append([bodies[-1].facts[value] for value in branch.outputs])
    _relate_outside(op, *bodies)
    return [_of_both(*pair, test) for pair in zip(results[0], results[-1], strict=True)]


def _of_both(if_true: Fact, if_false: Fact, test: LengthTest | None) -> Fact:
    """What holds on both branches. One that runs only for a length of 1 need agree only at that length."""
    at_one = {} if test is None else {expr.as_atom(test.length): 1}

    def seen(shape: Shape | None) -> Shape | None:
        return None if shape is None else tuple(expr.substitute(dim, at_one) for dim in shape)

    def outline(fact: Fact) -> object:
        return seen(fact.shape), fact.items and [(seen(run.shape), seen((run.count,))) for run in fact.items]

    general = if_false if test is not None and test.true_at_one else if_true
    if outline(if_true) != outline(if_false):
        return Fact(general.dtype, None)
    return Fact(general.dtype, general.shape, items=general.items)


# A rule also gets the facts of the graph around its node.
BODY_RULES: dict[str, Callable[[Op, BodyAnalyzer, Facts], list[Fact]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
