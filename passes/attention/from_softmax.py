"""Recognise an attention's arithmetic around a Softmax node."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from passes.attention.core import HIDDEN, REEXPORT, Axes, Core, Guard, Term
from passes.attention.products import CONTRACTIONS, element_at, factors_of, only_new_letter, subscripts
from passes.axes import (
    SCALED,
    Place,
    earliest_whole,
    extent,
    follow,
    holds,
    input_of,
    operand,
    scalar_of,
    step_back,
    types_along,
    variables,
)
from passes.log import Miss
from runtime.graph import expr
from runtime.graph.expr import Dim, Shape
from runtime.graph.facts import Index, op_name
from runtime.graph.inference import Analysis
from runtime.graph.views import RESHAPES, reshaped
from runtime.graph.walk import ancestors, operands

_NEAR = 96  # values searched on either side of a Softmax for a product


def _is_contraction(node: ir.Node | None) -> bool:
    return node is not None and op_name(node) in CONTRACTIONS and not any(v.is_initializer() for v in operands(node))


def looks_like_attention(analysis: Analysis, softmax: ir.Node) -> bool:
    """Whether products of two activations stand on both sides. A router's or a classifier's Softmax has none."""

    def earlier(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or op_name(node) in (*CONTRACTIONS, "Gemm"):
            return []
        rank = len(analysis.facts[value].shape or ())
        return [
            v for v in operands(node) if not v.is_initializer() and len(analysis.facts[v].shape or ()) >= min(rank, 3)
        ]

    def later(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        done = node is not None and op_name(node) in (*CONTRACTIONS, "Gemm")
        return [] if done else [user.outputs[0] for user in value.consumers()]

    sides = (ancestors(input_of(softmax, 0), earlier), ancestors(softmax.outputs[0], later))
    return all(any(_is_contraction(v.producer()) for v, _ in zip(side, range(_NEAR), strict=False)) for side in sides)


def readings(analysis: Analysis, softmax: ir.Node) -> Iterator[Core | Miss]:
    """The attention under each way to read the score rows as batch, heads and queries, the likeliest first."""
    op = analysis.op(softmax)
    if op.axis(op.attr("axis", -1 if op.opset >= 13 else 1)) != len(op.shape()) - 1 or len(op.shape()) < 2:
        raise Miss("the Softmax is not over the last axis", REEXPORT)
    logits = _split_sink(analysis, input_of(softmax, 0))
    shape = analysis.shape(logits.scores)
    if 0 in shape:
        raise Miss("the scores are always empty", REEXPORT)
    forward = _forward(analysis, softmax, shape[-1], has_sink=logits.sink is not None)
    values = input_of(forward.product, 1 - forward.product.inputs.index(forward.probabilities))
    storage = types_along(analysis, Place(values, variables(analysis.shape(values))))[-1]
    for cast in (*logits.casts, *forward.casts):
        if not holds(analysis.facts[cast.outputs[0]].dtype, storage):
            raise Miss(f"Cast node {cast.name!r} rounds to a type that is narrower than the values'", REEXPORT)
    for batch, heads, sequence, inner_heads in _row_layouts(shape[:-1]):
        axes = Axes.of(batch, heads, sequence, shape[-1], 1)
        try:
            yield _read(_Walk(analysis, axes.t, storage, logits.sink is None), axes, inner_heads, logits, forward)
        except Miss as miss:
            yield miss


def _symbolic_part(dim: Dim) -> Dim:
    return dim if isinstance(dim, int) else dim // math.gcd(*dim.terms.values())


def _row_layouts(rows: Shape) -> Iterator[tuple[Dim, int, Dim, int]]:
    """The batch, the heads, the queries, and how many of the heads vary faster than the queries."""
    batch = _symbolic_part(rows[0]) if len(rows) > 2 or (len(rows) == 2 and not isinstance(rows[0], int)) else 1
    places = [(rows[-1], 1), (rows[min(1, len(rows) - 1)], None)]
    for sequence, inner in places + ([(rows[2], rows[3])] if len(rows) == 4 else []):
        heads = expr.product(rows) // (batch * _symbolic_part(sequence))
        if isinstance(heads, int) and heads > 0 and isinstance(inner, int | None):
            yield batch, heads, _symbolic_part(sequence), inner or heads


def _without_shift(analysis: Analysis, value: ir.Value) -> ir.Value | None:
    """`x` for `x - max(x)` over the last axis, which a Softmax does not notice."""
    node = value.producer()
    peak = input_of(node, 1).producer() if node is not None and op_name(node) == "Sub" else None
    if node is None or peak is None or op_name(peak) != "ReduceMax" or peak.inputs[0] is not node.inputs[0]:
        return None
    op = analysis.op(peak)
    return node.inputs[0] if op.reduced_axes() == [len(op.shape()) - 1] and op.attr("keepdims", 1) else None


@dataclass(frozen=True)
class _Logits:
    """The Softmax's input: the scores, and perhaps one more column, which were joined and then cast by `casts`."""

    scores: ir.Value
    sink: ir.Value | None = None
    casts: tuple[ir.Node, ...] = ()


def _split_sink(analysis: Analysis, logits: ir.Value) -> _Logits:
    value = logits
    casts: list[ir.Node] = []
    while (node := value.producer()) is not None:
        if op_name(node) == "Concat" and len(node.inputs) == 2:
            op = analysis.op(node)
            if op.axis(op.attr("axis")) == len(op.shape()) - 1 and op.shape(1)[-1] == 1:
                return _Logits(input_of(node, 0), node.inputs[1], tuple(casts))
        if op_name(node) == "Cast":
            casts.append(node)
        earlier = node.inputs[0] if op_name(node) == "Cast" else _without_shift(analysis, value)
        if earlier is None:
            break
        value = earlier
    return _Logits(logits)


@dataclass(frozen=True)
class _Forward:
    """The way from the Softmax to the product in which `probabilities` weigh the values."""

    softmax: ir.Node
    product: ir.Node
    probabilities: ir.Value
    casts: tuple[ir.Node, ...]
    guards: tuple[ir.Node, ...]


def _zeroing(analysis: Analysis, node: ir.Node, value: ir.Value) -> bool:
    """Whether `node` is `Where(condition, 0, value)`, in either order."""
    if (
        op_name(node) != "Where"
        or value not in node.inputs[1:]
        or analysis.shape(node.outputs[0]) != analysis.shape(value)
    ):
        return False
    return scalar_of(analysis, node.inputs[1 if node.inputs[2] is value else 2]) == 0


def _forward(analysis: Analysis, softmax: ir.Node, keys: Dim, *, has_sink: bool) -> _Forward:
    value = softmax.outputs[0]
    guards: list[ir.Node] = []
    casts: list[ir.Node] = []
    while True:
        users = [user for user in value.consumers() if op_name(user) != "IsNaN" and user.graph is not None]
        if value.is_graph_output() or len(users) != 1:
            hint = "export without output_attentions, or remove that use from the graph"
            raise Miss("the attention probabilities are also used elsewhere, and the fused op does not give them", hint)
        (node,) = users
        if _is_contraction(node) and not has_sink and analysis.shape(value)[-1] == keys:
            return _Forward(softmax, node, value, tuple(casts), tuple(guards))
        result = node.outputs[0]
        if _zeroing(analysis, node, value):
            guards.append(node)
        elif has_sink and _drops_last_column(analysis, value, result):
            has_sink = False
        elif op_name(node) == "Cast":
            casts.append(node)
        elif op_name(node) not in RESHAPES or analysis.shape(result)[-1] != analysis.shape(value)[-1]:
            raise Miss(
                f"{node.op_type} node {node.name!r} changes the probabilities before they weigh the values", REEXPORT
            )
        value = result


def _drops_last_column(analysis: Analysis, value: ir.Value, result: ir.Value) -> bool:
    *rows, columns = analysis.shape(value)
    fact = analysis.facts[result]
    if fact.view is None or fact.shape != (*rows, columns - 1):
        return False
    at = variables(fact.shape)
    return fact.view(at) == at


def _read(walk: _Walk, axes: Axes, inner_heads: int, logits: _Logits, forward: _Forward) -> Core:
    analysis = walk.analysis
    order = (axes.b, axes.h // inner_heads, axes.s, axes.h % inner_heads)
    extents = (extent(axes.b), axes.heads // inner_heads, extent(axes.s), inner_heads)

    def located(value: ir.Value) -> Index:
        return (*reshaped(order, extents, analysis.shape(value)[:-1]), axes.t)

    found = _backward(walk, Place(logits.scores, located(logits.scores)))
    left, right, d = factors_of(analysis, found.product, "d")
    axes = replace(axes, d=d)
    query, key = (right, left) if expr.mentions(left.at, axes.t) else (left, right)

    slot = forward.product.inputs.index(forward.probabilities)
    *letters, result = subscripts(analysis, forward.product)
    known = dict(zip(letters[slot], located(forward.probabilities), strict=True))
    channel = only_new_letter(forward.product, letters[1 - slot], known)
    values = input_of(forward.product, 1 - slot)
    known[channel] = expr.index("d", analysis.shape(values)[letters[1 - slot].index(channel)])
    output = element_at(analysis, forward.product.outputs[0], result, known)
    guards = [_guard(analysis, Place(node.outputs[0], located(node.outputs[0]))) for node in forward.guards]
    users = output.value.consumers()
    if len(users) == 1 and not output.value.is_graph_output() and _zeroing(analysis, users[0], output.value):
        after = Place(users[0].outputs[0], output.at)
        guards.append(replace(_guard(analysis, after), result=after))
    guards = [replace(each, scores=found.product.value, probabilities=forward.softmax.outputs[0]) for each in guards]
    sink_place = None if logits.sink is None else Place(logits.sink, (*located(logits.scores)[:-1], 0))
    value = element_at(analysis, values, letters[1 - slot], known)
    core = Core(axes, query, key, value, output, found.scale, known[channel], found.terms, tuple(guards))
    core = replace(core, softcap=found.softcap, sink=sink_place, inner_heads=inner_heads % axes.heads or 1)
    split, heads = core.split_heads(output)
    if earliest_whole(analysis, [split], (axes.b, *heads, axes.s, core.channel)) is None:
        raise Miss("the probabilities are not summed over the keys", REEXPORT)
    return core


def _guard(analysis: Analysis, place: Place) -> Guard:
    return Guard(operand(analysis, place, 0), zero_when=scalar_of(analysis, place.node.inputs[1]) == 0)


@dataclass(frozen=True)
class _Walk:
    """What may be stepped over on the way back from the Softmax."""

    analysis: Analysis
    key: Dim  # the index variable of the keys
    storage: ir.DataType  # the values' type: the fused op may leave out a rounding to it, or to a wider one
    may_shift: bool  # whether the Softmax would not notice a number that is added to a whole row here


@dataclass(frozen=True)
class _Scores:
    product: Place
    scale: float
    terms: tuple[Term, ...] = ()
    softcap: float = 0.0


def _hiding_number(analysis: Analysis, value: ir.Value) -> float | None:
    """The one number that fills `value`, if that is low enough to hide a key."""
    origin = follow(analysis, Place(value, (0,) * len(analysis.shape(value))), {"Expand"})[-1].value
    number = scalar_of(analysis, origin)
    return number if number is not None and number <= HIDDEN else None


def _floored(walk: _Walk, place: Place) -> _Scores | None:
    """Read `Max(scores, floor)` or `Where(condition, scores, floor)`, in either order."""
    analysis = walk.analysis
    first = 1 if place.op == "Where" else 0
    if len(place.node.inputs) != first + 2:
        return None
    for slot, other in ((first, first + 1), (first + 1, first)):
        floor = _hiding_number(analysis, input_of(place.node, other))
        if floor is None:
            continue
        inner = _backward(walk, operand(analysis, place, slot))
        if floor * place.factor > HIDDEN:
            return None
        if place.op == "Where":
            term = Term(operand(analysis, place, 0), keep=slot == 1, fill=floor * place.factor)
        else:
            term = Term(operand(analysis, place, other), is_floor=True)
        return replace(inner, terms=(*inner.terms, term))
    return None


def _unshifted(walk: _Walk, place: Place) -> Place | None:
    """`place` before its row's maximum was subtracted, if that row runs over the keys."""
    if not walk.may_shift or expr.mentions(place.at[:-1], walk.key):
        return None
    value = _without_shift(walk.analysis, place.value)
    return None if value is None else replace(place, value=value)


def _backward(walk: _Walk, place: Place) -> _Scores:
    """Walk from the Softmax's input to the product of queries and keys, collecting what is applied on the way."""
    analysis = walk.analysis
    while True:
        dtype = analysis.facts[place.value].dtype
        rounding = dtype if holds(dtype, walk.storage) else None
        earlier = step_back(analysis, place, SCALED - {"Concat"}, rounding) or _unshifted(walk, place)
        if earlier is None:
            break
        place = earlier
    if _is_contraction(place.value.producer()):
        return _Scores(place, place.factor)
    if not place.op:
        raise Miss("the scores do not come from a product of queries and keys", REEXPORT)
    node = place.node
    if place.op == "Tanh" and place.factor > 0:
        inner = _backward(replace(walk, may_shift=False), replace(operand(analysis, place, 0), factor=1.0))
        if not inner.terms and not inner.softcap:
            return replace(inner, scale=inner.scale * place.factor, softcap=place.factor)
    if place.op in ("Max", "Where") and place.factor > 0 and (floored := _floored(walk, place)):
        return floored
    if place.op in ("Add", "Sub"):
        misses = []
        for slot in (0, 1) if place.op == "Add" else (0,):
            term = operand(analysis, place, 1 - slot)
            try:
                inner = _backward(walk, operand(analysis, place, slot))
            except Miss as miss:
                misses.append(miss)
                continue
            signed = replace(term, factor=-term.factor) if place.op == "Sub" else term
            return replace(inner, terms=(*inner.terms, Term(signed)))
        raise misses[0]
    raise Miss(f"{node.op_type} node {node.name!r} changes the scores in a way that the op cannot express", REEXPORT)
