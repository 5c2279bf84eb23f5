"""The second moments of a matmul's inputs, which say how much an error in its weights changes its results."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

_GROUPS = (2048, 1024, 512, 256)  # every block divides these
_BUDGET_BYTES = 2 << 30


def group_size(depths: Iterable[int]) -> int:
    """The largest with which the moments of inputs of these widths fit in memory together."""
    depths = list(depths)
    fitting = (size for size in _GROUPS if sum(4 * depth * min(depth, size) for depth in depths) <= _BUDGET_BYTES)
    return next(fitting, _GROUPS[-1])


class Moments:
    """Sums of `x x^T` over tokens. Only channels in the same run of `group` are related."""

    def __init__(self, depth: int, group: int = _GROUPS[-1]) -> None:
        self.depth = depth
        self.tokens = 0
        self.runs = [slice(start, min(start + group, depth)) for start in range(0, depth, group)]
        self.sums = [np.zeros((run.stop - run.start,) * 2, np.float32) for run in self.runs]

    def add(self, inputs: np.ndarray) -> None:
        rows = inputs.reshape(-1, self.depth).astype(np.float32)
        self.tokens += len(rows)
        for run, total in zip(self.runs, self.sums, strict=True):
            channels = np.ascontiguousarray(rows[:, run])
            total += channels.T @ channels
