"""An iterator that any thread may advance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from runtime.execution.interrupts import keeps_interrupts

_Item = TypeVar("_Item")


class LockedStream(Iterator[_Item]):
    """Computes each item under `lock`. It holds no lock between items, so it may be dropped anywhere."""

    def __init__(self, items: Iterator[_Item], lock: AbstractContextManager[object]) -> None:
        self._items: Iterator[_Item] | None = items
        self._lock = lock

    def __next__(self) -> _Item:
        try:
            return self._advance()
        except BaseException:
            self._items = None  # an interrupt may have cost an item, and the stream must not go on without it
            raise

    def close(self) -> None:
        self._items = None

    @keeps_interrupts
    def _advance(self) -> _Item:
        with self._lock:
            items = self._items
            if items is None:
                raise StopIteration
            return next(items)
