"""Classify a mask by what it computes, on probes that reach past every constant in it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.attention.core import MASKED, STAYS, Axes, Guard, Term
from passes.axes import gather_earliest
from passes.builder import Builder
from passes.log import Miss
from passes.probing import Lengths, Probe, Prober
from runtime.graph.facts import Unknown
from runtime.ops.host import HostError

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Mask:
    """What is left after `causal` and `window` is either the `padding` input, or a whole `bias`, or nothing."""

    causal: bool
    window: int | None = None
    padding: ir.Value | None = None
    bias: ir.Value | None = None
    idle_guards: frozenset[int] = frozenset()  # those that touch only padding


def total_bias(build: Builder, terms: Sequence[Term], axes: Axes) -> ir.Value:
    """The sum of the terms as `[batch, heads, queries, keys]` in float32, with size 1 where it does not vary."""
    total = None
    for term in terms:
        value = gather_earliest(build, term.place, axes.scores)
        if value is None:
            raise Miss("the mask does not line up with the scores", STAYS)
        if term.keep is not None:
            fills = [build.constant(fill, _FLOAT) for fill in (0, np.finfo(np.float32).min)]
            value = build.op("Where", value, *(fills if term.keep else fills[::-1]))
        value = build.cast(value, _FLOAT)
        if term.keep is None and term.place.factor != 1:
            value = build.op("Mul", value, build.constant(term.place.factor, _FLOAT))
        total = value if total is None else build.op("Add", total, value)
    return total or build.constant(np.zeros((1, 1, 1, 1)), _FLOAT)


class MaskReader:
    def __init__(self, build: Builder, prober: Prober) -> None:
        self._build, self._prober = build, prober
        self._known: dict[Hashable, Mask | Miss] = {}

    def read(
        self, axes: Axes, terms: Sequence[Term], guards: Sequence[Guard], slots: ir.Value | None, causal: bool
    ) -> Mask:
        """`slots` says where a static cache is written. With `causal`, the op itself hides later keys."""
        is_activation = self._prober.is_activation
        if any(is_activation(term.place.value) for term in terms):
            raise Miss("the mask depends on the activations", "none needed: a learned bias stays as it is")
        conditions = [gather_earliest(self._build, guard.condition, axes.scores) for guard in guards]
        probed = {index: value for index, value in enumerate(conditions) if value and not is_activation(value)}
        zero_when = {index: guards[index].zero_when for index in probed}
        total = total_bias(self._build, terms, axes)
        key = (total, tuple(probed.items()), tuple(zero_when.values()), slots, causal, axes.lengths)
        if key not in self._known:
            try:
                self._known[key] = self._classify(axes.lengths, total, probed, zero_when, slots, causal)
            except Miss as miss:
                self._known[key] = miss
            except (HostError, Unknown) as error:
                self._known[key] = Miss(
                    f"the mask cannot be evaluated: {error}", "check that onnxruntime runs the model"
                )
        found = self._known[key]
        if isinstance(found, Miss):
            raise found
        return found

    def _classify(
        self,
        lengths: Lengths,
        total: ir.Value,
        guards: dict[int, ir.Value],
        zero_when: dict[int, bool],
        slots: ir.Value | None,
        forced: bool,
    ) -> Mask:
        prober = self._prober
        region = prober.region([total, *guards.values(), *([slots] if slots else [])])
        probes, complete = prober.thorough(region, lengths)
        if not probes:
            raise Miss("the mask's own graph rejects every probe", "name the inputs' purposes with --role")
        if slots is not None and not all(map(_writes_after_past, probes)):
            raise Miss("the static cache is not written right after its past", "export with a growing cache")
        grids = [_Grid(probe, forced, static=slots is not None) for probe in probes]
        causal = all(grid.hides_future() for grid in grids)
        idle = frozenset(
            index
            for slot, index in enumerate(guards, 1)
            if not any(((g.probe.results[slot] == zero_when[index]) & g.shown & g.rows(causal)).any() for g in grids)
        )
        read = prober.data_inputs(region)
        masks = [value for value in read if prober.role(value) == "mask"]
        offsets = ("past_length", "positions") if slots is not None else ()
        if complete and len(masks) < 2 and all(prober.role(value) in ("mask", *offsets) for value in read):
            reach = max(grid.reach() for grid in grids) if causal else None
            for window in dict.fromkeys((None, reach)):
                for padding in (None, *masks):
                    if all(grid.equals(causal, window, padding is not None) for grid in grids):
                        return Mask(causal, window, padding, None, idle)
        return Mask(causal, None, None, total, idle)


def _writes_after_past(probe: Probe) -> bool:
    slots = probe.results[-1]
    return bool((slots == probe.past + np.arange(slots.shape[1])).all())


class _Grid:
    """A probed mask as `[batch, heads, queries, keys]`."""

    def __init__(self, probe: Probe, forced: bool, *, static: bool) -> None:
        self.probe = probe
        keys = probe.present.shape[1]
        past = probe.past if static else keys - probe.sequence
        self.distance = (past + np.arange(probe.sequence, dtype=np.int32)[:, None] - np.arange(keys, dtype=np.int32))[
            None, None
        ]
        self.keys = probe.present[:, None, None, :]
        bias = np.broadcast_to(probe.results[0], np.broadcast_shapes(probe.results[0].shape, self.distance.shape))
        self.bias = np.where(self.distance < 0, np.float32(-np.inf), bias) if forced else bias
        peak = self.bias.max(-1, keepdims=True)
        with np.errstate(invalid="ignore", over="ignore"):
            self.shown = ~(self.bias - peak <= MASKED / 2) & ~(peak <= MASKED)

    def rows(self, causal: bool) -> np.ndarray | np.bool_:
        """The queries whose results are specified. An encoder's padding attends like any other token."""
        real = self.probe.real_queries
        return real[:, None, :, None] if causal and real.shape[1] == self.probe.sequence else np.True_

    def hides_future(self) -> bool:
        return not (self.shown & (self.distance < 0) & self.rows(True)).any()

    def reach(self) -> int:
        """How many keys back a real query sees, its own included."""
        seen = (self.shown & self.rows(True)).any((0, 1))
        return int(self.distance[0, 0][seen].max(initial=0)) + 1

    def equals(self, causal: bool, window: int | None, padding: bool) -> bool:
        shown = self.keys if padding else np.True_
        if causal:
            shown = shown & (self.distance >= 0) & (window is None or self.distance < window)
        return bool((np.where(shown, self.bias == 0, self.bias <= MASKED) | ~self.rows(causal)).all())
