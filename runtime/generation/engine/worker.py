"""The engine's own thread. It takes messages from the other threads, and steps while there is work."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from runtime.errors import BackendError, FeedError
from runtime.generation.engine.failures import described, without_frames
from runtime.generation.engine.model import Job, Model
from runtime.generation.engine.stepper import Stepper


class Worker:
    """Other threads may call its public methods. They leave a message, which its thread takes before the next step."""

    def __init__(self, model: Model, stepper: Stepper) -> None:
        self.stepper = stepper
        self._model: Model | None = model
        self._last_report: dict[str, Any] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # a finalizer may put into it at any moment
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
            self._inbox.put(partial(self.stepper.accept, job))

    def cancel(self, ticket: object) -> None:
        self._inbox.put(partial(self.stepper.cancel, ticket))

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
            raise FeedError("allowed_tokens and draft run on the engine's thread, so they cannot wait for a reply")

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
            self.stepper.speculation.drafter.close()
            self._stopped.set()

    def _run_until_stopped(self, model: Model) -> BackendError | None:
        try:
            is_idle = True
            while not self._is_stopping:
                self._read_inbox(wait=is_idle)
                is_idle = self._is_stopping or not self.stepper.step(model)
            self.stepper.drain()
        except BaseException as error:  # whatever it is, no request may be left waiting
            failure = BackendError(f"the engine has stopped: {described(error)}")
            failure.__cause__ = without_frames(error)
            return failure
        return None

    def _shut_down(self, failure: BackendError | None) -> None:
        with self._refusal_lock:
            self._refusal = failure or BackendError("the engine is closed")
        for _ in range(self._inbox.qsize()):
            with suppress(Exception):
                self._inbox.get()()
        self.stepper.end_all(failure or "cancelled")

    def _read_inbox(self, *, wait: bool) -> None:
        if wait:
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _stop(self) -> None:
        self._is_stopping = True
