"""Place scratch buffers in one arena. Buffers that are never live together share bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from runtime.plan.scalar import Buffer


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
