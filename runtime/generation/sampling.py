"""How a token is chosen. The kernels in `runtime/kernels/portable/sampler_*.wgsl` do the same on a device."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import FeedError
from runtime.plan.lower.sampler.layout import MAX_LOGPROBS

FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
# Between these, a temperature times the noise neither overflows nor vanishes in float32.
_MIN_TEMPERATURE = 1e-20
_MAX_TEMPERATURE = 1e20


class _FrozenBias(Mapping[int, float]):
    """Unlike a mapping proxy, it can be hashed, copied and pickled, and so can a `Sampling` that holds it."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._biases = dict(biases)

    def __getitem__(self, token: int) -> float:
        return self._biases[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(frozenset(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _as_float(value: Any) -> float:
    """NaN, which lies in no range, for what is not a number or is too large for a float."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan


def _checked_bias(biases: Any) -> _FrozenBias:
    if not isinstance(biases, Mapping):
        raise FeedError(f"logit_bias must map token ids to numbers, not be a {type(biases).__name__}")
    checked = {}
    for token, value in biases.items():
        if not _is_whole(token) or token < 0:
            raise FeedError(f"the keys of logit_bias must be token ids, not {token!r}")
        bias = _as_float(value)
        if not (abs(bias) <= FLOAT32_MAX or bias == -math.inf):
            raise FeedError(f"logit_bias[{token}] must be a finite float32, or -inf to ban the token, not {value!r}")
        checked[int(token)] = bias
    return _FrozenBias(checked)


@dataclass(frozen=True)
class Sampling:
    """The bias and the penalties come first; then temperature, top-k, top-p and min-p. Ties at a cut are all kept.

    Attributes:
        temperature: 0 takes the likeliest token.
        top_k: Keeps this many tokens. 0 keeps all.
        top_p: Keeps the fewest tokens that have this share of the probability that top-k left.
        min_p: Keeps the tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: Divides a positive logit, and multiplies a negative one, of a prompt or generated token.
        presence_penalty: Comes off the logit of a token that has been generated.
        frequency_penalty: Comes off a token's logit for each time that it has been generated.
        logit_bias: Is added to the logits of these tokens. -inf bans one.
        logprobs: Reports the log-probability of each token, and of this many of the likeliest, by the raw logits.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, numbers.Real) or not 0 <= self.temperature < math.inf:
            raise FeedError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}")
        if not isinstance(self.top_k, numbers.Integral) or self.top_k < 0:
            raise FeedError(f"top_k must be a whole number, or 0 for no limit, not {self.top_k!r}")
        if not isinstance(self.top_p, numbers.Real) or not 0 < self.top_p <= 1:
            raise FeedError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        self._check_float("min_p", 0, 1, "from 0 to 1")
        self._check_float("repetition_penalty", _FLOAT32_TINY, FLOAT32_MAX, "a finite float32 above 0, or 1 for none")
        self._check_float("presence_penalty", -FLOAT32_MAX, FLOAT32_MAX, "a finite float32")
        self._check_float("frequency_penalty", -FLOAT32_MAX, FLOAT32_MAX, "a finite float32")
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        if self.logprobs is not None:
            if not _is_whole(self.logprobs) or not 0 <= self.logprobs <= MAX_LOGPROBS:
                raise FeedError(f"logprobs must be None or a count from 0 to {MAX_LOGPROBS}, not {self.logprobs!r}")
            object.__setattr__(self, "logprobs", int(self.logprobs))

    def _check_float(self, name: str, least: float, most: float, expected: str) -> None:
        value = getattr(self, name)
        if not least <= _as_float(value) <= most:
            raise FeedError(f"{name} must be {expected}, not {value!r}")
        object.__setattr__(self, name, float(value))

    def check_vocabulary(self, vocabulary: int) -> None:
        """Raises `FeedError` if the bias names a token that the model does not have."""
        if (token := max(self.logit_bias, default=-1)) >= vocabulary:
            raise FeedError(f"logit_bias names token {token}, but the model's tokens are 0 to {vocabulary - 1}")

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def noise_scale(self) -> float:
        """The temperature, within what float32 can work with. One that is too small for that is greedy."""
        temperature = self.temperature.item() if isinstance(self.temperature, np.generic) else self.temperature
        return 0.0 if temperature < _MIN_TEMPERATURE else float(min(temperature, _MAX_TEMPERATURE))

    @property
    def max_gap(self) -> float:
        """How far below the best score min-p keeps a token."""
        return -self.noise_scale * math.log(self.min_p) if self.min_p > 0 else math.inf


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities by the raw logits. `top` has the likeliest tokens first, and none whose logit is -inf."""

    token: int
    logprob: float
    top: dict[int, float]


class Draw(NamedTuple):
    token: int  # -1 if a logit is NaN or +inf, or if no allowed one is finite
    logprobs: Logprobs | None


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def gumbel_noise(seed: int, position: int, count: int) -> np.ndarray:
    """A function of the seed, the position and the token alone, so neither the batch nor the backend changes a draw."""
    return _noise_of(np.arange(count), seed, position)


def _noise_of(tokens: np.ndarray, seed: int, position: int) -> np.ndarray:
    stream = _mix(np.array([(seed + position * 0x9E3779B9) % 2**32], np.uint32))
    uniform = ((_mix(_mix(tokens.astype(np.uint32)) ^ stream) >> 9) + 0.5) / 2**23
    return -np.log(-np.log(uniform))


def draw(
    logits: np.ndarray,
    sampling: Sampling,
    *,
    seed: int,
    prompt: Sequence[int] | np.ndarray,
    generated: Sequence[int] | np.ndarray,
    allowed: np.ndarray | None = None,
) -> Draw:
    """The next token, computed in float64. `allowed` has a boolean for each token."""
    raw = logits.astype(np.float64)
    if not raw.max() < np.inf:
        return Draw(-1, None)
    scores = adjusted_scores(raw, sampling, prompt=prompt, generated=generated, allowed=allowed)
    token = int(scores.argmax())
    if scores[token] == -np.inf:
        return Draw(-1, None)
    if sampling.noise_scale > 0:
        kept = kept_tokens(scores, sampling)
        noise = _noise_of(kept, int(seed), len(prompt) + len(generated))
        token = int(kept[(scores[kept] - scores[token] + sampling.noise_scale * noise).argmax()])
    return Draw(token, None if sampling.logprobs is None else _logprobs(raw, token, sampling.logprobs))


def adjusted_scores(
    logits: np.ndarray,
    sampling: Sampling,
    *,
    prompt: Sequence[int] | np.ndarray,
    generated: Sequence[int] | np.ndarray,
    allowed: np.ndarray | None = None,
) -> np.ndarray:
    """The logits after the bias, the penalties and the mask. A token that cannot be drawn has -inf."""
    scores = logits.astype(np.float64)
    if sampling.logit_bias:
        sampling.check_vocabulary(len(scores))
        biased = list(sampling.logit_bias)
        scores[biased] = _saturated(scores[biased] + list(sampling.logit_bias.values()))
    if sampling.penalises:
        repeated, counts = np.unique(np.asarray(generated, np.int64), return_counts=True)
        seen = np.concatenate([np.asarray(prompt, np.int64), repeated])
        seen = seen[seen < len(scores)]  # a model may embed tokens that it has no logit for
        before = scores[seen]
        penalty = sampling.repetition_penalty
        scores[seen] = _saturated(np.where(before < 0, before * penalty, before / penalty))
        scores[repeated] = _saturated(scores[repeated] - _saturated(sampling.frequency_penalty * counts))
        scores[repeated] = _saturated(scores[repeated] - sampling.presence_penalty)
    return scores if allowed is None else np.where(allowed, scores, -np.inf)


def _saturated(scores: np.ndarray) -> np.ndarray:
    """A finite score stays finite in float32, as it does on a device."""
    return np.where(scores == -np.inf, scores, scores.clip(-FLOAT32_MAX, FLOAT32_MAX))


def kept_tokens(scores: np.ndarray, sampling: Sampling) -> np.ndarray:
    """The tokens that top-k, top-p and min-p leave, in rising order, for a sampling that is not greedy."""
    top = scores.max()
    kept = _best_tokens(scores, sampling.top_k or len(scores))
    if sampling.top_p < 1:
        ranked = np.sort(scores[kept])[::-1]
        mass = np.exp((ranked - top) / sampling.noise_scale).cumsum()
        cut = ranked[np.searchsorted(mass, float(sampling.top_p) * mass[-1])]
        kept = kept[scores[kept] >= cut]
    return kept[top - scores[kept] <= sampling.max_gap]


def _best_tokens(scores: np.ndarray, count: int) -> np.ndarray:
    """The `count` best that are finite, and those that tie with the last of them, in rising order."""
    finite = np.flatnonzero(scores > -np.inf)
    if count >= len(finite):
        return finite
    rank = len(finite) - int(count)
    return np.flatnonzero(scores >= np.partition(scores[finite], rank)[rank])


def _logprobs(raw: np.ndarray, token: int, count: int) -> Logprobs:
    shifted = raw - raw.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = _best_tokens(raw, max(count, 1))
    top = best[np.argsort(-raw[best], kind="stable")[:count]]
    return Logprobs(token, float(logprobs[token]), dict(zip(top.tolist(), logprobs[top].tolist(), strict=True)))
