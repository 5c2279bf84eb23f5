"""A plan bound to a device's memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from runtime.backends.base import Device, Span
from runtime.errors import FeedError
from runtime.graph import expr
from runtime.ops.matmul import LIBRARY_BYTES
from runtime.plan.footprint import keyed
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import LENGTHS, Plan


class Constants:
    """What all plans of a model share on a device: the weights, and the workspace of the vendor's library."""

    def __init__(self, device: Device) -> None:
        self.device, self.library_bytes = device, 0
        self._spans: dict[Hashable, tuple[Span, Buffer]] = {}  # the buffer keeps alive the memory that its key names

    def _absent(self, plans: Sequence[Plan]) -> dict[Buffer, int]:
        return dict(found for key, found in keyed(plans, "constant").items() if key not in self._spans)

    def growth(self, plan: Plan) -> int:
        """The bytes that loading a plan would add."""
        return sum(self._absent([plan]).values()) + (LIBRARY_BYTES - self.library_bytes) * plan.uses_library

    def load(self, plans: Sequence[Plan]) -> None:
        if absent := self._absent(plans):
            self._spans |= {buffer.key: (span, buffer) for buffer, span in self.device.upload(absent).items()}
        if any(plan.uses_library for plan in plans):
            self.device.open_library()
            self.library_bytes = LIBRARY_BYTES

    def span(self, buffer: Buffer) -> Span:
        return self._spans[buffer.key][0]

    @property
    def size(self) -> int:
        return sum(span.size for span, _ in self._spans.values()) + self.library_bytes


class Scratch:
    """The arena and the zeroed region of plans that take turns."""

    def __init__(self, device: Device, plans: Sequence[Plan]) -> None:
        self.arena = device.allocate_arena(max(max(plan.arena_bytes for plan in plans), 4))
        zeroed = max(plan.zeroed_bytes for plan in plans)
        self.zeroed = device.allocate(zeroed) if zeroed else Span(None, 0, 0)
        self.size = self.arena.size + self.zeroed.size

    def holds(self, plan: Plan) -> bool:
        return plan.arena_bytes <= self.arena.size and plan.zeroed_bytes <= self.zeroed.size


class Executable:
    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        externals: Mapping[Hashable, Span] | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        self.plan, self.device = plan, constants.device
        constants.load([plan])
        externals = externals or {LENGTHS: self.device.allocate(4 * len(plan.limits) + 4)}
        self._lengths, self.scratch = externals[LENGTHS], scratch or Scratch(self.device, [plan])
        self.size = self.scratch.size + self._lengths.size
        self.spans: dict[Buffer, Span] = {}
        for buffer, size in plan.sizes.items():
            if buffer.kind == "scratch":
                self.spans[buffer] = Span(self.scratch.arena.memory, plan.offsets[buffer], size)
            elif buffer.kind == "zeroed":
                self.spans[buffer] = self.scratch.zeroed
            else:
                self.spans[buffer] = constants.span(buffer) if buffer.kind == "constant" else externals[buffer.key]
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
