"""Place scratch buffers in one arena. Buffers that are never live together share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

from runtime.plan.ir.scalar import Buffer


def assign(
    touched: Sequence[Iterable[Buffer]],
    sizes: Mapping[Buffer, int],
    inputs: Iterable[Buffer],
    outputs: Collection[Buffer],
) -> tuple[dict[Buffer, int], int]:
    """Offsets and the arena's size. `touched` lists each launch's buffers; `sizes` are aligned."""
    timeline = [list(inputs), *map(list, touched), list(outputs)]
    ends = {buffer: time for time, buffers in enumerate(timeline) for buffer in buffers if buffer.kind == "scratch"}
    freed: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, time in ends.items():
        freed[time].append(buffer)
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for time, buffers in enumerate(timeline):
        for buffer in buffers:
            if buffer in ends and buffer not in offsets:
                offset = 0
                for start, end in sorted(live.values()):
                    if start - offset >= sizes[buffer]:
                        break
                    offset = end
                offsets[buffer], live[buffer] = offset, (offset, offset + sizes[buffer])
                total = max(total, offset + sizes[buffer])
        for buffer in freed[time]:
            del live[buffer]
    return offsets, total


def overlap(buffers: Iterable[Buffer], offsets: Mapping[Buffer, int], sizes: Mapping[Buffer, int]) -> bool:
    """Whether two buffers of one launch share bytes."""
    places = sorted((offsets[buffer], sizes[buffer]) for buffer in set(buffers) if buffer in offsets)
    return any(start + size > following for (start, size), (following, _) in pairwise(places))


def windows(
    buffers: Iterable[Buffer], offsets: dict[Buffer, int], sizes: dict[Buffer, int], most: int
) -> dict[Buffer, tuple[Buffer, int]]:
    """Cover buffers with few stretches of the arena, each of one type and up to `most` bytes, and add those to it."""
    found: dict[Buffer, tuple[Buffer, int]] = {}
    latest: dict[object, Buffer] = {}
    for buffer in sorted((b for b in set(buffers) if b in offsets and sizes[b] <= most), key=offsets.__getitem__):
        end, window = offsets[buffer] + sizes[buffer], latest.get(buffer.dtype)
        if window is None or end - offsets[window] > most:
            window = latest[buffer.dtype] = Buffer(buffer.dtype, 0)
            offsets[window] = offsets[buffer]
        sizes[window] = end - offsets[window]
        found[buffer] = window, (offsets[buffer] - offsets[window]) * 8 // buffer.dtype.bitwidth
    return found
