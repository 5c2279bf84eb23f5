"""A plan bound to a device's memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from runtime.backends.base import Device, Span
from runtime.execution.constants import Constants
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import LENGTHS, Plan


class Scratch:
    """The arena and the zeroed region of plans that never run at the same time."""

    def __init__(self, device: Device, plans: Sequence[Plan]) -> None:
        arena_bytes = max(plan.arena_bytes for plan in plans)
        zeroed_bytes = max(plan.zeroed_bytes for plan in plans)
        self._part_bytes = device.target.buffer_bytes
        self._arena_bytes = max(arena_bytes, 4)
        starts = range(0, self._arena_bytes, self._part_bytes)
        self.arena = [device.allocate_arena(min(self._arena_bytes - start, self._part_bytes)) for start in starts]
        self.zeroed = device.allocate(zeroed_bytes) if zeroed_bytes else Span(None, 0, 0)
        self.size = sum(part.size for part in self.arena) + self.zeroed.size

    def holds(self, plan: Plan) -> bool:
        return plan.arena_bytes <= self._arena_bytes and plan.zeroed_bytes <= self.zeroed.size

    def span(self, offset: int, size: int) -> Span:
        """The memory at an offset into the arena."""
        part, offset_in_part = divmod(offset, self._part_bytes)
        return Span(self.arena[part].memory, offset_in_part, size)


class Executable:
    """A plan whose buffers have memory and whose kernels are compiled. `runner` launches them.

    Args:
        plan: What to run.
        constants: Where its weights are, or get, uploaded.
        externals: The memory of its external buffers, by key. The lengths are allocated if they are not among them.
        scratch: Memory shared with other plans. By default it allocates its own.
    """

    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        externals: Mapping[Hashable, Span] | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        self.plan = plan
        self.device = constants.device
        constants.load([plan])
        externals = dict(externals or {})
        if LENGTHS not in externals:
            externals[LENGTHS] = self.device.allocate(4 * len(plan.limits) + 4)
        self._written_sizes: Mapping[str, int] | None = None
        self._lengths = externals[LENGTHS]
        self._host_lengths = np.zeros(max(len(plan.limits), 1), np.int32)  # a plan without symbols still writes a word
        self._write_lengths = self.device.writer(self._lengths, self._host_lengths)
        self.scratch = scratch or Scratch(self.device, [plan])
        self.size = self.scratch.size + self._lengths.size
        self.spans: dict[Buffer, Span] = {}
        for buffer, size in plan.sizes.items():
            if buffer.kind == "scratch":
                self.spans[buffer] = self.scratch.span(plan.offsets[buffer], size)
            elif buffer.kind == "zeroed":
                self.spans[buffer] = self.scratch.zeroed
            elif buffer.kind == "constant":
                self.spans[buffer] = constants.span(buffer)
            else:
                self.spans[buffer] = externals[buffer.key]
        self.runner = self.device.load(plan.launches, self.spans, plan.limits)

    def set_lengths(self, sizes: Mapping[str, int]) -> None:
        """Write the symbols' values to where kernels read them."""
        self._written_sizes = None
        self._host_lengths[: len(self.plan.limits)] = [sizes[name] for name in self.plan.limits]
        self._write_lengths()

    def launch(self, sizes: Mapping[str, int]) -> None:
        """Queue a plan whose kernels leave the lengths as they are."""
        if sizes != self._written_sizes:
            self.set_lengths(sizes)
            self._written_sizes = dict(sizes)
        self.runner.repeat(sizes)
