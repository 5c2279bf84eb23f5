"""GroupQueryAttention in float64, written to read like its equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from runtime.ops.gqa.geometry import Geometry


def rotate(x: np.ndarray, *, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    """Rotate `[tokens, heads, size]` by tables of shape `[tokens, pairs]`."""
    pairs = np.arange(cos.shape[-1])
    first = 2 * pairs if interleaved else pairs
    second = first + 1 if interleaved else first + len(pairs)
    cos = cos[:, None]
    sin = sin[:, None]
    rotated = x.copy()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def _rms_norm(x: np.ndarray, gain: np.ndarray, epsilon: float) -> np.ndarray:
    return x * gain / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def attend(
    geometry: Geometry,
    *,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    past_key: np.ndarray,
    past_value: np.ndarray,
    cos: np.ndarray | None = None,
    sin: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    sink: np.ndarray | None = None,
    gains: Sequence[np.ndarray] = (),
    epsilon: float = 1e-6,
    stored: Sequence[Callable[[np.ndarray], np.ndarray]] = (),
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One request: output, keys and values.

    New tokens are `[tokens, heads * size]`, the past is `[kv_heads, past, size]`, the tables have a row for each new
    token, and the bias broadcasts to `[heads, tokens, past + tokens]`. `gains` normalize queries and keys.
    `stored` gives new keys and values as a quantized cache reads them back.
    """
    q, k, v = (x.astype(np.float64).reshape(len(x), -1, geometry.head_size) for x in (query, key, value))
    if gains:
        query_gain, key_gain = gains
        q = _rms_norm(q, query_gain, epsilon)
        k = _rms_norm(k, key_gain, epsilon)
    if cos is not None and sin is not None:
        cos = cos.astype(np.float64)
        sin = sin.astype(np.float64)
        q = rotate(q, cos=cos, sin=sin, interleaved=geometry.interleaved)
        k = rotate(k, cos=cos, sin=sin, interleaved=geometry.interleaved)
    if stored:
        stored_key, stored_value = stored
        k = stored_key(k)
        v = stored_value(v)
    keys = np.concatenate([past_key.astype(np.float64), k.swapaxes(0, 1)], axis=1)
    values = np.concatenate([past_value.astype(np.float64), v.swapaxes(0, 1)], axis=1)

    scores = geometry.scale * q.swapaxes(0, 1) @ keys.repeat(geometry.group, 0).swapaxes(1, 2)
    if geometry.softcap:
        scores = geometry.softcap * np.tanh(scores / geometry.softcap)
    if bias is not None:
        scores = scores + bias.astype(np.float64)
    if geometry.causal:
        distance = past_key.shape[1] + np.arange(len(q))[:, None] - np.arange(keys.shape[1])
        scores = np.where((distance >= 0) & (distance < (geometry.window or np.inf)), scores, -np.inf)

    sink_logit = np.full(geometry.heads, -np.inf) if sink is None else sink.astype(np.float64)
    max_score = np.maximum(scores.max(-1, keepdims=True), sink_logit[:, None, None])
    weights = np.exp(scores - max_score)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sink_logit[:, None, None] - max_score)
    output = weights @ values.repeat(geometry.group, 0)
    return output.swapaxes(0, 1).reshape(len(q), -1), keys, values
