"""The host's side of the device's sampler: what to write to a request's buffers, and how to read a step's result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from runtime.generation.sampling import FLOAT32_MAX, Draw, Logprobs, Sampling
from runtime.plan.lower.sampler.layout import Result, Settings


def initial_contents(
    sampling: Sampling,
    *,
    seed: int,
    prompt: Sequence[int] | np.ndarray,
    generated: Sequence[int] | np.ndarray,
    vocabulary: int,
    masked: bool,
) -> dict[str, np.ndarray]:
    """What to write to the start of each buffer when a request takes a slot. Those that are left out are not read."""
    sampling.check_vocabulary(vocabulary)
    contents = {"settings": _settings(sampling, seed=seed, vocabulary=vocabulary, masked=masked).words()}
    if sampling.penalises:
        counts = np.zeros(vocabulary, np.int32)
        seen = np.asarray(prompt, np.int64)
        counts[seen[seen < vocabulary]] = 1  # a model may embed tokens that it has no logit for
        np.add.at(counts, np.asarray(generated, np.int64), 2)
        contents["counts"] = counts
    if sampling.logit_bias:
        bias = np.zeros(vocabulary, np.float32)
        bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        contents["bias"] = bias
    return contents


def _settings(sampling: Sampling, *, seed: int, vocabulary: int, masked: bool) -> Settings:
    is_random = sampling.noise_scale > 0
    return Settings(
        temperature=sampling.noise_scale,
        top_k=int(sampling.top_k) if is_random and sampling.top_k < vocabulary else 0,
        top_p=float(sampling.top_p) if is_random else 1.0,
        max_gap=min(sampling.max_gap, FLOAT32_MAX),
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=int(seed),
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
        penalised=sampling.penalises,
        biased=bool(sampling.logit_bias),
        masked=bool(masked),
    )


def mask_contents(allowed: np.ndarray | None, bits: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """What to write before each step of a masked request: the tokens that both masks allow.

    `allowed` has a boolean for each token, and `bits` is already packed, in a row for each draw. One may be None.
    """
    if allowed is None:
        assert bits is not None
        return {"allowed": bits}
    packed = np.packbits(allowed, bitorder="little")
    words = np.zeros(-(-packed.size // 4), np.int32)
    words.view(np.uint8)[: packed.size] = packed
    return {"allowed": words if bits is None else words & bits[0]}


def read_draw(words: np.ndarray, sampling: Sampling) -> Draw:
    """`words` is a request's result buffer, as int32."""
    token = int(words[Result.token])
    if token < 0 or sampling.logprobs is None:
        return Draw(token, None)
    floats = words.view(np.float32)
    tokens = words[Result.top_tokens :][: sampling.logprobs].tolist()
    logprobs = floats[Result.top_logprobs :][: sampling.logprobs].tolist()
    top = {each: logprob for each, logprob in zip(tokens, logprobs, strict=True) if each >= 0}
    return Draw(token, Logprobs(token, float(floats[Result.logprob]), top))
