"""The state of all requests on a device: a pool of pages for each KV cache, slots for the rest, and snapshots."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import numpy as np

from runtime.backends.base import Device, Span
from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.memory import RESULTS, VERIFIED, StateMemory
from runtime.generation.engine.request import DRAWN, PageRun, Work
from runtime.plan.plan import LENGTHS


class StateStore:
    """Its methods queue work on the device, and return at once."""

    def __init__(self, device: Device, memory: StateMemory, capacity: Capacity) -> None:
        self.table = memory.table(capacity)
        self._device = device
        self._memory = memory
        # A kernel that loads whole tiles of a cache without pages reads past its last token, and must find numbers.
        allocate = device.allocate_arena if memory.layout.paged else device.allocate
        self.spans = {key: allocate(size) for key, size in memory.buffer_bytes(capacity).items()}
        self.spans[LENGTHS] = device.allocate(memory.table_bytes(capacity))
        self.spans |= {key: device.allocate_readback(size) for key, size in memory.result_bytes(capacity).items()}
        self._next_decode: list[tuple[int, int, bool, Sequence[int]]] = []  # the pass for which the table is ready
        self._snapshots: dict[Hashable, Span] = {}
        if capacity.snapshots:  # apart from the slots, since WebGPU cannot copy within one buffer
            for key, size in memory.snapshot_bytes.items():
                self._snapshots[key] = device.allocate_arena(capacity.snapshots * size)

    @property
    def size(self) -> int:
        own = [span for key, span in self.spans.items() if key not in (RESULTS, VERIFIED)]  # which the host may hold
        return sum(span.size for span in (*own, *self._snapshots.values()))

    def _slot(self, key: Hashable, slot: int) -> Span:
        return _part(self.spans[key], slot, self._memory.slot_bytes[key])

    def clear(self, slots: Sequence[int]) -> None:
        """State that does not grow starts as zeros. Neighbouring slots are cleared together."""
        for _, run in groupby(enumerate(slots), lambda each: each[1] - each[0]):
            neighbours = [slot for _, slot in run]
            for key, size in self._memory.snapshot_bytes.items():
                if not key.grows:
                    self._device.clear(self._slot(key, neighbours[0])._replace(size=len(neighbours) * size))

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
        if self._memory.layout.paged:
            self._write_table(np.array(run.pages, np.int32), self.table.page_table(run.slot, run.group) + run.first)

    def write_pass(self, work: Sequence[Work], turn: int) -> None:
        """The pass must be launched next. Nothing is written if the one before leaves the table as it needs it."""
        entries = [(each.tenancy.slot, each.past, each.samples, each.tokens) for each in work]
        if entries != self._next_decode:
            self._write_table(self.table.encode(work, turn))
        self._next_decode = [(slot, past + 1, True, tokens) for slot, past, _, tokens in entries if tokens == [DRAWN]]
        if len(self._next_decode) < len(work):
            self._next_decode = []

    def write_rehearsal(self, past: int, sequence: int, *, samples: bool = False) -> None:
        self._next_decode = []
        self._write_table(self.table.rehearsal(past, sequence, samples=samples))

    def _write_table(self, words: np.ndarray, position: int = 0) -> None:
        span = self.spans[LENGTHS]
        self._device.write(Span(span.memory, span.offset + position * words.itemsize, words.nbytes), words)


def _part(span: Span, number: int, size: int) -> Span:
    return Span(span.memory, span.offset + number * size, size)
