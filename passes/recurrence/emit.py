"""Build the GatedDeltaNet node of a recurrence, and lay its results out as the old ones were.

The L2 norm of queries and keys stays outside the node, whose epsilon is not the one that models use. So do the gates'
activations, which the planner computes inside the kernel all the same.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from passes.attention.core import TYPES
from passes.axes import MOVES, SCALED, Place, earliest_whole, extent, follow, gather_axes, group_size, scatter_axes
from passes.builder import Builder, by_slot
from passes.log import Miss
from passes.recurrence.core import STAYS, Recurrence
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.facts import MICROSOFT
from runtime.graph.views import with_axis
from runtime.ops.gdn import OP_TYPE, Slot
from runtime.ops.gdn.geometry import UPDATE_RULES

_FLOAT = ir.DataType.FLOAT


def emit(build: Builder, recurrence: Recurrence) -> ir.Node:
    axes = recurrence.axes
    given = recurrence.operands
    first_query = follow(build.analysis, given["query"], SCALED)[-1]
    first_key = follow(build.analysis, given["key"])[-1]
    group = group_size(axes.h, first_query, first_key)
    query, factor = _operand(build, given["query"], axes.of_role("query"), axes.h, group, through=SCALED)
    key, _ = _operand(build, given["key"], axes.of_role("key"), axes.h, group)
    value, _ = _operand(build, given["value"], axes.of_role("value"), axes.h)
    dtype = build.facts[value].dtype
    if dtype not in TYPES:
        raise Miss("the values are not float32, float16 or bfloat16", "export in one of these types")
    inputs = {Slot.QUERY: build.cast(query, dtype), Slot.KEY: build.cast(key, dtype), Slot.VALUE: value}
    for role, slot in (("decay", Slot.DECAY), ("beta", Slot.BETA), ("state", Slot.STATE)):
        if role not in given:
            continue
        is_per_head = role == "decay" and not expr.mentions(given[role].at, axes.k)
        layout = axes.each_token() if is_per_head else axes.of_role(role)
        inputs[slot] = build.cast(_operand(build, given[role], layout, axes.h)[0], _FLOAT)
    if "state" not in given:
        inputs[Slot.STATE] = build.expand(build.constant(0, _FLOAT), [extent(axis) for axis in axes.state])
    rule = UPDATE_RULES["decay" in given, "beta" in given]
    scale = recurrence.scale * factor
    return build.node(OP_TYPE, by_slot(inputs), domain=MICROSOFT, outputs=2, update_rule=rule, scale=scale)


def replacements(build: Builder, recurrence: Recurrence, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """The old results, each with the value that takes its place."""
    axes = recurrence.axes
    output = recurrence.output
    swaps = {output.value: scatter_axes(build, node.outputs[0], axes.of_role("value"), output)}
    if recurrence.present is not None:
        kept = expr.index("kv", extent(axes.h) // recurrence.repeats)
        state = build.slice(node.outputs[1], 1, 0, extent(axes.h), recurrence.repeats)
        place = recurrence.present.where(axes.h, kept * recurrence.repeats)
        swaps[place.value] = scatter_axes(build, state, (axes.b, kept, axes.v, axes.k), place)
    return swaps


def _operand(
    build: Builder, place: Place, layout: Sequence[Dim], head: Dim, group: int = 1, through: Collection[str] = MOVES
) -> tuple[ir.Value, float]:
    """An operand, traced far back, with the axes of `layout` and every `group`-th head; and its factor."""
    chain = follow(build.analysis, place, through)
    slot = layout.index(head)
    (heads,) = expr.fixed([extent(head)])
    for run in dict.fromkeys((group_size(head, chain[-1]), group)):  # heads that are equal at the source
        coarse = expr.index("kv", heads // run)
        axes = with_axis(layout, slot, coarse) if head != 0 else layout
        source = earliest_whole(build.analysis, [each.where(head, coarse * run) for each in chain], axes)
        value = None if source is None else gather_axes(build, source, [[axis] for axis in axes])
        if source is None or value is None:
            continue
        if run != group:
            picks = build.constant(np.arange(heads // group) * group // run)
            value = build.op("Gather", value, picks, axis=slot)
        return value, source.factor
    raise Miss("an operand is not laid out by token and head", STAYS)
