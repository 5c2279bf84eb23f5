"""The engine's own thread. It plans a step while the device runs the last one, and hands out the tokens."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from runtime.errors import BackendError, FeedError, ModelError, TooLargeError
from runtime.generation.engine.model import Draws, Job, Model, Pass, job_of
from runtime.generation.engine.reply import Completion, FinishReason, Piece
from runtime.generation.engine.request import Work
from runtime.generation.engine.scheduler import Scheduler
from runtime.generation.sampling import Draw

_NOT_FINITE = "the model's logits are not finite; if it is in float16, export it in bfloat16 or float32"


class Worker:
    """Other threads may call its public methods. They leave a message, which its thread takes before the next step."""

    def __init__(self, model: Model, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._model: Model | None = model
        self._last_report: dict[str, Any] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # a finalizer may put into it at any moment
        self._open: dict[object, Job] = {}  # by their channels
        self._in_flight: deque[tuple[Sequence[Work], Draws]] = deque()
        self._refusal: BackendError | None = None  # set once it takes no more requests
        self._refusal_lock = threading.Lock()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, args=(model,), name="fusewright-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._refusal_lock:
            if self._refusal is not None:
                raise BackendError(*self._refusal.args) from self._refusal.__cause__
            self._inbox.put(partial(self._accept, job))

    def cancel(self, channel: object) -> None:
        self._inbox.put(partial(self._cancel, channel))

    def stop(self) -> None:
        """Cancel all requests, and wait until the device is idle."""
        self._inbox.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def model_report(self) -> dict[str, Any]:
        model = self._model
        return dict(self._last_report) if model is None else model.report()

    def _serve(self, model: Model) -> None:
        failure = None
        try:
            is_idle = True
            while not self._is_stopping:
                self._read_inbox(wait=is_idle)
                is_idle = self._is_stopping or not self._step(model)
            while self._in_flight:
                self._collect()
        except BaseException as error:  # whatever it is, no request may be left waiting
            failure = BackendError(f"the engine has stopped: {error or type(error).__name__}")
            failure.__cause__ = error
        self._shut_down(failure)
        self._last_report = model.report()
        self._model = None  # which frees its memory

    def _shut_down(self, failure: BackendError | None) -> None:
        with self._refusal_lock:
            self._refusal = failure or BackendError("the engine is closed")
        self._read_inbox(wait=False)
        self._in_flight.clear()
        for job in list(self._open.values()):
            with suppress(Exception):  # the failure may have left the scheduler half way through a change
                self._end(job, failure or "cancelled")

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _accept(self, job: Job) -> None:
        self._open[job.channel] = job
        self.scheduler.add(job)
        if not job.max_new_tokens:
            self._end(job, "length")

    def _cancel(self, channel: object) -> None:
        if channel in self._open:
            self._end(self._open[channel], "cancelled")

    def _stop(self) -> None:
        self._is_stopping = True

    def _step(self, model: Model) -> bool:
        """False if there was nothing to do."""
        step = self.scheduler.schedule()
        model.prepare(step)
        if not step.work:
            if not self._in_flight:
                return bool(self._open)
            self._collect()
        for work in step.work:
            self._ask_for_mask(work, model.vocabulary)
        for each in model.passes(step.work):
            self._launch(each)
            while len(self._in_flight) >= model.passes_in_flight:
                self._collect()
        return True

    def _ask_for_mask(self, work: Work, vocabulary: int | None) -> None:
        job = job_of(work.request)
        if job.allowed_tokens is None or not work.samples:
            return
        try:
            job.allowed = _checked_mask(job.allowed_tokens(job.generated), vocabulary)
        except Exception as error:  # the user's own function
            failure = FeedError(f"allowed_tokens has failed: {error}")
            failure.__cause__ = error
            self._end(job, failure)

    def _launch(self, each: Pass) -> None:
        try:
            draws = each.launch()
            self.steps += 1
        except (FeedError, ModelError, TooLargeError) as error:
            for work in each.work:
                self._end(job_of(work.request), error)
            draws = partial(list, [None] * len(each.work))
        self._in_flight.append((each.work, draws))

    def _collect(self) -> None:
        """Wait for the oldest pass."""
        all_work, draws = self._in_flight.popleft()
        for work, drawn in zip(all_work, draws(), strict=True):
            job = job_of(work.request)
            if drawn is None or job.ended:
                self.scheduler.completed(work, None)
            elif drawn.token < 0:
                self._end(job, _why_no_token(job))
                self.scheduler.completed(work, None)
            else:
                self.scheduler.completed(work, drawn.token)
                self._hand_out(job, drawn)

    def _hand_out(self, job: Job, drawn: Draw) -> None:
        job.channel.add(Piece(*drawn))
        if drawn.token in job.end_tokens:
            self._end(job, "stop")
        elif len(job.channel.pieces) == job.max_new_tokens:
            self._end(job, "length")

    def _end(self, job: Job, outcome: FinishReason | Exception) -> None:
        """Its memory is free before its reply hears of the end."""
        if job.ended:
            return
        del self._open[job.channel]
        try:
            self.scheduler.end(job)
        finally:
            job.channel.close(outcome if isinstance(outcome, Exception) else _completion(job, outcome))


def _checked_mask(answer: Any, vocabulary: int | None) -> np.ndarray:
    allowed = np.asarray(answer)
    if allowed.dtype != bool or allowed.shape != (vocabulary or allowed.size,):
        raise FeedError(f"it must give {vocabulary} booleans, not {allowed.dtype} of shape {list(allowed.shape)}")
    if not allowed.any():
        raise FeedError("it allows no token")
    return allowed


def _why_no_token(job: Job) -> Exception:
    if job.allowed_tokens is None and -np.inf not in job.sampling.logit_bias.values():
        return ModelError(_NOT_FINITE)
    return ModelError(f"no token is both allowed and possible, or {_NOT_FINITE}")


def _completion(job: Job, reason: FinishReason) -> Completion:
    pieces = job.channel.pieces
    logprobs = [piece.logprobs for piece in pieces if piece.logprobs is not None]
    return Completion(
        tokens=[piece.token for piece in pieces],
        finish_reason=reason,
        cached_tokens=job.cached_tokens or 0,
        logprobs=None if job.sampling.logprobs is None else logprobs,
    )
