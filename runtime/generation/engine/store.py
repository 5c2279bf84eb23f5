"""The state of all requests on a device: a pool of pages for each KV cache, slots for the rest, and snapshots."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from runtime.backends.base import Device, Span
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.memory import StateMemory
from runtime.generation.engine.pass_plan import RESULTS
from runtime.generation.engine.request import PageRun
from runtime.plan.plan import LENGTHS


class StateStore:
    """Its methods queue work on the device, and return at once."""

    def __init__(self, device: Device, memory: StateMemory, capacity: Capacity) -> None:
        self.table = memory.table(capacity)
        self._device = device
        self._memory = memory
        self.spans = {key: device.allocate_arena(size) for key, size in memory.buffer_bytes(capacity).items()}
        self.spans[LENGTHS] = device.allocate(memory.table_bytes(capacity))
        self.spans[RESULTS] = device.allocate_readback(memory.result_bytes(capacity))
        self._snapshots: dict[Hashable, Span] = {}
        if capacity.snapshots:  # apart from the slots, since WebGPU cannot copy within one buffer
            for key, size in memory.snapshot_bytes.items():
                self._snapshots[key] = device.allocate_arena(capacity.snapshots * size)

    @property
    def size(self) -> int:
        own = [span for key, span in self.spans.items() if key != RESULTS]  # which the host may hold
        return sum(span.size for span in (*own, *self._snapshots.values()))

    def _slot(self, key: Hashable, slot: int) -> Span:
        return _part(self.spans[key], slot, self._memory.slot_bytes[key])

    def clear(self, slot: int) -> None:
        """State that does not grow starts as zeros."""
        for key in self._memory.snapshot_bytes:
            if not key.grows:
                self._device.clear(self._slot(key, slot))

    def save(self, slot: int, snapshot: int) -> None:
        for key, size in self._memory.snapshot_bytes.items():
            self._device.copy(_part(self._snapshots[key], snapshot, size), self._slot(key, slot), size)

    def restore(self, slot: int, snapshot: int) -> None:
        for key, size in self._memory.snapshot_bytes.items():
            self._device.copy(self._slot(key, slot), _part(self._snapshots[key], snapshot, size), size)

    def write_slot(self, slot: int, contents: Mapping[str, np.ndarray]) -> None:
        for key, array in contents.items():
            self._device.write(self._slot(key, slot), array)

    def write_pages(self, run: PageRun) -> None:
        self.write_table(np.array(run.pages, np.int32), self.table.page_table(run.slot, run.group) + run.first)

    def write_table(self, words: np.ndarray, position: int = 0) -> None:
        span = self.spans[LENGTHS]
        self._device.write(Span(span.memory, span.offset + position * words.itemsize, words.nbytes), words)


def _part(span: Span, number: int, size: int) -> Span:
    return Span(span.memory, span.offset + number * size, size)
