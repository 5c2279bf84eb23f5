"""How commit 60f902f chose a token. A seed must go on giving the same ones."""

import numpy as np

from runtime.generation.sampling import gumbel_noise


def choose(logits, sampling, seed, position):
    """The next token, or -1 if no logit is finite."""
    scores = np.nan_to_num(logits.astype(np.float64), nan=-np.inf, neginf=-np.inf, posinf=np.inf)
    if scores.max() == -np.inf:
        return -1
    if sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1):
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[min(sampling.top_k or len(ranked), len(ranked)) - 1]]
        mass = np.exp((ranked - ranked[0]) / sampling.temperature).cumsum()
        cut = ranked[np.searchsorted(mass, sampling.top_p * mass[-1])] if sampling.top_p < 1 else ranked[-1]
        scores = np.where(scores >= cut, scores, -np.inf)
    if sampling.temperature > 0:
        scores = scores + sampling.temperature * gumbel_noise(seed, position, len(scores))
    return int(scores.argmax())
