"""The buffers and lengths that a kernel uses, collected while its functions are written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.ops.routing import Target
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.scalar import Buffer, Unsupported


class ArenaWindow(NamedTuple):
    """Where a buffer lies in a larger binding that it shares with others."""

    binding: Buffer
    first_element: int


@dataclass(frozen=True)
class Layout:
    """What code generation needs to know of a plan's memory."""

    target: Target
    lengths: Buffer  # holds the value of each symbol
    slots: Mapping[str, int]  # where in `lengths` each symbol is
    max_bytes: Callable[[Buffer], int]
    windows: Mapping[Buffer, ArenaWindow] = field(default_factory=dict)  # for buffers with no binding of their own


@dataclass(frozen=True)
class Binding:
    name: str
    buffer: Buffer
    width: int = 1  # in WGSL its elements are vectors of this many
    start: int = 0  # in bytes: a buffer that is too large for one binding is bound in pieces


class Access(NamedTuple):
    """Source text for an element in one piece of a buffer, and for the test that it lies before that piece's end."""

    condition: str
    element: str


class Bindings:
    def __init__(self, kernel: Kernel, layout: Layout) -> None:
        target = layout.target
        if any(target.pieces(layout.max_bytes(array.buffer)) > 1 for array in kernel.arrays.values()):
            raise Unsupported(f"a buffer of {kernel.label} is larger than the adapter can bind")
        self._layout = layout
        self._used_slots: set[int] = set()
        self.cuda = target.backend == "cuda"
        self.int64 = self.cuda or target.int64
        self.bound = [Binding(name, array.buffer, array.width) for name, array in kernel.arrays.items()]

    def name_of(self, buffer: Buffer, start: int = 0) -> str:
        """The binding through which single elements are addressed. It is added at its first use."""
        for binding in self.bound:
            if binding.buffer is buffer and binding.start == start and (binding.width == 1 or self.cuda):
                return binding.name
        name = f"buffer{len(self.bound)}"
        self.bound.append(Binding(name, buffer, start=start))
        return name

    def accesses(self, buffer: Buffer, offset: str) -> list[Access]:
        """One for each piece of the buffer."""
        if window := self._layout.windows.get(buffer):
            return [Access("true", f"{self.name_of(window.binding)}[{window.first_element} + {offset}]")]
        target = self._layout.target
        pieces = target.pieces(self._layout.max_bytes(buffer))
        if pieces == 1:
            return [Access("true", f"{self.name_of(buffer)}[{offset}]")]
        count = target.binding_bytes * 8 // buffer.dtype.bitwidth
        accesses = []
        for piece in range(pieces):
            name = self.name_of(buffer, piece * target.binding_bytes)
            element = f"{name}[clamp({offset} - {piece * count}, 0, {count - 1})]"
            accesses.append(Access(f"{offset} < {(piece + 1) * count}", element))
        return accesses

    def length_variable(self, symbol: str) -> str:
        """The variable that holds a symbol's value."""
        slot = self._layout.slots[symbol]
        self._used_slots.add(slot)
        return f"length{slot}"

    def length_loads(self) -> dict[str, str]:
        """For each of those variables that is used, the element that it is read from."""
        return {f"length{slot}": f"{self.name_of(self._layout.lengths)}[{slot}]" for slot in sorted(self._used_slots)}
