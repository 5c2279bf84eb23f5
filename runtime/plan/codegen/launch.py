"""A kernel as source text, with what a backend needs to launch it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.errors import KernelError
from runtime.graph.expr import Dim
from runtime.plan.ir.kernel import Kernel, Work
from runtime.plan.ir.scalar import Buffer

_MAX_LOG_CHARACTERS = 600


class TensorMap(NamedTuple):
    """An array that Hopper's copy engine (TMA) fetches in tiles."""

    binding: int
    row_length: int
    tile_rows: int


@dataclass(frozen=True)
class Launch:
    """`buffers` are the bindings in order. `writable` and `starts` have an entry for each."""

    label: str
    source: str
    buffers: tuple[Buffer, ...]
    writable: tuple[bool, ...]
    starts: tuple[int, ...]  # in bytes: a buffer that is too large for one binding is bound in pieces
    groups: Dim
    threads: int
    shared_bytes: int
    tiled: tuple[TensorMap, ...]
    kernel: Kernel = field(compare=False)

    @property
    def work(self) -> Work:
        return self.kernel.work

    def compile_error(self, device: str, log: str) -> KernelError:
        """What to raise if a compiler refuses the source. `log` is what the compiler said."""
        names = sorted({repr(buffer.node) for buffer in self.kernel.writes() if buffer.node})
        of_nodes = f" for node {' and '.join(names)}" if names else ""
        return KernelError(
            f"the kernel {self.label}{of_nodes} does not compile on {device}. This is a fault in Fusewright; "
            f"report it, and use another backend. The compiler says: {' '.join(log.split())[:_MAX_LOG_CHARACTERS]}"
        )
