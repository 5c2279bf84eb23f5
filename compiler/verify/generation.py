"""A prompt through `Generator`, whose greedy tokens must be those that the original ranks first."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from compiler.verify.feeds import Arrays, FeedMaker
from compiler.verify.outcome import Outcome
from compiler.verify.pair import Pair
from runtime.errors import BackendError, FeedError, ModelError
from runtime.generation.generator import Generator
from runtime.ops.host import HostError

_TITLE = "generate"
_OUTPUT = "the choice of tokens"
_NEW_TOKENS = 8
_NEW_TOKENS_WITHOUT_CACHE = 2  # each costs a call on the whole prompt
_SHORT_PROMPT = 8  # for a model that takes one token at a time, or rejects the long prompt


def check_generation(path: Path, backend: str, pair: Pair, maker: FeedMaker, length: int, outcome: Outcome) -> None:
    """The error of a token is by how much its logit falls short of the largest, over the range of the logits."""
    interface = maker.interface
    count = _NEW_TOKENS if interface.state else _NEW_TOKENS_WITHOUT_CACHE
    if maker.sizes(1, length)[1] == 1:
        length = _SHORT_PROMPT
    length = max(min(length, (interface.max_context or length + count) - count), 1)
    try:
        generator = Generator(path, backend, length + count)
    except ModelError as error:
        outcome.notes.append(f"{_TITLE} is skipped: {error}")
        return
    prompt = np.random.default_rng(0).integers(0, interface.vocabulary or 2, length).tolist()
    reason = ""
    for attempt in (prompt, prompt[:_SHORT_PROMPT]):
        try:
            _generate(generator, pair, maker, attempt, count, outcome)
            return
        except HostError as error:
            reason = f"the original rejects it ({error})"
        except BackendError as error:
            reason = str(error)
    outcome.notes.append(f"{_TITLE} is skipped: {reason}")


def _generate(
    generator: Generator, pair: Pair, maker: FeedMaker, prompt: list[int], count: int, outcome: Outcome
) -> None:
    """Raises `HostError` if the original rejects the prompt, or a step after it."""
    detail = f"{count} after a prompt of {len(prompt)}"
    try:
        tokens = list(generator.generate(prompt, count, end_tokens=()))
    except (ModelError, FeedError) as error:
        if all(np.isfinite(logits.max()) for logits in _original_logits(pair, maker, prompt, [0] * count)):
            outcome.add(_TITLE, {_OUTPUT: np.inf}, f"{detail}, which is refused: {error}")
        else:
            outcome.notes.append(f"{_TITLE} is skipped: the original's logits are not finite")
        return
    shortfalls = []
    doubtful = []  # the tokens that fall short after a router's close call
    follows_close_call = False
    for number, logits in enumerate(_original_logits(pair, maker, prompt, tokens)):
        shortfalls.append(_shortfall(logits, tokens[number]))
        follows_close_call |= any(close.any() for close in pair.close_calls.values())
        if follows_close_call and outcome.tolerance < shortfalls[-1] < np.inf:
            doubtful.append(number)
    left_out = doubtful if 2 * len(doubtful) <= count else []  # a fault would spoil most of them
    outcome.count_tokens(count, len(left_out))
    shortfalls = [0.0 if number in left_out else shortfall for number, shortfall in enumerate(shortfalls)]
    outcome.add(_TITLE, {_OUTPUT: max(shortfalls)}, detail)


def _original_logits(pair: Pair, maker: FeedMaker, prompt: list[int], tokens: list[int]) -> Iterator[np.ndarray]:
    """The logits from which each of `tokens` is chosen. The prompt is one call, if the model takes that."""
    interface = maker.interface
    random = np.random.default_rng(0)
    history = [*prompt, *tokens[:-1]]
    batch, first_end = maker.sizes(1, len(prompt))
    state: Arrays = {}
    start = 0
    for end in range(first_end, len(history) + 1):
        ids = np.tile(history[start:end], (batch, 1))
        outputs = pair.run_original(maker.step(ids, np.ones((batch, end), bool), state, random))
        if interface.state:
            state = {past: outputs[present] for past, present in interface.state.items()}
            start = end
        if end >= len(prompt):
            logits = outputs[interface.logits or ""]
            yield logits.reshape(-1, logits.shape[-1])[-1]


def _shortfall(logits: np.ndarray, token: int) -> float:
    finite = logits[np.isfinite(logits)]
    if not np.isfinite(logits[token]):
        return np.inf
    return float((finite.max() - logits[token]) / max(np.ptp(finite), 1e-30))
