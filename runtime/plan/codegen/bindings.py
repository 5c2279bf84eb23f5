"""The buffers and lengths that a kernel uses, collected while its functions are written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.graph import expr
from runtime.ops.routing import MAX_ELEMENTS, Target
from runtime.plan.ir.kernel import Kernel
from runtime.plan.ir.scalar import Buffer, Unsupported
from runtime.plan.ir.stacking import REQUEST, REQUESTS, Stacking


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
    stacking: Stacking | None = None  # if given, it says where the symbols are, in place of `slots`

    def is_vast(self, buffer: Buffer) -> bool:
        """Whether an offset into it may not fit in 32 bits."""
        return self.max_bytes(buffer) * 8 // buffer.dtype.bitwidth > MAX_ELEMENTS


@dataclass(frozen=True)
class Binding:
    name: str
    buffer: Buffer
    width: int = 1  # in WGSL its elements are vectors of this many
    start: int = 0  # in bytes: a buffer that is too large for one binding is bound in pieces
    in_words: bool = False  # as in `Array`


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
        self.lengths = layout.lengths
        self._used_symbols: set[str] = set()
        self._starts: dict[Buffer, str] = {}  # the variable that holds the start of the request's part
        self.stacking = layout.stacking if _runs_for_each_request(kernel) else None
        self.cuda = target.backend == "cuda"
        # Whether generated functions compute their offsets in 64 bits.
        self.wide = self.cuda and any(map(layout.is_vast, kernel.function_buffers()))
        self.int64 = self.cuda or target.int64
        self.bound = [
            Binding(name, array.buffer, array.width, in_words=array.in_words) for name, array in kernel.arrays.items()
        ]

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
        if start := self.start_variable(buffer):
            offset = f"{start} + ({offset})"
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

    def start_variable(self, buffer: Buffer) -> str | None:
        """The variable that is added to offsets, where the request's part of a buffer is not at its start.

        CUDA needs none, since it moves the pointer.
        """
        if self.cuda or self.stacking is None or self.stacking.start(buffer) == 0:
            return None
        return self._starts.setdefault(buffer, f"start{len(self._starts)}")

    def length_variable(self, symbol: str) -> str:
        """The variable that holds a symbol's value."""
        self._used_symbols.add(symbol)
        if self._layout.stacking:
            return f"num_{symbol}" if symbol in self._layout.stacking.totals else f"own_{symbol}"
        return f"length{self._layout.slots[symbol]}"

    def variables(self) -> dict[str, str]:
        """The variables for symbols and starts that are used, in order, each with its value."""
        starts = {variable: self._start_text(buffer) for buffer, variable in self._starts.items()}
        return self._symbol_loads() | starts

    def pointer_moves(self) -> dict[str, str]:
        """On CUDA, for each binding of which a request has its own part, how far in that is."""
        if not self.cuda or self.stacking is None:
            return {}
        moved = [binding for binding in self.bound if self.stacking.start(binding.buffer) != 0]
        return {binding.name: self._start_text(binding.buffer) for binding in moved}

    def _start_text(self, buffer: Buffer) -> str:
        assert self.stacking is not None
        return expr.render(self.stacking.start(buffer), self._spell_symbol)

    def _spell_symbol(self, atom: expr.Atom) -> str:
        assert isinstance(atom, expr.Symbol)
        return self.length_variable(atom.name)

    def _symbol_loads(self) -> dict[str, str]:
        layout = self._layout
        if layout.stacking is None:
            symbols = sorted(self._used_symbols, key=layout.slots.__getitem__)
            return {self.length_variable(name): self._length(layout.slots[name]) for name in symbols}
        request = "0"
        loads = {}
        if self.stacking and not self.stacking.is_single:
            loads[REQUESTS] = self._length(self.stacking.totals[REQUESTS])
            loads[REQUEST] = f"launched % {self.length_variable(REQUESTS)}"
            request = self.length_variable(REQUEST)
        for name in sorted(self._used_symbols - loads.keys()):
            if name in layout.stacking.totals:
                loads[name] = self._length(layout.stacking.totals[name])
            else:
                assert self.stacking is not None, f"a kernel for all requests reads one request's {name}"
                loads[name] = self._length(f"{self.stacking.columns[name]} + {request}")
        return {self.length_variable(name): text for name, text in loads.items()}

    def _length(self, position: int | str) -> str:
        return f"{self.name_of(self._layout.lengths)}[{position}]"


def _runs_for_each_request(kernel: Kernel) -> bool:
    """A kernel that only fills what all requests share, from constants, runs once."""
    fills_shared = all(buffer.part == 0 for buffer in kernel.writes())
    reads_constants = all(buffer.kind == "constant" for buffer in kernel.reads())
    return not kernel.for_all_requests and not (fills_shared and reads_constants)
