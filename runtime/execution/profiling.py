"""Where a plan's time goes: each launch's time, and how near it comes to the limit of the hardware."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.backends.base import Device
from runtime.execution.executable import Executable
from runtime.graph import expr
from runtime.io.files import replacing

_COPY_BYTES, _COPIES, _RUNS = 128 << 20, 24, 5


@dataclass(frozen=True)
class Timing:
    """`moved` counts each byte that a launch has to read or write once, and `operations` those of its products."""

    label: str
    microseconds: float
    moved: int
    operations: int


def timed(executable: Executable, sizes: Mapping[str, int]) -> list[Timing]:
    """The median of several runs, in which no launch overlaps another. State on the device advances with each."""
    runs = []
    for _ in range(_RUNS):
        executable.set_lengths(sizes)
        runs.append(executable.runner.time_launches(sizes))
    return [
        Timing(launch.label, float(microseconds), *(int(expr.evaluate(count, sizes)) for count in launch.work))
        for launch, microseconds in zip(executable.plan.launches, np.median(runs, axis=0), strict=True)
    ]


def copy_bandwidth(device: Device) -> float:
    """Bytes a microsecond, counting those read and those written."""
    spans, times = [device.allocate(_COPY_BYTES) for _ in range(2)], []
    for copies in (1, 1, 1 + _COPIES):
        started = time.perf_counter()
        device.copy_at_full_speed(spans[0], spans[1], copies)
        device.read(spans[0], np.dtype(np.int32), (1,))
        times.append(1e6 * (time.perf_counter() - started))
    return 2 * _COPY_BYTES * _COPIES / max(times[2] - times[1], 1)


class Profile:
    """`steps` has the timings of each plan, under a title."""

    def __init__(self, device: Device, steps: Mapping[str, Sequence[Timing]]) -> None:
        self._steps, self._bandwidth, self._rate = steps, copy_bandwidth(device), device.matmul_rate

    def _least(self, timing: Timing) -> float:
        return max(timing.moved / self._bandwidth, timing.operations / self._rate if self._rate else 0)

    def lines(self) -> Iterator[str]:
        """Launches that do the same work share a line."""
        products = f", and {self._rate / 1e6:.0f} TFLOP/s in 16-bit products by the card's rating" if self._rate else ""
        yield f"the limit is {self._bandwidth / 1e3:.0f} GB/s, as a copy reaches{products}"
        for title, timings in self._steps.items():
            groups: dict[tuple[str, int, int], list[Timing]] = defaultdict(list)
            for timing in timings:
                groups[timing.label, timing.moved, timing.operations].append(timing)
            yield f"{title}: {len(timings)} launches, {sum(t.microseconds for t in timings):.1f} us"
            yield f"{'count':>7} {'us each':>9} {'us in all':>10} {'MB each':>9} {'of limit':>9}  launch (route)"
            for total, group in sorted(
                ((sum(t.microseconds for t in g), g) for g in groups.values()), key=lambda p: -p[0]
            ):
                first, each = group[0], total / len(group)
                share = self._least(first) / max(each, 1e-3)
                yield f"{len(group):7} {each:9.1f} {total:10.1f} {first.moved / 1e6:9.2f} {share:9.0%}  {first.label}"

    def write_trace(self, path: Path) -> None:
        """In the Trace Event format, which Perfetto opens. Launches are laid end to end, a track for each step."""
        events: list[dict[str, object]] = []
        for track, (title, timings) in enumerate(self._steps.items(), 1):
            where, start = {"pid": 1, "tid": track}, 0.0
            events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **where})
            for t in timings:
                about = {
                    "bytes": t.moved,
                    "operations": t.operations,
                    "share_of_limit": self._least(t) / max(t.microseconds, 1e-3),
                }
                events.append({"ph": "X", "name": t.label, "ts": start, "dur": t.microseconds, "args": about, **where})
                start += t.microseconds
        with replacing(path) as (scratch,):
            scratch.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
