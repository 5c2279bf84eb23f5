"""How a token is chosen. The kernels in `runtime/kernels/portable/sample_*.wgsl` do the same on a device."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import numpy as np

from runtime.errors import FeedError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, numbers.Real) or not 0 <= self.temperature < math.inf:
            raise FeedError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}")
        if not isinstance(self.top_k, numbers.Integral) or self.top_k < 0:
            raise FeedError(f"top_k must be a whole number, or 0 for no limit, not {self.top_k!r}")
        if not isinstance(self.top_p, numbers.Real) or not 0 < self.top_p <= 1:
            raise FeedError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def gumbel_noise(seed: int, position: int, count: int) -> np.ndarray:
    """A function of the seed, the position and the token alone, so neither the batch nor the backend changes a draw."""
    stream = _mix(np.array([(seed + position * 0x9E3779B9) % 2**32], np.uint32))
    uniform = ((_mix(_mix(np.arange(count, dtype=np.uint32)) ^ stream) >> 9) + 0.5) / 2**23
    return -np.log(-np.log(uniform))


def choose(logits: np.ndarray, sampling: Sampling, seed: int, position: int) -> int:
    """The next token, or -1 if no logit is finite."""
    scores = np.nan_to_num(logits.astype(np.float64), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
    if scores.max() == -np.inf:
        return -1
    if sampling.filters:
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[min(sampling.top_k or len(ranked), len(ranked)) - 1]]
        mass = np.exp((ranked - ranked[0]) / sampling.temperature).cumsum()
        cut = ranked[np.searchsorted(mass, sampling.top_p * mass[-1])] if sampling.top_p < 1 else ranked[-1]
        scores = np.where(scores >= cut, scores, -np.inf)
    if sampling.temperature > 0:
        scores = scores + sampling.temperature * gumbel_noise(seed, position, len(scores))
    return int(scores.argmax())
