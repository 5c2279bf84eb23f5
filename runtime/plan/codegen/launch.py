"""A kernel as source text, with what a backend needs to launch it."""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime.graph.expr import Dim
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.scalar import Buffer


@dataclass(frozen=True)
class Launch:
    """A kernel as source. `buffers` are its bindings in order."""

    label: str
    source: str
    buffers: tuple[Buffer, ...]
    writable: tuple[bool, ...]
    starts: tuple[int, ...]  # in bytes: a buffer that is too large for one binding is bound in pieces
    groups: Dim
    threads: int
    shared_bytes: int
    tiled: tuple[tuple[int, int, int], ...] = ()  # for each tensor map: its binding, and that array's `tile`
    kernel: Kernel | None = field(default=None, compare=False)

    @property
    def work(self) -> tuple[Dim, Dim]:
        return self.kernel.work if self.kernel else (0, 0)
