"""State that a session's plan updates in place, while every array that a caller holds keeps its value.

The caller gets views of the plan's own memory. Feeding the latest ones back moves nothing. Before a run would change
what a living view shows, that memory is copied aside, and the view follows the copy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import ref

import numpy as np

from runtime.backends.base import Device, Rows, Span
from runtime.execution.memory import DeviceArray, Pool, store

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, kw_only=True)
class StateSlot:
    """An input that is fed from an output of the run before."""

    input: Hashable
    output: Hashable
    dtype: np.dtype
    stored: np.dtype
    nbytes: int  # at most, and aligned
    axis: int | None  # along which it grows
    capacity: int  # on that axis, for which its memory is laid out
    only_appends: bool  # so that a run changes nothing that an earlier view shows

    def rows(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """An array of this shape as runs of bytes: their number, their length, and their pitch in the slot."""
        axis = self.axis or 0
        width = math.prod(shape[axis:]) * self.stored.itemsize
        pitch = width if self.axis is None else self.capacity * math.prod(shape[axis + 1 :]) * self.stored.itemsize
        return math.prod(shape[:axis]), width, pitch


@dataclass(eq=False)
class _Contents:
    """What some views show: first a section's own memory, and later perhaps a copy."""

    memory: DeviceArray


@dataclass(eq=False)
class _Version:
    """The views that one run made of a section."""

    contents: _Contents


class StateView(DeviceArray):
    """An output that lies in a slot. It has no `span` of its own, and nothing writes through it."""

    def __init__(self, version: _Version, slot: StateSlot, offset: int, shape: tuple[int, ...]) -> None:
        self.pool = version.contents.memory.pool
        self.shape = shape
        self.dtype = slot.dtype
        self.stored = slot.stored
        self.version = version
        self._slot = slot
        self._offset = offset

    def dense(self) -> DeviceArray:
        return self.copy()

    def copy_to(self, device: Device, span: Span) -> None:
        count, width, pitch = self._slot.rows(self.shape)
        first = self.version.contents.memory.span._replace(offset=self._offset)
        _copy_rows(device, Rows(span, width), Rows(first, pitch), count=count, width=width)


def _copy_rows(device: Device, destination: Rows, source: Rows, *, count: int, width: int) -> None:
    if not count * width:
        return
    if count == 1 or destination.pitch == source.pitch == width:
        device.copy(destination.first, source.first, count * width)
    else:
        device.copy_rows(destination, source, count=count, width=width)


def _gone() -> None:
    """Stands for a weak reference whose object has died."""


class _Section:
    """Slots in one allocation, which are copied aside together."""

    def __init__(self, pool: Pool, slots: Sequence[StateSlot]) -> None:
        *offsets, size = accumulate((slot.nbytes for slot in slots), initial=0)
        self._places = list(zip(slots, offsets, strict=True))
        self._inputs = [slot.input for slot in slots]
        self._only_appends = slots[0].only_appends
        self._memory = pool.empty((size,), _BYTE, stored=_BYTE)
        self._contents: Callable[[], _Contents | None] = _gone
        self._latest: Callable[[], _Version | None] = _gone
        memory = self._memory.span.memory
        self.spans = {slot.input: Span(memory, offset, slot.nbytes) for slot, offset in self._places}

    def receive(self, values: Mapping[Any, Any], donated: Collection[Hashable]) -> bool:
        latest = self._latest()
        self._latest = _gone  # until the run is queued, as an interrupt may leave the memory in any state
        versions = {getattr(values[value], "version", None) for value in self._inputs}
        continues = latest is not None and versions == {latest}
        if continues and (self._only_appends or all(value in donated for value in self._inputs)):
            return False
        contents = self._contents()
        if contents is not None:
            contents.memory = self._memory.copy()
        self._contents = _gone
        if not continues:
            self._memory.pool.device.clear(self._memory.span)
            for slot, _ in self._places:
                self._load(slot, values[slot.input])
        return not continues

    def _load(self, slot: StateSlot, array: Any) -> None:
        pool = self._memory.pool
        dense = array
        if type(array) is not DeviceArray or array.stored != slot.stored:
            dense = pool.empty(array.shape, slot.dtype, stored=slot.stored)
            store(pool.device, dense.span, array, stored=slot.stored, name=None)
        count, width, pitch = slot.rows(array.shape)
        _copy_rows(pool.device, Rows(self.spans[slot.input], pitch), Rows(dense.span, width), count=count, width=width)

    def views(self, shapes: Mapping[Any, tuple[int, ...]]) -> dict[Any, StateView]:
        contents = self._contents() or _Contents(self._memory)
        version = _Version(contents)
        self._contents = ref(contents)
        self._latest = ref(version)
        return {slot.output: StateView(version, slot, offset, shapes[slot.output]) for slot, offset in self._places}


class ResidentState:
    """The memory of a plan's slots. `spans` has that of each, by its input."""

    def __init__(self, pool: Pool, slots: Sequence[StateSlot]) -> None:
        groups = [[slot for slot in slots if slot.only_appends is kind] for kind in (True, False)]
        if pool.device.target.backend == "webgpu":  # whose buffers are small, and cannot be both read and written
            groups = [[slot] for slot in slots]
        self._sections = [_Section(pool, group) for group in groups if group]
        self.spans = {key: span for section in self._sections for key, span in section.spans.items()}

    def receive(self, values: Mapping[Any, Any], donated: Collection[Hashable]) -> bool:
        """Bring the inputs into their slots, and say whether any had to be copied there.

        The caller gives up those in `donated`, so they need not be saved.
        """
        copied = [section.receive(values, donated) for section in self._sections]
        return any(copied)

    def views(self, shapes: Mapping[Any, tuple[int, ...]]) -> dict[Any, StateView]:
        """The outputs of the run that was just queued, given their shapes."""
        views = {}
        for section in self._sections:
            views.update(section.views(shapes))
        return views
