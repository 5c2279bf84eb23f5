"""Deciding how a thread waits for a WebGPU queue.

While a thread blocks in wgpu's wait, no other thread can submit. So it blocks only if it has the queue to itself.
Otherwise it sleeps between looks at the queue, which costs a little latency.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

_SHARED_SECONDS = 2.0  # for which the queue counts as shared after the submitting thread has changed
_MIN_PAUSE_SECONDS = 50e-6
_MAX_PAUSE_SECONDS = 2e-3
_PAUSE_SHARE = 1 / 16  # of the time waited so far


class Waiter:
    """It needs no lock, as either way of waiting is right."""

    def __init__(self) -> None:
        self._last_submitter: int | None = None
        self._shared_until = -math.inf

    def note_submission(self) -> None:
        thread = threading.get_ident()
        if self._last_submitter not in (thread, None):
            self._shared_until = time.monotonic() + _SHARED_SECONDS
        self._last_submitter = thread

    def wait(self, poll: Callable[[bool], bool]) -> None:
        """Call `poll` until it says that the work is done. Its argument says whether it may block."""
        started = time.monotonic()
        may_block = started > self._shared_until
        while not poll(may_block):
            pause = (time.monotonic() - started) * _PAUSE_SHARE
            time.sleep(min(max(pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))
