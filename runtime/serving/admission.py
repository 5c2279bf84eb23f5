"""The limit on how much a server takes on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from runtime.serving.errors import ApiError, bad_field


class Admission:
    """Only the event loop uses it."""

    def __init__(self, running: int, waiting: int) -> None:
        self._taken = 0
        self._most_running = running
        self._places = running + waiting
        self._full = f"the server is full: {running} requests can run and {waiting} can wait; try again later"

    @property
    def running(self) -> int:
        return min(self._taken, self._most_running)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if count > self._places:
            raise bad_field("n", f"this server has room for {self._places} choices, not {count}")
        if self._taken + count > self._places:
            raise ApiError(429, self._full, code="queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
