"""How far a quantized model's results are from the original's."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

Pairs = Iterable[tuple[np.ndarray, np.ndarray]]  # of the original's rows and the quantized model's


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits.astype(np.float32), -1e30)  # a token that is ruled out adds nothing
    shifted -= shifted.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def of_logits(pairs: Pairs) -> dict[str, float]:
    """Means over the tokens. The divergence is in nats, with the original as the truth."""
    divergences = []
    agreements = []
    for original, quantized in pairs:
        wanted = _log_softmax(original)
        actual = _log_softmax(quantized)
        divergences.append((np.exp(wanted) * (wanted - actual)).sum(axis=-1, dtype=np.float64))
        agreements.append(wanted.argmax(axis=-1) == actual.argmax(axis=-1))
    divergence = np.concatenate(divergences)
    agreement = float(np.concatenate(agreements).mean())
    return {"kl_divergence": max(float(divergence.mean()), 0.0), "top1_agreement": agreement, "tokens": len(divergence)}


def of_vectors(pairs: Pairs) -> dict[str, float]:
    wanted, actual = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
    lengths = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(actual, axis=-1)
    cosines = np.divide((wanted * actual).sum(axis=-1), lengths, out=np.ones_like(lengths), where=lengths > 0)
    return {"cosine_similarity": float(cosines.mean()), "vectors": len(cosines)}


def sentence(figures: dict[str, float]) -> str:
    if "kl_divergence" in figures:
        return (
            f"KL divergence {figures['kl_divergence']:.3g} and top-1 agreement {figures['top1_agreement']:.1%} "
            f"against the original, on {figures['tokens']} held-out tokens"
        )
    return (
        f"cosine similarity {figures['cosine_similarity']:.5f} to the original, on {figures['vectors']} held-out "
        "vectors; there are no logits for a KL divergence or a top-1 agreement"
    )
