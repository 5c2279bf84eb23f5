"""The gated delta rule in float64, token by token."""

from __future__ import annotations

import numpy as np


def recur(
    *,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    decay: np.ndarray | None,
    beta: np.ndarray | None,
    state: np.ndarray,
    scale: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One request: the outputs, the final state, and each token's delta.

    Queries and keys are `[tokens, key heads, dk]`, values `[tokens, heads, dv]` and the state `[heads, dv, dk]`. The
    log-decay is `[tokens, heads]` or `[tokens, heads, dk]`. Without `beta` nothing is retrieved before writing.
    """
    q, k = (x.astype(np.float64).repeat(value.shape[1] // x.shape[1], 1) for x in (query, key))
    s, outputs, deltas = state.astype(np.float64), np.zeros(value.shape), value.astype(np.float64)
    for t in range(len(value)):
        if decay is not None:
            s = s * np.exp(decay[t].astype(np.float64)).reshape(len(s), 1, -1)
        if beta is not None:
            deltas[t] = beta[t].astype(np.float64)[:, None] * (deltas[t] - np.einsum("hvk,hk->hv", s, k[t]))
        s = s + deltas[t][:, :, None] * k[t][:, None, :]
        outputs[t] = scale * np.einsum("hvk,hk->hv", s, q[t])
    return outputs, s, deltas
