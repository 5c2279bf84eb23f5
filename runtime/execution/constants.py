"""The device memory that all plans of a model share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from runtime.backends.base import Device, Span
from runtime.ops.matmul import LIBRARY_BYTES
from runtime.plan.footprint import keyed
from runtime.plan.ir.scalar import Buffer
from runtime.plan.plan import Plan


@dataclass(frozen=True)
class _Uploaded:
    span: Span
    buffer: Buffer  # keeps alive the host memory that its key names


class Constants:
    """The weights, each uploaded once, and the workspace of the vendor's matmul library."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.library_bytes = 0
        self._uploaded: dict[Hashable, _Uploaded] = {}  # by the buffer's key

    @property
    def size(self) -> int:
        return sum(uploaded.span.size for uploaded in self._uploaded.values()) + self.library_bytes

    def span(self, buffer: Buffer) -> Span:
        return self._uploaded[buffer.key].span

    def bytes_to_load(self, plan: Plan) -> int:
        """What `load` would add to `size` for this plan."""
        size = sum(self._missing([plan]).values())
        if plan.uses_library:
            size += LIBRARY_BYTES - self.library_bytes
        return size

    def load(self, plans: Sequence[Plan]) -> None:
        if missing := self._missing(plans):
            for buffer, span in self.device.upload(missing).items():
                self._uploaded[buffer.key] = _Uploaded(span, buffer)
        if any(plan.uses_library for plan in plans):
            self.device.open_library()
            self.library_bytes = LIBRARY_BYTES

    def _missing(self, plans: Sequence[Plan]) -> dict[Buffer, int]:
        """The constant buffers that are not uploaded yet, with their sizes."""
        constants = keyed(plans, "constant")
        return {buffer: size for key, (buffer, size) in constants.items() if key not in self._uploaded}
