"""What a benchmark row returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """Median times in microseconds, and the relative error of the timed code against a float32 reference."""

    ours_us: float
    peer_us: float
    error: float
