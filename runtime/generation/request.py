"""What an engine is asked to do."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from runtime.generation.sampling import Sampling


@dataclass(frozen=True)
class Request:
    """`tokens` is `[batch, length]`, with `pads[row]` slots of padding on the left of each prompt."""

    tokens: np.ndarray
    pads: np.ndarray
    seeds: np.ndarray
    steps: int
    sampling: Sampling
    min_chunk: int = 1  # so many tokens of the prompt must go through the model in its first call

    @property
    def kind(self) -> dict[str, bool]:
        return {"padded": bool(self.pads.any()), "filtered": self.sampling.filters}
