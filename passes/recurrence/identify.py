"""Establish by numbers which rule a region computes, and which of its inputs is which.

The region runs once on small random inputs. Each way to assign roles and axes is then tried with the float64 reference.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import onnx_ir as ir

from passes.axes import Place, extent, follow
from passes.probing import Lengths, Probe, Prober, Scenario
from passes.recurrence.core import Axes, Recurrence
from passes.recurrence.regions import CONTROL_FLOW, Region
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS
from runtime.ops.accuracy import relative_error
from runtime.ops.gdn.reference import recur

_MATCH = 1e-4  # a wrong assignment is off by a thousand times more
_SCENARIO = Scenario("identification", 2, 3, 0)


def _layouts(analysis: Analysis, value: ir.Value, axes: Sequence[Dim]) -> list[Place]:
    """Every way in which the axes of `value` can be these."""
    shape, real = analysis.shape(value), [axis for axis in axes if axis != 0]
    slots = [slot for slot, dim in enumerate(shape) if dim != 1]
    orders = [
        order for order in permutations(real) if [extent(axis) for axis in order] == [shape[slot] for slot in slots]
    ]
    return [
        Place(value, tuple(order[slots.index(slot)] if slot in slots else 0 for slot in range(len(shape))))
        for order in orders
    ]


def _assignments(analysis: Analysis, region: Region, axes: Axes) -> Iterator[dict[str, Place]]:
    shapes: dict[str, list[Dim]] = {
        "query": [axes.k],
        "key": [axes.k],
        "value": [axes.v],
        "decay": [0, axes.k],
        "beta": [0],
    }
    options = {
        (role, source): [
            next(place for place in follow(analysis, layout, {*VIEWS, "Cast"}) if place.value is source)
            for channel in channels
            for layout in _layouts(analysis, view, axes.each_token(channel))
        ]
        for role, channels in shapes.items()
        for source, view in region.inputs.items()
    }
    for gates in permutations(("decay", "beta"), len(region.inputs) - 3):
        if gates != ("beta", "decay"):
            roles = ("query", "key", "value", *gates)
            for sources in permutations(region.inputs):
                for places in product(*(options[pair] for pair in zip(roles, sources, strict=True))):
                    yield dict(zip(roles, places, strict=True))


class _Run:
    """The region's inputs and results, read in any arrangement."""

    def __init__(self, probe: Probe, values: Sequence[ir.Value]) -> None:
        self._sizes, self._arrays = probe.sizes, dict(zip(values, probe.results, strict=True))

    def read(self, place: Place, axes: Sequence[Dim], names: str) -> np.ndarray:
        """The first request."""
        grid = np.indices([1, *(expr.evaluate(extent(axis), self._sizes) for axis in axes[1:])], sparse=True)
        known = {**self._sizes, **dict(zip(names, grid, strict=True))}
        picked = self._arrays[place.value][tuple(expr.evaluate(position, known) for position in place.at)]
        return np.broadcast_to(picked, np.broadcast_shapes(*(each.shape for each in grid)))[0]


def identify(prober: Prober, region: Region) -> Recurrence | None:
    analysis, (batch, heads, rows, columns) = prober.analysis, prober.analysis.shape(region.past)
    if not 3 <= len(region.inputs) <= 5:
        return None
    sources = [*region.inputs, *([region.past] if region.past.is_graph_input() else [])]
    values = [*sources, region.past, region.output, *([region.present] if region.present else [])]
    size = max(expr.fixed((rows, columns))) ** -0.5
    fills = dict.fromkeys(region.inputs, lambda random, shape: random.uniform(-size, size, shape))
    run = _Run(
        prober.run_accepted(
            prober.region(values, sources),
            Lengths(batch, region.sequence, region.sequence),
            replace(_SCENARIO, fills=fills),
        )[1],
        values,
    )
    form = (
        region.anchor.op_type
        if region.anchor.op_type in CONTROL_FLOW
        else "one step"
        if region.sequence == 1
        else "unrolled"
    )
    for keys_first in (True, False):
        axes = Axes.of(batch, region.sequence, heads, *((rows, columns) if keys_first else (columns, rows)))
        at = (axes.b, axes.h, *((axes.k, axes.v) if keys_first else (axes.v, axes.k)))
        present = Place(region.present, at) if region.present else None
        for operands in _assignments(analysis, region, axes):
            operands["state"] = Place(region.past, at)
            for output in _layouts(analysis, region.output, axes.each_token(axes.v)):
                if (scale := _fit(run, axes, operands, output, present)) is not None:
                    roles = {place.value: role for role, place in operands.items() if place.value in sources}
                    return Recurrence(axes, operands, output, present, scale, roles, form)
    return None


def _fit(run: _Run, axes: Axes, operands: dict[str, Place], output: Place, present: Place | None) -> float | None:
    """The scale at which the rule gives the region's results, if there is one."""
    arrays: dict[str, np.ndarray | None] = {"decay": None, "beta": None}
    for role, place in operands.items():
        channel, name = (axes.v, "v") if role == "value" else (axes.k, "k") if role != "beta" else (0, "k")
        read = (
            run.read(place, axes.state, "bhvk")
            if role == "state"
            else run.read(place, axes.each_token(channel), f"bsh{name}")
        )
        arrays[role] = read[..., 0] if role == "beta" else read
    outputs, state, _ = recur(**arrays, scale=1.0)  # type: ignore[arg-type]
    if present is not None and relative_error(run.read(present, axes.state, "bhvk"), state) > _MATCH:
        return None
    actual = run.read(output, axes.each_token(axes.v), "bshv")
    scale = float((actual * outputs).sum() / max((outputs * outputs).sum(), 1e-300))
    usual = (1.0, expr.fixed([extent(axes.k)])[0] ** -0.5)
    scale = next((round_one for round_one in usual if abs(scale / round_one - 1) < 1e-6), scale)
    return scale if scale and relative_error(actual, scale * outputs) < _MATCH else None
