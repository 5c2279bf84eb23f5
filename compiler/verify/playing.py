"""Run a trial's steps on both models, each with its own state, and record the errors."""

from __future__ import annotations

import math
import zlib

import numpy as np

from compiler.verify.feeds import Arrays, FeedMaker
from compiler.verify.outcome import Outcome
from compiler.verify.pair import Pair, output_errors
from compiler.verify.trials import Trial
from runtime.errors import BackendError, FeedError
from runtime.ops.host import HostError

_NUDGE = 200  # times less than the tolerance: about the rounding of the type that it is meant for
_UNSTABLE = 10  # an error is put down to rounding if it is less than this many times what a nudge does


class Player:
    def __init__(self, pair: Pair, maker: FeedMaker, outcome: Outcome) -> None:
        self._pair = pair
        self._maker = maker
        self._outcome = outcome
        self._skipped: set[str] = set()

    def play(self, trial: Trial) -> None:
        random = np.random.default_rng(zlib.crc32(f"{trial.steps} {trial.detail}".encode(errors="replace")))
        original_state: Arrays = {}
        optimized_state: Arrays = {}
        past = 0
        for step in trial.steps if self._maker.interface.state else trial.steps[:1]:
            tokens = self._maker.tokens(len(trial.pads), step.length, random)
            total = past + tokens.shape[1]
            if not trial.is_basic and past and total > (self._maker.interface.max_context or total):
                return
            pads = np.minimum(np.resize(trial.pads, (len(tokens), 1)), total - 1)
            mask = np.arange(total) >= pads
            feeds = self._maker.step(tokens, mask, original_state, random)
            if trial.change is not None:
                changed = feeds[trial.change.name]
                changed[...] = trial.change.fill(changed, random)
            results = self._step(trial, step.title, feeds, optimized_state, mask[:, past:])
            if results is not None:
                original_state, optimized_state = map(self._next_state, results)
                past = total
            elif not trial.is_basic:
                return

    def _next_state(self, outputs: Arrays) -> Arrays:
        return {past: outputs[present] for past, present in self._maker.interface.state.items()}

    def _step(
        self, trial: Trial, title: str, feeds: Arrays, optimized_state: Arrays, real: np.ndarray
    ) -> tuple[Arrays, Arrays] | None:
        """The outputs of the original and of the optimized model. None if the step tells nothing, or is refused."""
        try:
            wanted = self._pair.run_original(feeds)
        except HostError as error:
            self._skip(trial, title, f"the original rejects it ({error})")
            return None
        if not trial.is_basic and not trial.is_padded and any(map(_has_nan, wanted.values())):
            self._skip(trial, title, "the original gives NaN")
            return None
        try:
            actual = self._pair.run_optimized(feeds | optimized_state)
        except (FeedError, BackendError) as error:
            if trial.is_basic:
                raise
            if trial.change is None and isinstance(error, FeedError):
                self._outcome.add(title, dict.fromkeys(wanted, math.inf), f"{trial.detail}, which is refused: {error}")
            else:
                self._skip(trial, title, f"the optimized model refuses it ({error})")
            return None
        errors, left_out = self._pair.errors(actual, wanted, real, self._outcome.tolerance, padded=trial.is_padded)
        worst = max(errors.values(), default=0.0)
        if not trial.is_basic and self._outcome.tolerance < worst < _UNSTABLE * self._noise(feeds, wanted, real):
            self._skip(trial, title, "rounding the inputs changes the original's own results as much")
            return None
        self._outcome.add(title, errors, trial.detail)
        self._outcome.count_tokens(real.size, left_out)
        if left_out:  # the states have parted, so both models go on from the original's
            actual = actual | {
                name: wanted[name].astype(actual[name].dtype) for name in self._maker.interface.state.values()
            }
        return wanted, actual

    def _noise(self, feeds: Arrays, wanted: Arrays, real: np.ndarray) -> float:
        """How far the original moves when its activations are nudged by about their rounding."""
        random = np.random.default_rng(0)
        nudged = {}
        for name in filter(self._maker.is_float, self._maker.named("unknown")):
            factors = 1 + random.standard_normal(feeds[name].shape) * self._outcome.tolerance / _NUDGE
            nudged[name] = np.asarray(feeds[name] * factors, np.float32)
        if not nudged:
            return 0.0
        try:
            return max(output_errors(self._pair.run_original(feeds | nudged), wanted, real, padded=False).values())
        except HostError:
            return 0.0

    def _skip(self, trial: Trial, title: str, reason: str) -> None:
        """Only the first step of each title that is skipped gets a note."""
        if title not in self._skipped:
            self._skipped.add(title)
            what = title if trial.is_basic else f"{title} with {trial.detail}"
            self._outcome.notes.append(f"{what} is skipped: {reason}")


def _has_nan(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f" and bool(np.isnan(output).any())
