"""Where changed rows leave a model, and where they come back as state. Each must stay in its own token's place."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from passes.padding.rows import Leak
from passes.padding.spread import Spread
from runtime.graph import expr
from runtime.graph.expr import Shape
from runtime.graph.interface import BATCH, PAST, Interface, Port
from runtime.graph.walk import operands
from runtime.ops import gqa
from runtime.ops.independence.dependence import Tokens, describe, own_index

_APPENDING_OPS = (gqa.OP_TYPE, "Attention", "Concat", "MultiHeadAttention")


def find_leaks(spread: Spread, interface: Interface) -> list[Leak]:
    """By induction over the calls: a cache that may get changed rows is taken to hold some already."""
    analysis = spread.step.analysis
    graph = analysis.model.graph
    outputs = {value.name: value for value in graph.outputs}
    inputs = {value.name: value for value in graph.inputs}
    successors = {inputs[name]: outputs[output] for name, output in interface.state.items()}
    downstream = _downstream(spread)
    caches = {}
    state = {}
    for value, successor in successors.items():
        if successor in downstream and (axes := _cache_axes(spread, interface.inputs[value.name or ""], successor)):
            at = own_index(analysis.shape(value))
            caches[successor] = axes
            state[value] = Tokens(at[axes[0]], at[axes[1]])
    leaks = spread.run(state)
    carried = set(successors.values())
    for value in graph.outputs:
        node = value.producer()
        if node is None or not (marks := spread.marks(value)):
            continue
        shape = analysis.shape(value)
        places = _cache_places(spread, shape, caches.get(value)) if value in carried else _result_places(spread, shape)
        if len(marks) > 1 or marks[0] not in places:
            reason = f"{describe(node)} may put the rows of padding tokens elsewhere in output {value.name!r}"
            leaks.append(Leak(node, reason))
    return leaks


def _downstream(spread: Spread) -> set[ir.Value]:
    facts = spread.step.analysis.facts
    found = {rows.node.outputs[0] for rows in spread.sources}
    for node in spread.step.nodes:
        if not found.isdisjoint(operands(node)):
            found.update(value for value in node.outputs if value in facts and facts[value].contents is None)
    return found


def _cache_axes(spread: Spread, port: Port, successor: ir.Value) -> tuple[int, int] | None:
    """The axes of the requests and of the slots, if an attention or a Concat adds a row for each token to the state."""
    shape = spread.step.analysis.facts[successor].shape
    if shape is None or len(shape) != len(port.shape):
        return None
    source, at = spread.step.source(successor)
    node = source.producer()
    if node is None or node.op_type not in _APPENDING_OPS:
        return None
    requests = port.shape.index(BATCH) if BATCH in port.shape else 0
    if PAST in port.shape:
        return requests, port.shape.index(PAST)
    is_present = node.op_type == gqa.OP_TYPE and source is not node.outputs[0]
    return (requests, own_index(shape).index(at[2])) if is_present and at[2] in own_index(shape) else None


def _cache_places(spread: Spread, shape: Shape, axes: tuple[int, int] | None) -> Iterator[Tokens]:
    """A cache holds the tokens from the first on, or the latest ones."""
    if axes is not None:
        at = own_index(shape)
        yield Tokens(at[axes[0]], at[axes[1]])
        yield Tokens(at[axes[0]], spread.canonical(spread.step.total - shape[axes[1]] + at[axes[1]]))


def _result_places(spread: Spread, shape: Shape) -> Iterator[Tokens]:
    """The tokens that an element of an output may stand for: by an axis of all or the latest tokens, or the last."""
    step = spread.step
    axes = list(zip(own_index(shape), map(spread.canonical, shape), strict=True))
    rows = [0] if step.batch == 1 else [position for position, size in axes if size == step.batch]
    if step.sequence != 1 and step.sequence in shape:
        slots = [step.past + position for position, size in axes if size == step.sequence]
    else:
        slots = [step.total - size + position for position, size in axes if expr.mentions([size], step.total)]
        slots = slots or [step.total - 1, *(step.total - size + position for position, size in axes[1:2])]
    slots += [position for position, size in axes if size == step.total]
    yield from (Tokens(row, slot) for row in rows for slot in slots)
    for position, size in axes:
        if size == step.batch * step.sequence:
            row, token = expr.unravel(position, (step.batch, step.sequence))
            yield Tokens(row, step.past + token)
