"""Compare an optimized model, on any backend, with its original on onnxruntime in float32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from passes.interface import describe
from runtime.cli.terminal import host_lines
from runtime.errors import FeedError, ModelError
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.graph.weight_data import weights
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostError, HostRegion
from runtime.ops.shape_rules import analyse
from runtime.session.feeds import check_feeds
from runtime.session.file_feeds import read_feeds
from runtime.session.inference_session import InferenceSession
from runtime.session.sample_feeds import sample_feeds, sample_tokens

_TOLERANCES = {ir.DataType.FLOAT16: 2e-2, ir.DataType.BFLOAT16: 1e-1, ir.DataType.UINT8: 2e-2, ir.DataType.INT8: 2e-2}
_TOLERANCE_FLOAT32 = 2e-4
# Each is the padding on the left of every row, then the name and the length of every step.
_SEQUENCES = (
    ((0, 0), (("prefill", 9), ("chunk", 4), ("decode", 1))),
    ((0, 3, 7), (("padded", 12), ("padded decode", 1))),
)
_LONGEST_WINDOW = 4096  # that the sequence of a single row is made to cross

Arrays = dict[str, np.ndarray]


@dataclass
class Outcome:
    tolerance: float
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # by step, then by output
    notes: list[str] = field(default_factory=list)

    @property
    def worst(self) -> float:
        return max((error for step in self.errors.values() for error in step.values()), default=0.0)

    @property
    def passed(self) -> bool:
        return bool(self.errors) and self.worst <= self.tolerance

    def lines(self) -> Iterator[str]:
        yield from self.notes
        outputs = list(dict.fromkeys(name for step in self.errors.values() for name in step))
        width = max(map(len, ["relative error", *outputs]))
        yield "relative error".ljust(width) + "".join(f"  {step:>8}" for step in self.errors)
        for name in outputs:
            cells = [
                (f"{step[name]:.1e}" if name in step else "-").rjust(max(len(title), 8))
                for title, step in self.errors.items()
            ]
            yield name.ljust(width) + "".join(f"  {cell}" for cell in cells)
        verdict = "ok" if self.passed else "FAILED"
        yield f"{verdict}: the largest error is {self.worst:.1e}, and the limit {self.tolerance:.0e}"


class _Pair:
    def __init__(self, original: ir.Model, optimized: ir.Model, backend: str, outcome: Outcome) -> None:
        self.original, self._outcome = original, outcome
        self.session = InferenceSession(optimized, backend)
        self._names = [value.name or "" for value in original.graph.outputs]
        try:
            self._reference = HostRegion(
                original, {v: v.dtype for v in original.graph.inputs}, original.graph.outputs, widen=True
            )
        except HostError as error:
            raise ModelError(f"onnxruntime cannot load the original model: {error}") from error

    def step(self, title: str, feeds: Arrays, ours: Arrays, real: np.ndarray | None) -> tuple[Arrays, Arrays]:
        """Run both. `ours` is the optimized model's own state. With `real`, only those tokens are compared."""
        inputs = {value: feeds[value.name or ""] for value in self.original.graph.inputs}
        wanted = dict(zip(self._names, self._reference.run(inputs), strict=True))
        actual = dict(zip(self._names, self.session.run(self._names, feeds | ours), strict=True))
        errors = self._outcome.errors[title] = {}
        for name in self._names:
            if real is None:
                errors[name] = relative_error(actual[name], wanted[name])
            elif wanted[name].ndim < 4 and wanted[name].shape[:2] == real.shape:
                same = actual[name].shape == wanted[name].shape
                errors[name] = relative_error(actual[name][real], wanted[name][real]) if same else np.inf
        return wanted, actual


def _signature(model: ir.Model) -> list[list[tuple[str | None, ir.DataType | None]]]:
    return [[(value.name, value.dtype) for value in side] for side in (model.graph.inputs, model.graph.outputs)]


def compare(original: Path, optimized: Path, *, backend: str, inputs: Path | None, tolerance: float | None) -> Outcome:
    before, after = load(original), load(optimized)
    if tolerance is not None and not tolerance >= 0:
        raise FeedError(f"--rtol must be 0 or more, not {tolerance}")
    if _signature(before) != _signature(after):
        raise ModelError(
            f"{original} and {optimized} have different inputs or outputs, so one is not made from the other"
        )
    types = {value.dtype for value in (*weights(before), *before.graph.inputs)}
    default = max(_TOLERANCES.get(dtype, _TOLERANCE_FLOAT32) for dtype in (*types, None))  # type: ignore[arg-type]
    outcome = Outcome(default if tolerance is None else tolerance)
    interface = Interface.read_if_stored(after) or describe(analyse(before), {})
    pair = _Pair(before, after, backend, outcome)
    if inputs is not None or interface.obstacle():
        feeds = read_feeds(inputs, before, interface) if inputs else sample_feeds(before, interface)
        check_feeds(before.graph, feeds, None)
        try:
            pair.step("given" if inputs else "sample", feeds, {}, _real_tokens(interface, feeds))
        except HostError as error:
            raise FeedError(f"the original model rejects the inputs: {error}; pass valid ones with --inputs") from error
    else:
        for pads, steps in _sequences(after, interface, outcome):
            _play(pair, interface, np.array(pads), steps, outcome)
    if not outcome.errors:
        raise FeedError(f"the original model rejects every input that was tried ({outcome.notes[0]}); pass --inputs")
    report = pair.session.report()
    outcome.notes.insert(0, f"the optimized model runs on {report['backend']} ({report['device']})")
    outcome.notes += host_lines(report)
    return outcome


def _real_tokens(interface: Interface, feeds: Arrays) -> np.ndarray | None:
    if not interface.named("mask") or not interface.named("tokens"):
        return None
    mask, length = feeds[interface.named("mask")[0]] != 0, feeds[interface.named("tokens")[0]].shape[-1]
    end = int(np.flatnonzero(mask.any(0)).max(initial=0)) + 1 if interface.named("past_length") else mask.shape[1]
    return None if mask[:, :end].all() else mask[:, max(end - length, 0) :][:, :length]


def _sequences(
    model: ir.Model, interface: Interface, outcome: Outcome
) -> Iterator[tuple[tuple[int, ...], tuple[tuple[str, int], ...]]]:
    yield _SEQUENCES[0]
    if interface.assumes_unpadded:
        outcome.notes.append("padded steps are skipped: the model was optimized with --assume-unpadded")
    elif interface.named("mask"):
        yield _SEQUENCES[1]
    windows = [node.attributes.get_int("local_window_size", 0) for node in model.graph]
    window = max((w for w in windows if w <= min(_LONGEST_WINDOW, (interface.max_context or 2**31) - 4)), default=0)
    if window >= 12 and interface.state:
        yield (0,), (*[("long", 256)] * (window // 256), ("long", window % 256 + 2), ("long decode", 1))


def _play(
    pair: _Pair, interface: Interface, pads: np.ndarray, steps: tuple[tuple[str, int], ...], outcome: Outcome
) -> None:
    theirs: Arrays = {}
    ours: Arrays = {}
    total = 0
    for title, length in steps if interface.state else steps[:1]:
        tokens = sample_tokens(interface, len(pads), length, seed=total + len(pads))
        total += tokens.shape[1]
        mask = np.arange(total) >= np.minimum(np.resize(pads[::-1], len(tokens)), total - 1)[:, None]
        feeds = step_feeds(pair.original, interface, tokens, mask, theirs)
        try:
            wanted, actual = pair.step(title, feeds, ours, mask[:, -tokens.shape[1] :] if pads.any() else None)
        except HostError as error:
            outcome.notes.append(f"{title} is skipped: the original rejects it ({error})")
            total -= tokens.shape[1]
            continue
        theirs, ours = ({past: side[present] for past, present in interface.state.items()} for side in (wanted, actual))
