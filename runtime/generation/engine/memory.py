"""The bytes of the buffers that an engine keeps on a device from one pass to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from runtime.generation.engine.capacity import Capacity
from runtime.generation.engine.layout import StateLayout
from runtime.generation.engine.table import MAX_SCORED, PASSES_IN_FLIGHT, Table
from runtime.generation.lowering import StateKey
from runtime.ops.routing import MAX_ELEMENTS, Target
from runtime.plan.ir.stacking import aligned_count
from runtime.plan.lower.sampler import RESULT_WORDS, request_buffers

# Keys of external buffers. Those of the sampler have its names for them.
LAST_TOKEN = "last_token"  # for each slot, the one that was drawn last
RESULTS = "results"  # a record for each request of a pass
VERIFIED = "verified"  # the same for a pass that verifies drafts, with a record for each token

_READBACK_COPIES = 4  # a backend may keep copies of the results, through which the host reads them
_MAX_POOL_ELEMENTS = MAX_ELEMENTS // 2  # the sum that gives an offset in a page passes the page's end on its way
_WORD = 4
_ALIGNMENT = 16


@dataclass(frozen=True)
class StateMemory:
    layout: StateLayout
    target: Target
    vocabulary: int
    verified_requests: int = 0  # the most whose drafts one pass verifies

    @cached_property
    def page_bytes(self) -> dict[StateKey, int]:
        return {state.key: state.count * self._bits(state.dtype) // 8 for state in self.layout.paged}

    @cached_property
    def snapshot_bytes(self) -> dict[StateKey, int]:
        """Of each state in a slot."""
        return {state.key: self._part_bytes(state.dtype, state.count) for state in self.layout.slotted}

    @property
    def sampler_buffers(self) -> dict[str, tuple[ir.DataType, int]]:
        return request_buffers(self.vocabulary, MAX_SCORED if self.verified_requests else 1)

    @cached_property
    def slot_bytes(self) -> dict[Hashable, int]:
        """Of all that a slot has: that state, and what the sampler keeps."""
        sampler = self.sampler_buffers | {LAST_TOKEN: (ir.DataType.INT32, 1)}
        sizes: dict[Hashable, int] = {name: self._part_bytes(*form) for name, form in sampler.items()}
        sizes.update(self.snapshot_bytes.items())
        return sizes

    def most_pages(self, group: int) -> int:
        """So many leave each layer's pool in one binding, and within what a kernel can index."""
        states = [state for state in self.layout.paged if self.layout.group_of(state) == group]
        by_binding = [self.target.binding_bytes // self.page_bytes[state.key] for state in states]
        return min([MAX_ELEMENTS, *by_binding, *(_MAX_POOL_ELEMENTS // state.count for state in states)])

    def most_slots(self) -> int:
        """Likewise."""
        return max(min(self.target.binding_bytes, MAX_ELEMENTS) // max(self.slot_bytes.values()), 1)

    def buffer_bytes(self, capacity: Capacity) -> dict[Hashable, int]:
        """Of the pools and the slots, by the key under which plans know them."""
        sizes = {key: size * capacity.slots for key, size in self.slot_bytes.items()}
        for state in self.layout.paged:
            sizes[state.key] = _aligned(self.page_bytes[state.key] * capacity.groups[self.layout.group_of(state)].pages)
        return sizes

    def table(self, capacity: Capacity) -> Table:
        tokens = max(capacity.chunk, capacity.slots, self.verified_requests * MAX_SCORED)
        return Table(layout=self.layout, slots=capacity.slots, tokens=tokens)

    def table_bytes(self, capacity: Capacity) -> int:
        return _aligned(self.table(capacity).words * _WORD)

    def result_bytes(self, capacity: Capacity) -> dict[str, int]:
        """Of each buffer that the host reads."""
        records = {RESULTS: capacity.slots, VERIFIED: min(self.verified_requests, capacity.slots) * MAX_SCORED}
        return {key: PASSES_IN_FLIGHT * count * RESULT_WORDS * _WORD for key, count in records.items() if count}

    def state_total(self, capacity: Capacity) -> int:
        """The model's state, in pages, slots and snapshots."""
        in_use = sum(size for key, size in self.buffer_bytes(capacity).items() if isinstance(key, StateKey))
        return in_use + capacity.snapshots * sum(self.snapshot_bytes.values())

    def other_total(self, capacity: Capacity) -> int:
        sampler = sum(size for key, size in self.buffer_bytes(capacity).items() if not isinstance(key, StateKey))
        return sampler + self.table_bytes(capacity) + _READBACK_COPIES * sum(self.result_bytes(capacity).values())

    def _bits(self, dtype: ir.DataType) -> int:
        return self.target.storage(dtype).bitwidth

    def _part_bytes(self, dtype: ir.DataType, count: int) -> int:
        return aligned_count(count, self._bits(dtype)) * self._bits(dtype) // 8


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
