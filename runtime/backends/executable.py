"""A plan bound to a device's memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from runtime.backends.base import Device, Span
from runtime.errors import FeedError
from runtime.graph import expr
from runtime.plan.planner import LENGTHS, Plan
from runtime.plan.scalar import Buffer


class Constants:
    """A model's weights on a device, shared by all its plans."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._spans: dict[Hashable, tuple[Span, Buffer]] = {}  # the buffer keeps alive the memory that its key names

    def span(self, buffer: Buffer, size: int) -> Span:
        if buffer.key not in self._spans:
            self._spans[buffer.key] = self.device.upload(buffer, size), buffer
        return self._spans[buffer.key][0]

    @property
    def size(self) -> int:
        return sum(span.size for span, _ in self._spans.values())


class Executable:
    def __init__(self, plan: Plan, constants: Constants, externals: Mapping[Hashable, Span] | None = None) -> None:
        self.plan, self.device = plan, constants.device
        externals = externals or {LENGTHS: self.device.allocate(4 * len(plan.limits) + 4)}
        self._lengths = externals[LENGTHS]
        arena = self.device.allocate_arena(max(plan.arena_bytes, 4))
        self.size = plan.arena_bytes
        self.spans: dict[Buffer, Span] = {}
        for buffer, size in plan.sizes.items():
            if buffer.kind == "scratch":
                self.spans[buffer] = Span(arena.memory, plan.offsets[buffer], size)
            elif buffer.kind == "persistent":
                self.spans[buffer] = self.device.allocate(size)
                self.size += size
            else:
                self.spans[buffer] = (
                    constants.span(buffer, size) if buffer.kind == "constant" else externals[buffer.key]
                )
        self.runner = self.device.load(plan.launches, self.spans, plan.limits)
        self._symbolic = [(c.indices, c.extent, c.node) for c in plan.checks if not isinstance(c.indices, Buffer)]

    def set_lengths(self, sizes: Mapping[str, int]) -> None:
        self.device.write(
            self._lengths, np.array([*(sizes[name] for name in self.plan.limits), 0], np.int32)[: max(len(sizes), 1)]
        )

    def check_lengths(self, sizes: Mapping[str, int]) -> None:
        for greatest, extent, node in self._symbolic:
            index, count = expr.evaluate(greatest, sizes), expr.evaluate(extent, sizes)
            if index >= count:
                raise FeedError(f"node {node!r} would read index {index} of {count}; an input is too short or too long")
