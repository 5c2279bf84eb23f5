"""Whole models through `Engine`: sampling, a step of many requests, a mixed load, and the next turn of a chat."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import compiler
import runtime
from benchmarks.decode import NEW_TOKENS, PROMPT, REPEATS, least_work, microseconds_per_token, unfused_logits
from benchmarks.row import BYTES_PER_US, Measurement
from models.shapes import SHAPES, DecoderShape, build
from runtime.ops.accuracy import relative_error

FILTERS: tuple[dict[str, Any], ...] = ({"top_k": 40, "top_p": 0.9}, {"top_p": 0.9})
BATCH_PROMPT = 513  # so that the prefix cache has all but one token, and the timed contexts are centred on 544
MIXED_REQUESTS = 256
MIXED_LENGTHS = (100, 1024)  # of the prompts, and of the replies
HISTORY = 4000
TURN = 16
_OPERATIONS = 765e6  # of cuBLAS on an H100, in a microsecond
_CHECKED_PROMPT = 200


@dataclass(frozen=True)
class _Bench:
    backend: str
    shape: DecoderShape
    original: Path
    optimized: Path
    random: np.random.Generator

    def engine(self, context: int, **settings: Any) -> runtime.Engine:
        return runtime.Engine(self.optimized, self.backend, context, strict=True, **settings)

    def prompt(self, length: int) -> list[int]:
        return self.random.integers(0, self.shape.vocabulary, length).tolist()

    def error(self, engine: runtime.Engine, requests: int) -> float:
        """That of the likeliest logits of the last of some requests, at its last token."""
        prompts = [self.prompt(_CHECKED_PROMPT) for _ in range(requests)]
        replies = [engine.submit(prompt, NEW_TOKENS, logprobs=20) for prompt in prompts]
        done = [reply.result() for reply in replies][-1]
        assert done.logprobs is not None
        top = done.logprobs[-1].top
        logits = unfused_logits(self.original, self.optimized, prompts[-1] + done.tokens[:-1])[-1]
        return relative_error(np.array([*top.values()]) + np.logaddexp.reduce(logits), logits[[*top]])


def _medians(*runs: Callable[[], float]) -> list[float]:
    """The runs alternate, so that all see the same clocks."""
    return np.median([[run() for run in runs] for _ in range(REPEATS)], axis=0).tolist()


def _sampled(bench: _Bench) -> Measurement:
    prompt = bench.prompt(PROMPT)
    with bench.engine(PROMPT + NEW_TOKENS) as engine:

        def timer(**settings: Any) -> Callable[[], float]:
            return lambda: microseconds_per_token(engine.submit(prompt, NEW_TOKENS, **settings))

        greedy, *sampled = _medians(timer(), *(timer(temperature=1.0, **each) for each in FILTERS))
        error = bench.error(engine, 1)
    return Measurement(max(sampled), greedy, error, *least_work(bench.shape, 1, PROMPT + NEW_TOKENS // 2, 2))


def _batch(bench: _Bench, requests: int) -> Measurement:
    """The last request is timed. The others run longer, so that all share each of its steps."""
    context = BATCH_PROMPT + 2 * NEW_TOKENS
    prompts = [bench.prompt(BATCH_PROMPT) for _ in range(requests)]
    peer = import_module("benchmarks.torch_batch").BatchDecoder(bench.shape, requests, BATCH_PROMPT + NEW_TOKENS // 2)
    with bench.engine(context, cache_tokens=2 * requests * context, max_requests=requests) as engine:

        def ours() -> float:
            replies = [engine.submit(prompt, 2 * NEW_TOKENS) for prompt in prompts]
            microseconds = microseconds_per_token(islice(replies[-1], NEW_TOKENS))
            for reply in replies:
                reply.result()
            return microseconds

        ours()
        own, theirs = _medians(ours, lambda: microseconds_per_token(peer.generate(NEW_TOKENS)))
        error = bench.error(engine, requests)
    return Measurement(own, theirs, error)


def _least_time(shape: DecoderShape, lengths: list[list[int]]) -> float:
    """The prompts' products, and then the bytes of the replies, with the weights read once for all in each step."""
    weights = least_work(shape, 1, 0, 2)[0] - _state_bytes(shape, 0)
    products = sum(least_work(shape, prompt, prompt, 2)[1] for prompt, _ in lengths)
    state = sum(new * _state_bytes(shape, prompt + new // 2) for prompt, new in lengths)
    steps = max(new for _, new in lengths)
    return products / _OPERATIONS + (steps * weights + state) / BYTES_PER_US


def _state_bytes(shape: DecoderShape, context: int) -> int:
    return least_work(shape, 1, context, 0)[0]


def _mixed(bench: _Bench) -> Measurement:
    low, high = MIXED_LENGTHS
    lengths = bench.random.integers(low, high + 1, (MIXED_REQUESTS, 2)).tolist()
    with bench.engine(2 * high, max_requests=MIXED_REQUESTS) as engine:

        def ours() -> float:
            work = [(bench.prompt(prompt), new) for prompt, new in lengths]
            start = time.perf_counter()
            replies = [engine.submit(prompt, new, 1.0, **FILTERS[0]) for prompt, new in work]
            for reply in replies:
                reply.result()
            return 1e6 * (time.perf_counter() - start)

        own = float(np.median([ours() for _ in range(3)]))
        error = bench.error(engine, MIXED_REQUESTS)
    return Measurement(own, _least_time(bench.shape, lengths), error)


def _turn(bench: _Bench) -> Measurement:
    with bench.engine(HISTORY + TURN + 1) as engine:

        def first_token(*, is_cached: bool) -> float:
            history = bench.prompt(HISTORY)
            if is_cached:
                engine.submit(history, 1).result()
            prompt = history + bench.prompt(TURN)
            start = time.perf_counter()
            engine.submit(prompt, 1).result()
            return 1e6 * (time.perf_counter() - start)

        cached, uncached = _medians(lambda: first_token(is_cached=True), lambda: first_token(is_cached=False))
        error = bench.error(engine, 1)
    return Measurement(cached, uncached, error)


_KINDS: dict[str, Callable[..., Measurement]] = {"sampled": _sampled, "batch": _batch, "mixed": _mixed, "turn": _turn}


def measure(work: str, folder: Path) -> Measurement:
    backend, kind, shape_name, *numbers = work.split()
    shape = SHAPES[shape_name]
    original = build(shape, folder)
    optimized = folder / "model.opt.onnx"
    compiler.optimize(original).save(optimized)
    bench = _Bench(backend, shape, original, optimized, np.random.default_rng(0))
    return _KINDS[kind](bench, *map(int, numbers))
