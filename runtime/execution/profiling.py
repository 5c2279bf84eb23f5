"""Where a plan's time goes: each launch's time, and how near it comes to the limit of the hardware."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.backends.base import Device, Span
from runtime.execution.executable import Executable
from runtime.graph import expr
from runtime.io.files import replacing

_COPY_BYTES = 128 << 20
_NUM_COPIES = 24
_NUM_RUNS = 5


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The time and the work of one launch."""

    label: str
    microseconds: float
    bytes_moved: int  # each byte that it has to read or write, counted once
    operations: int  # those of its matmuls


def timed(executable: Executable, sizes: Mapping[str, int], write_lengths: Callable[[], None]) -> list[Timing]:
    """Each launch's median over several runs, in which no launches overlap. State on the device advances with each."""
    runs = []
    for _ in range(_NUM_RUNS):
        write_lengths()
        runs.append(executable.runner.time_launches(sizes))
    timings = []
    for launch, microseconds in zip(executable.plan.launches, np.median(runs, axis=0), strict=True):
        bytes_moved, operations = launch.work
        timing = Timing(
            label=launch.label,
            microseconds=float(microseconds),
            bytes_moved=int(expr.evaluate(bytes_moved, sizes)),
            operations=int(expr.evaluate(operations, sizes)),
        )
        timings.append(timing)
    return timings


def copy_bandwidth(device: Device) -> float:
    """Bytes a microsecond, counting those read and those written."""
    destination = device.allocate(_COPY_BYTES)
    source = device.allocate(_COPY_BYTES)
    _time_copies(device, destination, source, 1)  # to warm up
    baseline = _time_copies(device, destination, source, 1)
    extra = _time_copies(device, destination, source, 1 + _NUM_COPIES) - baseline
    return 2 * _COPY_BYTES * _NUM_COPIES / max(extra, 1)


def _time_copies(device: Device, destination: Span, source: Span, count: int) -> float:
    """In microseconds."""
    started = time.perf_counter()
    device.copy_at_full_speed(destination, source, count)
    device.read(destination, np.dtype(np.int32), (1,))  # which waits for the copies
    return 1e6 * (time.perf_counter() - started)


class Profile:
    """The timings of some plans, each under a title, beside the roofline of the device."""

    def __init__(self, device: Device, steps: Mapping[str, Sequence[Timing]]) -> None:
        self._steps = steps
        self._bandwidth = copy_bandwidth(device)
        self._matmul_rate = device.matmul_rate

    def _share_of_limit(self, timing: Timing, microseconds: float) -> float:
        """The minimum time for the work of `timing`, as a share of `microseconds`."""
        memory_time = timing.bytes_moved / self._bandwidth
        compute_time = timing.operations / self._matmul_rate if self._matmul_rate else 0
        return max(memory_time, compute_time) / max(microseconds, 1e-3)

    def lines(self) -> Iterator[str]:
        """A table for each plan. Launches that do the same work share a line."""
        limit = f"the limit is {self._bandwidth / 1e3:.0f} GB/s, as a copy reaches"
        if self._matmul_rate:
            limit += f", and {self._matmul_rate / 1e6:.0f} TFLOP/s in 16-bit products by the card's rating"
        yield limit
        for title, timings in self._steps.items():
            yield f"{title}: {len(timings)} launches, {_total_time(timings):.1f} us"
            yield f"{'count':>7} {'us each':>9} {'us in all':>10} {'MB each':>9} {'of limit':>9}  launch (route)"
            for group in sorted(_grouped_by_work(timings), key=_total_time, reverse=True):
                first = group[0]
                total = _total_time(group)
                mean = total / len(group)
                megabytes = first.bytes_moved / 1e6
                share = self._share_of_limit(first, mean)
                yield f"{len(group):7} {mean:9.1f} {total:10.1f} {megabytes:9.2f} {share:9.0%}  {first.label}"

    def write_trace(self, path: Path) -> None:
        """In the Trace Event format, which Perfetto opens. Launches are laid end to end, a track for each step."""
        events: list[dict[str, object]] = []
        for thread, (title, timings) in enumerate(self._steps.items(), 1):
            track = {"pid": 1, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **track})
            start = 0.0
            for timing in timings:
                duration = timing.microseconds
                args = {
                    "bytes": timing.bytes_moved,
                    "operations": timing.operations,
                    "share_of_limit": self._share_of_limit(timing, duration),
                }
                events.append({"ph": "X", "name": timing.label, "ts": start, "dur": duration, "args": args, **track})
                start += duration
        with replacing(path) as (scratch,):
            scratch.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _total_time(timings: Sequence[Timing]) -> float:
    return sum(timing.microseconds for timing in timings)


def _grouped_by_work(timings: Sequence[Timing]) -> list[list[Timing]]:
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.label, timing.bytes_moved, timing.operations].append(timing)
    return list(groups.values())
