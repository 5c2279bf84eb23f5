"""The gated delta rule in float64, token by token."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class RecurrenceResult(NamedTuple):
    outputs: np.ndarray  # [tokens, heads, dv]
    state: np.ndarray  # [heads, dv, dk], after the last token
    deltas: np.ndarray  # [tokens, heads, dv]: what each token wrote under its key


def recur(
    *,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    decay: np.ndarray | None,
    beta: np.ndarray | None,
    state: np.ndarray,
    scale: float,
) -> RecurrenceResult:
    """Runs one request.

    Queries and keys are `[tokens, key heads, dk]`, values `[tokens, heads, dv]` and the state `[heads, dv, dk]`. The
    log-decay is `[tokens, heads]` or `[tokens, heads, dk]`. Without `beta` nothing is retrieved before writing.
    """
    heads = value.shape[1]
    query = query.astype(np.float64).repeat(heads // query.shape[1], axis=1)
    key = key.astype(np.float64).repeat(heads // key.shape[1], axis=1)
    state = state.astype(np.float64)
    deltas = value.astype(np.float64)
    outputs = np.zeros(value.shape)
    for t in range(len(value)):
        if decay is not None:
            state = state * np.exp(decay[t].astype(np.float64)).reshape(len(state), 1, -1)
        if beta is not None:
            retrieved = np.einsum("hvk,hk->hv", state, key[t])
            deltas[t] = beta[t].astype(np.float64)[:, None] * (deltas[t] - retrieved)
        state = state + deltas[t][:, :, None] * key[t][:, None, :]
        outputs[t] = scale * np.einsum("hvk,hk->hv", state, query[t])
    return RecurrenceResult(outputs, state, deltas)
