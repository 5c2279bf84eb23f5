"""The engine's own thread. It plans a step while the device runs the last one, and hands out the tokens."""

from __future__ import annotations

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from runtime.errors import BackendError, FeedError, ModelError, TooLargeError
from runtime.generation.engine.model import Drawn, Draws, Job, Model, Pass, job_of
from runtime.generation.engine.reply import Completion, FinishReason, announce
from runtime.generation.engine.request import Work
from runtime.generation.engine.scheduler import Scheduler

_NOT_FINITE = "the model's logits are not finite; if it is in float16, export it in bfloat16 or float32"


class Worker:
    """Other threads may call its public methods. They leave a message, which its thread takes before the next step."""

    def __init__(self, model: Model, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self._model: Model | None = model
        self._last_report: dict[str, Any] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # a finalizer may put into it at any moment
        self._open: dict[object, Job] = {}  # by their tickets
        self._in_flight: deque[tuple[Sequence[Work], Draws]] = deque()
        self._refusal: BackendError | None = None  # set once it takes no more requests
        self._refusal_lock = threading.Lock()
        self._is_stopping = False
        self._stopped = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, args=(model,), name="fusewright-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._check_process()
        with self._refusal_lock:
            if self._refusal is not None:
                raise BackendError(*self._refusal.args) from self._refusal.__cause__
            self._inbox.put(partial(self._accept, job))

    def cancel(self, ticket: object) -> None:
        self._inbox.put(partial(self._cancel, ticket))

    def stop(self) -> None:
        """Cancel all requests, and wait until the device is idle."""
        self._inbox.put(self._stop)
        if threading.current_thread() is not self._thread and os.getpid() == self._process:
            self._stopped.wait()  # Ctrl-C in `join` would mark the thread as ended while it runs
            self._thread.join()

    def check_can_wait(self) -> None:
        """Raises if the calling thread would wait for a reply for ever."""
        self._check_process()
        if threading.current_thread() is self._thread:
            raise FeedError("allowed_tokens runs on the engine's thread, so it cannot wait for a reply")

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise BackendError("an engine does not survive a fork; open it in the process that uses it")

    def model_report(self) -> dict[str, Any]:
        model = self._model
        return dict(self._last_report) if model is None else model.report()

    def _serve(self, model: Model) -> None:
        try:
            self._shut_down(self._run_until_stopped(model))
            self._last_report = model.report()
        finally:
            self._model = None  # which frees its memory
            self._stopped.set()

    def _run_until_stopped(self, model: Model) -> BackendError | None:
        try:
            is_idle = True
            while not self._is_stopping:
                self._read_inbox(wait=is_idle)
                is_idle = self._is_stopping or not self._step(model)
            while self._in_flight:
                self._collect()
        except BaseException as error:  # whatever it is, no request may be left waiting
            failure = BackendError(f"the engine has stopped: {_described(error)}")
            failure.__cause__ = _without_frames(error)
            return failure
        return None

    def _shut_down(self, failure: BackendError | None) -> None:
        """A failure may have left the scheduler half way through a change, so that it raises."""
        with self._refusal_lock:
            self._refusal = failure or BackendError("the engine is closed")
        for _ in range(self._inbox.qsize()):
            with suppress(Exception):
                self._inbox.get()()
        self._in_flight.clear()
        for job in list(self._open.values()):
            with suppress(Exception):
                self._end(job, failure or "cancelled")

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _accept(self, job: Job) -> None:
        self._open[job.channel.ticket] = job
        self.scheduler.add(job)
        if not job.max_new_tokens:
            self._end(job, "length")

    def _cancel(self, ticket: object) -> None:
        if ticket in self._open:
            self._end(self._open[ticket], "cancelled")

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
            if work.samples and not work.request.runs_ahead:
                self._ask_for_mask(job_of(work.request), model.vocabulary)
        for each in model.passes(step.work):
            self._launch(each)
            while len(self._in_flight) >= model.passes_in_flight:
                self._collect()
        return True

    def _ask_for_mask(self, job: Job, vocabulary: int | None) -> None:
        assert job.allowed_tokens is not None
        try:
            job.allowed = _checked_mask(job.allowed_tokens(job.generated), vocabulary)
        except BaseException as error:  # of the user's own function. No signal arrives on this thread
            failure = FeedError(f"allowed_tokens has failed: {_described(error)}")
            failure.__cause__ = _without_frames(error)
            self._end(job, failure)

    def _launch(self, each: Pass) -> None:
        try:
            draws = each.launch()
            self.steps += 1
        except (FeedError, ModelError, TooLargeError) as error:
            _without_frames(error)
            for work in each.work:
                self._end(job_of(work.request), error)
            draws = partial(Drawn, [-1] * len(each.work), {})
        self._in_flight.append((each.work, draws))

    def _collect(self) -> None:
        """Wait for the oldest pass."""
        all_work, draws = self._in_flight.popleft()
        tokens, logprobs = draws()
        with_news = []
        for index, work in enumerate(all_work):
            job = job_of(work.request)
            token = tokens[index]
            if token < 0 and work.samples:
                self._end(job, _why_no_token(job))
            if job.ended or not work.samples:
                self.scheduler.completed(work, None)
                continue
            self.scheduler.completed(work, token)
            channel = job.channel
            channel.add(token, logprobs.get(index))
            if token in job.end_tokens:
                self._end(job, "stop")
            elif len(channel.tokens) == job.max_new_tokens:
                self._end(job, "length")
            elif channel.waiters:
                with_news.append(channel)
        announce(with_news)

    def _end(self, job: Job, outcome: FinishReason | Exception) -> None:
        """Its memory is free before its reply hears of the end."""
        if job.ended:
            return
        del self._open[job.channel.ticket]
        try:
            self.scheduler.end(job)
        finally:
            job.channel.close(outcome if isinstance(outcome, Exception) else _completion(job, outcome))


def _described(error: BaseException) -> str:
    return str(error) or type(error).__name__


def _without_frames(error: BaseException) -> BaseException:
    """Turn the tracebacks of an error and its causes into notes. Their frames would keep the model's memory alive."""
    pending: list[BaseException | None] = [error]
    while pending:
        each = pending.pop()
        if each is None or each.__traceback__ is None:
            continue
        frames = "".join(traceback.format_tb(each.__traceback__)).rstrip()
        each.add_note(f"On the engine's thread:\n{frames}")
        each.__traceback__ = None
        pending += [each.__cause__, each.__context__]
    return error


def _checked_mask(answer: Any, vocabulary: int | None) -> np.ndarray:
    allowed = np.array(answer)  # a copy, since the user may fill the same array for the next request
    if allowed.dtype != bool or allowed.shape != (vocabulary or allowed.size,):
        wanted = f"{vocabulary} booleans" if vocabulary else "a boolean for each token"
        raise FeedError(f"it must give {wanted}, not {allowed.dtype} of shape {list(allowed.shape)}")
    if not allowed.any():
        raise FeedError("it allows no token")
    return allowed


def _why_no_token(job: Job) -> Exception:
    if job.allowed_tokens is None and -np.inf not in job.sampling.logit_bias.values():
        return ModelError(_NOT_FINITE)
    return ModelError(f"no token is both allowed and possible, or {_NOT_FINITE}")


def _completion(job: Job, reason: FinishReason) -> Completion:
    return Completion(
        tokens=list(job.channel.tokens),
        finish_reason=reason,
        cached_tokens=job.cached_tokens or 0,
        logprobs=None if job.sampling.logprobs is None else list(job.channel.logprobs),
    )
