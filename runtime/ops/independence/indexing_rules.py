"""The dependences of ops that move elements: joins, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT, Index, Unknown, op_name
from runtime.graph.rules import pad_amounts
from runtime.graph.views import reshaped, with_axis
from runtime.ops import moe
from runtime.ops.independence.dependence import Carried, Dependences, any_index, own_index
from runtime.ops.independence.flow import Reader, Rule


def _concat(read: Reader) -> list[Dependences]:
    at = read.output_index()
    axis = read.op.axis(read.op.required("axis"), len(at))
    cache = appended_cache(read, axis)
    found: Dependences = ()
    start: Dim = 0
    for slot in read.slots():
        shape = read.op.shape(slot)
        if 0 in shape:
            continue
        found += read.element(slot, with_axis(at, axis, at[axis] - start))
        if cache is None:
            found += read.signs(at[axis] - start)
        start = start + shape[axis]
    return [tuple(each for each in found if each != cache)]


def appended_cache(read: Reader, axis: int) -> Carried | None:
    """The cache that this node extends by the new tokens. Its rows are those that the node was given earlier."""
    step = read.step
    extents = [read.op.shape(slot)[axis : axis + 1] for slot in read.slots()]
    if extents != [(step.past,), (step.sequence,)]:
        return None
    state, _ = step.source(read.value(0))
    if state not in step.successors:
        return None
    present, at = step.source(step.successors[state])
    is_whole = expr.product(step.analysis.shape(step.successors[state])) == expr.product(read.output_shape())
    if present is not read.op.node.outputs[0] or not is_whole or expr.as_atom(at[axis]) is None:
        return None
    return Carried(state)


def _pad(read: Reader) -> list[Dependences]:
    if read.op.attr("mode", "constant") != "constant":
        raise Unknown
    at = [position - pad.before for position, pad in zip(read.output_index(), pad_amounts(read.op), strict=True)]
    beyond = [position - dim for position, dim in zip(at, read.op.shape(), strict=True)]
    return [read.element(0, at) + read.signs(*at, *beyond) + (read.whole(2) if read.op.has(2) else ())]


def _triangle(read: Reader) -> list[Dependences]:
    at = read.output_index()
    diagonal = read.op.values(1)[0] if read.op.has(1) else 0
    above = at[-1] - at[-2] - diagonal
    return [read.element(0, at) + read.signs(above if read.op.attr("upper", 1) else -above)]


def _one_hot(read: Reader) -> list[Dependences]:
    at = list(read.output_index())
    position = at.pop(read.op.axis(read.op.attr("axis", -1), len(at)))
    return [read.element(0, at) + read.numbers(position) + read.whole(1) + read.whole(2)]


def _coordinate(read: Reader, at: Index) -> tuple[Reader, int, Index]:
    """Where an element of the indices is to be read: a node, a slot and an index.

    The coordinates of a GatherND are stacked by a Concat. Reading before it tells them apart.
    """
    value, source_at = read.step.source(read.value(1), at)
    node = value.producer()
    if node is not None and op_name(node) == "Concat":
        stack = Reader(read.flow, read.step.analysis.op(node))
        axis = stack.op.axis(stack.op.required("axis"), len(source_at))
        part = source_at[axis]
        if isinstance(part, int) and all(stack.op.shape(slot)[axis : axis + 1] == (1,) for slot in stack.slots()):
            return stack, part, with_axis(source_at, axis, 0)
    return read, 1, at


def _known_index(read: Reader, at: Index) -> Dim | None:
    """An element of the indices, if it is known and counts from the front."""
    source, slot, at = _coordinate(read, at)
    formula = source.formula(slot, at)
    return formula if formula is not None and expr.nonnegative(formula) else None


def _index_element(read: Reader, at: Index) -> Dependences:
    source, slot, at = _coordinate(read, at)
    return source.element(slot, at)


def _lookup(read: Reader, at: Sequence[Dim], picks: dict[int, Index]) -> Dependences:
    """An element of the first input. Along each axis in `picks`, its position is that element of the second."""
    found: Dependences = ()
    unknown_axes = []
    for axis, index_at in picks.items():
        position = _known_index(read, index_at)
        if position is None:
            found += _index_element(read, index_at)
            unknown_axes.append(axis)
        else:
            at = with_axis(at, axis, position)
    return found + read.across(0, at, unknown_axes)


def _gather(read: Reader) -> list[Dependences]:
    axis = read.op.axis(read.op.attr("axis", read.op.attr("gather_axis", 0)))
    at = read.output_index()
    end = axis + len(read.op.shape(1))
    found = _lookup(read, (*at[:axis], 0, *at[end:]), {axis: at[axis:end]})
    for slot in read.slots(2):  # the scales and zero points of a quantized table
        found += read.whole(slot)
    return [found]


def _gather_elements(read: Reader) -> list[Dependences]:
    at = read.output_index()
    return [_lookup(read, at, {read.op.axis(read.op.attr("axis", 0)): at})]


def _coordinates(read: Reader) -> int:
    """How many axes each index of a GatherND or a ScatterND has."""
    depth = read.op.shape(1)[-1]
    if not isinstance(depth, int):
        raise Unknown
    return depth


def _gather_nd(read: Reader) -> list[Dependences]:
    at = read.output_index()
    outer = len(read.op.shape(1)) - 1
    shared = read.op.attr("batch_dims", 0)
    depth = _coordinates(read)
    picks = {shared + part: (*at[:outer], part) for part in range(depth)}
    return [_lookup(read, (*at[:shared], *[0] * depth, *at[outer:]), picks)]


def _scatter_elements(read: Reader) -> list[Dependences]:
    at = read.output_index()
    axis = read.op.axis(read.op.attr("axis", 0))
    extents = zip(at, read.op.shape(1), strict=True)
    covered = [extent - 1 - position for other, (position, extent) in enumerate(extents) if other != axis]
    target = read.numbers(at[axis], read.op.shape()[axis]) + read.signs(*covered)
    return [read.element(0, at) + read.across(1, at, [axis]) + read.across(2, at, [axis]) + target]


def _scatter_nd(read: Reader) -> list[Dependences]:
    """Any update may land on an element, except along an axis whose coordinate is the update's own index."""
    at = read.output_index()
    outer_shape = read.op.shape(1)[:-1]
    own = own_index(outer_shape)
    depth = _coordinates(read)
    update = [any_index(axis, extent) for axis, extent in enumerate(outer_shape)]
    free_parts = []
    for part in range(depth):
        coordinate = _known_index(read, (*own, part))
        axis = own.index(coordinate) if isinstance(coordinate, expr.Expr) and coordinate in own else None
        if axis is not None and outer_shape[axis] == read.op.shape()[part] and update[axis] not in at:
            update[axis] = at[part]
        else:
            free_parts.append(part)
    found = read.element(0, at) + read.element(2, (*update, *at[depth:]))
    found += read.numbers(*(extent for extent, position in zip(outer_shape, update, strict=True) if position not in at))
    for part in free_parts:
        found += _index_element(read, (*update, part)) + read.numbers(at[part], read.op.shape()[part])
    return [found]


def _tensor_scatter(read: Reader) -> list[Dependences]:
    at = read.output_index()
    axis = read.op.axis(read.op.attr("axis", -2))
    offsets = read.element(2, at[:1]) if read.op.has(2) else ()
    return [read.element(0, at) + read.across(1, at, [axis]) + offsets + read.numbers(at[axis])]


def _experts(read: Reader) -> list[Dependences]:
    """Each token goes through the experts that its own row of the router's scores names."""
    at = read.output_index()
    shape = read.output_shape()
    scores = read.op.shape(1)
    row = reshaped(at[:-1], shape[:-1], scores[:-1])
    found = read.across(0, at, [len(at) - 1])
    for slot in read.slots(1):
        by_token = slot in (moe.SCORES, moe.ROUTER_WEIGHTS)
        found += read.across(slot, (*row, 0), [len(row)]) if by_token else read.whole(slot)
    return [found]


def _group_router(read: Reader) -> list[Dependences]:
    """Each token's scores come from its own logits."""
    token = reshaped(read.output_index()[:1], read.output_shape()[:1], read.op.shape()[:-1])
    found = read.across(0, (*token, 0), [len(token)])
    for slot in read.slots(1):
        found += read.whole(slot)
    return [found]


def _range(read: Reader) -> list[Dependences]:
    return [read.whole(0) + read.whole(2) + read.numbers(*read.output_index())]


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": lambda _: [()],
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
    f"{MICROSOFT}.GatherBlockQuantized": _gather,
    f"{MICROSOFT}.MoE": _experts,
    f"{MICROSOFT}.MoEGroupRouter": _group_router,
    f"{MICROSOFT}.QMoE": _experts,
}
