"""What a benchmark row returns."""

from __future__ import annotations

from dataclasses import dataclass

BYTES_PER_US = 3.02e6  # of a copy on an H100


@dataclass(frozen=True)
class Measurement:
    """Median times in microseconds, and the relative error of the timed code against a more precise reference.

    `moved` counts the bytes that any implementation must read and write, and `operations` those of its products.
    """

    ours_us: float
    peer_us: float
    error: float
    moved: int = 0
    operations: int = 0
