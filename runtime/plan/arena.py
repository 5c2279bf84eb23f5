"""Place scratch buffers in one arena. Buffers that are never live together share bytes.

An adapter caps the size of an allocation, so the arena is allocated in parts of that size. No buffer lies in two.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

import onnx_ir as ir

from runtime.ops.routing import Target
from runtime.plan.codegen.bindings import ArenaWindow
from runtime.plan.ir.scalar import Buffer


def assign(
    touched: Sequence[Iterable[Buffer]],
    sizes: Mapping[Buffer, int],
    inputs: Iterable[Buffer],
    outputs: Collection[Buffer],
    part_bytes: int,
) -> tuple[dict[Buffer, int], int]:
    """Scratch buffers' offsets, and the arena's size. `touched` lists each launch's buffers; `sizes` are aligned."""
    timeline = [[buffer for buffer in buffers if buffer.kind == "scratch"] for buffers in (inputs, *touched, outputs)]
    last_uses = {buffer: time for time, buffers in enumerate(timeline) for buffer in buffers}
    freed_after: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, time in last_uses.items():
        freed_after[time].append(buffer)
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}  # the start and the end of each
    arena_bytes = 0
    for time, buffers in enumerate(timeline):
        for buffer in buffers:
            if buffer not in offsets:
                start = _first_gap(live.values(), sizes[buffer], part_bytes)
                offsets[buffer] = start
                live[buffer] = (start, start + sizes[buffer])
                arena_bytes = max(arena_bytes, start + sizes[buffer])
        for buffer in freed_after[time]:
            del live[buffer]
    return offsets, arena_bytes


def _first_gap(taken: Iterable[tuple[int, int]], size: int, part_bytes: int) -> int:
    offset = 0
    for start, end in sorted(taken):
        if start - offset >= size:
            break
        offset = max(offset, end)
        if offset % part_bytes + size > part_bytes:
            offset += -offset % part_bytes
    return offset


def overlap(buffers: Iterable[Buffer], offsets: Mapping[Buffer, int], sizes: Mapping[Buffer, int]) -> bool:
    """Whether two buffers of one launch share bytes."""
    places = sorted((offsets[buffer], sizes[buffer]) for buffer in set(buffers) if buffer in offsets)
    return any(start + size > following for (start, size), (following, _) in pairwise(places))


def add_windows(
    buffers: Iterable[Buffer], offsets: dict[Buffer, int], sizes: dict[Buffer, int], target: Target
) -> dict[Buffer, ArenaWindow]:
    """Cover buffers with few stretches of the arena, each of one type. Those are added to `offsets` and `sizes`."""
    max_bytes = target.binding_bytes
    coverable = [buffer for buffer in set(buffers) if buffer in offsets and sizes[buffer] <= max_bytes]
    windows: dict[Buffer, ArenaWindow] = {}
    latest: dict[ir.DataType, Buffer] = {}
    for buffer in sorted(coverable, key=offsets.__getitem__):
        end = offsets[buffer] + sizes[buffer]
        stretch = latest.get(buffer.dtype)
        part_start = offsets[buffer] - offsets[buffer] % target.buffer_bytes
        if stretch is None or offsets[stretch] < max(end - max_bytes, part_start):
            stretch = latest[buffer.dtype] = Buffer(buffer.dtype, 0)
            offsets[stretch] = offsets[buffer]
        sizes[stretch] = end - offsets[stretch]
        first_element = (offsets[buffer] - offsets[stretch]) * 8 // buffer.dtype.bitwidth
        windows[buffer] = ArenaWindow(stretch, first_element)
    return windows
