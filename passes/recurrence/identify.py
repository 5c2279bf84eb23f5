"""Guess by numbers which rule a region computes, and which of its inputs is which. `proof.py` then settles it.

The region runs once on small random inputs. Each way to assign roles and axes is then tried with the float64 reference.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
import onnx_ir as ir

from passes.axes import Place, extent, follow
from passes.probing import Lengths, Prober, Scenario
from passes.recurrence.core import Axes, Recurrence, read_array
from passes.recurrence.regions import CONTROL_FLOW, Region
from runtime.graph import expr
from runtime.graph.expr import Dim
from runtime.graph.inference import Analysis
from runtime.graph.views import VIEWS
from runtime.ops.accuracy import relative_error
from runtime.ops.gdn.reference import recur

_MATCH = 1e-4  # a wrong assignment is off by a thousand times more
# By the number of per-token inputs.
_GATES: dict[int, list[tuple[str, ...]]] = {3: [()], 4: [("decay",), ("beta",)], 5: [("decay", "beta")]}


@dataclass(frozen=True)
class _Sample:
    """The region's inputs and results in one run."""

    sizes: Mapping[str, int]
    arrays: Mapping[ir.Value, np.ndarray]

    def first_request(self, place: Place, axes: Sequence[Dim]) -> np.ndarray:
        return read_array(self.arrays[place.value], place, axes, self.sizes)[0]


def identify(prober: Prober, region: Region) -> Recurrence | None:
    if len(region.inputs) not in _GATES:
        return None
    analysis = prober.analysis
    batch, heads, rows, columns = analysis.shape(region.past)
    sources = [*region.inputs, *([region.past] if region.is_fed else [])]
    sample = _sample(prober, region, sources)
    for keys_first in (True, False):
        key_size, value_size = (rows, columns) if keys_first else (columns, rows)
        axes = Axes.of(batch, region.sequence, heads, key_size, value_size)
        at = (axes.b, axes.h, axes.k, axes.v) if keys_first else axes.state
        present = Place(region.present, at) if region.present else None
        outputs = _layouts(analysis, region.output, axes.of_role("value"))
        for operands, output in product(_assignments(analysis, region, axes), outputs):
            operands["state"] = Place(region.past, at)
            scale = _fit(sample, axes, operands, output, present)
            if scale is not None:
                roles = {place.value: role for role, place in operands.items() if place.value in sources}
                return Recurrence(axes, operands, output, present, scale, roles, _form(region))
    return None


def _form(region: Region) -> str:
    if region.anchor.op_type in CONTROL_FLOW:
        return region.anchor.op_type
    return "one step" if region.sequence == 1 else "unrolled"


def _sample(prober: Prober, region: Region, sources: Sequence[ir.Value]) -> _Sample:
    batch, _, rows, columns = prober.analysis.shape(region.past)
    values = [*sources, region.past, region.output, *([region.present] if region.present else [])]
    size = max(expr.fixed((rows, columns))) ** -0.5
    fills = dict.fromkeys(region.inputs, lambda random, shape: random.uniform(-size, size, shape))
    scenario = Scenario("identification", 2, 3, 0, fills=fills)
    lengths = Lengths(batch, region.sequence, region.sequence)
    _, probe = prober.run_accepted(prober.region(values, sources), lengths, scenario)
    return _Sample(probe.sizes, dict(zip(values, probe.results, strict=True)))


def _layouts(analysis: Analysis, value: ir.Value, axes: Sequence[Dim]) -> list[Place]:
    """Every way in which the axes of `value` can be these."""
    shape = analysis.shape(value)
    places = []
    for order in permutations(axis for axis in axes if axis != 0):
        if [extent(axis) for axis in order] == [dim for dim in shape if dim != 1]:
            remaining = iter(order)
            places.append(Place(value, tuple(0 if dim == 1 else next(remaining) for dim in shape)))
    return places


def _assignments(analysis: Analysis, region: Region, axes: Axes) -> Iterator[dict[str, Place]]:
    def places(role: str, source: ir.Value) -> list[Place]:
        layouts = [axes.each_token(), axes.of_role(role)] if role == "decay" else [axes.of_role(role)]
        views = [view for layout in layouts for view in _layouts(analysis, region.inputs[source], layout)]
        return [place for view in views for place in follow(analysis, view, {*VIEWS, "Cast"}) if place.value is source]

    for gates in _GATES[len(region.inputs)]:
        roles = ("query", "key", "value", *gates)
        options = {(role, source): places(role, source) for role in roles for source in region.inputs}
        for sources in permutations(region.inputs):
            for chosen in product(*(options[pair] for pair in zip(roles, sources, strict=True))):
                yield dict(zip(roles, chosen, strict=True))


def _fit(
    sample: _Sample, axes: Axes, operands: Mapping[str, Place], output: Place, present: Place | None
) -> float | None:
    """The scale at which the rule gives the region's results, if there is one."""
    given = {role: sample.first_request(place, axes.of_role(role)) for role, place in operands.items()}
    outputs, state, _ = recur(
        query=given["query"],
        key=given["key"],
        value=given["value"],
        decay=given.get("decay"),
        beta=given.get("beta"),
        state=given["state"],
        scale=1.0,
    )
    if present is not None and relative_error(sample.first_request(present, axes.state), state) > _MATCH:
        return None
    actual = sample.first_request(output, axes.of_role("value"))
    scale = float((actual * outputs).sum() / max((outputs * outputs).sum(), 1e-300))
    (key_size,) = expr.fixed([extent(axes.k)])
    scale = next((usual for usual in (1.0, key_size**-0.5) if abs(scale / usual - 1) < 1e-6), scale)
    return scale if scale and relative_error(actual, scale * outputs) < _MATCH else None
