"""What probes show about a selecting mask: that the op can express it, and what it shows besides the picks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from passes.attention.core import MASKED, STAYS
from passes.check import Checker
from passes.log import Miss
from passes.probing import Lengths, Probe, Prober, Scenario
from passes.sparse.operands import Span
from passes.sparse.selection import PER_HEAD
from runtime.graph import expr
from runtime.ops.host import HostError

_SETTLED_ROLES = ("mask", "positions", "past_length")


@dataclass(frozen=True)
class Remainder:
    """A segment's mask apart from the picks.

    `reach` is how many keys back it shows without being picked: 0 for none, and None if no such bound is known.
    """

    reach: int | None = None
    is_window: bool = False  # it shows all of those keys, padding aside
    shows_picks: bool = False  # every picked key is visible, as far as it is not a later token


@dataclass(frozen=True)
class Findings:
    """`idle_guards` hold for no visible key. In `empty`, a real query sees no key, for which the op gives zeros."""

    idle_guards: frozenset[int]
    empty: tuple[Scenario, ...]


def _favouring_the_last(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Index scores with which every query picks the last key, if the model lets it."""
    scores = random.standard_normal(shape, np.float32)
    scores[..., -1:] += 100
    return scores


def _real(probe: Probe) -> np.ndarray:
    return probe.real_queries[:, None, :, None]


def _distances(probe: Probe, keys: np.ndarray) -> np.ndarray:
    return (probe.past + np.arange(probe.sequence))[:, None] - keys


def _shown(probe: Probe, bias: np.ndarray) -> np.ndarray:
    """The keys that real queries see, as `[batch, 1, queries, keys]`."""
    shown = (bias == 0) & _real(probe)
    if (~shown & ~(bias <= MASKED) & _real(probe)).any():
        raise Miss("the mask also adds a bias to the keys that it shows, and the op takes none", STAYS)
    if (shown != shown[:, :1]).any():
        raise PER_HEAD
    return shown[:, :1]


def _within(probe: Probe, shown: np.ndarray, span: Span) -> np.ndarray:
    start, size = (int(expr.evaluate(dim, probe.sizes)) for dim in (span.start, span.size))
    return shown[..., start : start + size] if shown.shape[-1] > 1 else np.repeat(shown, size, -1)


class Evidence:
    def __init__(self, prober: Prober, checker: Checker) -> None:
        self._prober, self._checker = prober, checker
        self._known: dict[Hashable, Findings] = {}
        self._remainders: dict[Hashable, list[Remainder]] = {}

    def _probes(
        self, outputs: Sequence[ir.Value], boundary: Sequence[ir.Value], lengths: Lengths
    ) -> tuple[list[Probe], bool]:
        """The probes, and whether they settle what the region does for every input."""
        try:
            region = self._prober.region(outputs, boundary)
        except HostError as error:
            raise Miss(f"the mask cannot be evaluated: {error}", "check that onnxruntime runs the model") from error
        probes, complete = self._prober.thorough(region, lengths, dict.fromkeys(boundary, _favouring_the_last))
        if not probes:
            raise Miss("the mask's own graph rejects every probe", "name the inputs' purposes with --role")
        return probes, complete and all(
            self._prober.role(v) in _SETTLED_ROLES for v in self._prober.data_inputs(region)
        )

    def examine(
        self,
        bias: ir.Value,
        rows: ir.Value | None,
        guards: Mapping[int, ir.Value],
        scores: Sequence[ir.Value],
        main: Span,
        lengths: Lengths,
        *,
        causal: bool,
    ) -> Findings:
        """Raises `Miss` unless the op can express the mask.

        `rows` are those that keys are gathered from, if they are. With `causal`, later keys are hidden anyway.
        """
        outputs = [bias, rows or bias, *guards.values()]
        key = (self._checker.structure(outputs, scores), tuple(guards), main, lengths, causal)
        if key not in self._known:
            idle, empty = set(guards), []
            for probe in self._probes(outputs, scores, lengths)[0]:
                shown = _shown(probe, probe.results[0])
                idle -= {index for index, holds in zip(guards, probe.results[2:], strict=True) if (holds & shown).any()}
                if (_real(probe) & ~shown.any(-1, keepdims=True)).any():
                    empty.append(replace(probe.scenario, name="no visible key"))
                if rows is None:
                    shown = _within(probe, shown, main)
                keys = np.arange(shown.shape[-1]) if rows is None else probe.results[1][:, None]
                if not causal and (shown & (_distances(probe, keys) < 0)).any():
                    raise Miss("queries can select later keys, and the op is causal", STAYS)
                ordered = np.sort(np.where(shown, keys, -1)) if rows else np.zeros(1)
                if ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
                    raise Miss("a key can be gathered twice, and the op takes each key once", STAYS)
            self._known[key] = Findings(frozenset(idle), tuple(empty[:1]))
        return self._known[key]

    def remainders(
        self, off: ir.Value, on: Sequence[ir.Value], spans: Sequence[Span], lengths: Lengths
    ) -> list[Remainder]:
        """`off` is the mask with nothing picked, and each of `on` with everything picked."""
        key = (off, tuple(on), tuple(spans), lengths)
        if key not in self._remainders:
            probes, settled = self._probes([off, *on], [], lengths)
            masks = [[_shown(probe, result) for result in probe.results] for probe in probes]
            if any(not np.array_equal(shown[1], other) for shown in masks for other in shown[2:]):
                raise Miss("it matters how often a key is selected, and the op takes each key once", STAYS)
            self._remainders[key] = [_remainder(probes, masks, span, span is spans[-1], settled) for span in spans]
        return self._remainders[key]


def _remainder(probes: list[Probe], masks: list[list[np.ndarray]], span: Span, main: bool, settled: bool) -> Remainder:
    reaches, shows_picks, bands = [], settled, []
    for probe, shown in zip(probes, masks, strict=True):
        off, *on = (_within(probe, each, span) for each in shown)
        distance = _distances(probe, np.arange(off.shape[-1])) if main else np.zeros(off.shape[-2:], int)
        reaches.append((off.shape[-1], int(distance[off.any((0, 1))].max(initial=-1)) + 1))
        shows_picks &= bool(on) and bool((on[0] | ~_real(probe) | (distance < 0)).all())
        bands += [(off, distance)] if probe.present.all() else []
    longest, reach = max(reaches)[0], max(reach for _, reach in reaches)
    bounded = any(found == reach for keys, found in reaches if keys < longest)  # it has stopped growing with the keys
    if reach and not (main and settled and bounded):
        return Remainder(None)
    is_window = reach > 0 and all((off == ((distance >= 0) & (distance < reach))).all() for off, distance in bands)
    return Remainder(reach, is_window, shows_picks)
