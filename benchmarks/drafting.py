"""Speculative decoding through `Generator`, against the same without a drafter.

Seeded weights have no text to predict, so a logit bias fixes the token on both sides. A drafter then is as right as the
row asks.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import compiler
import runtime
from benchmarks.decode import PROMPT, REPEATS, microseconds_per_token, unfused_logits
from benchmarks.row import Measurement
from models.shapes import SHAPES, build
from runtime.generation.engine.governor import FullWidth
from runtime.ops.accuracy import relative_error

_TOKEN = 7
_BIAS = {_TOKEN: 1000.0}
_NEW_TOKENS = {"step": 65, "reply": 256}  # the contexts of the timed steps are centred on 1024


@dataclass
class _Drafter:
    right: int  # of each draft's leading tokens
    calls: list[float] = field(default_factory=list)  # the time of each

    def __call__(self, _tokens: list[int], count: int) -> list[int]:
        self.calls.append(time.perf_counter())
        return [_TOKEN if number < self.right else _TOKEN + 1 for number in range(count)]


def measure(work: str, folder: Path) -> Measurement:
    """A `step` scores 8 tokens, with the host's work. A `reply` is timed by the token, and drafts as it sees fit."""
    backend, kind, shape_name, right = work.split()
    shape = SHAPES[shape_name]
    original = build(shape, folder)
    optimized = folder / "model.opt.onnx"
    compiler.optimize(original).save(optimized)
    new_tokens = _NEW_TOKENS[kind]
    drafter = _Drafter(int(right))
    plain = runtime.Generator(optimized, backend, PROMPT + new_tokens, strict=True)
    drafting = runtime.Generator(optimized, backend, PROMPT + new_tokens, strict=True, draft=drafter)
    if kind == "step":
        drafting.driver.speculation.governor = FullWidth()
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, PROMPT).tolist()

    def timed(generator: runtime.Generator) -> float:
        drafter.calls.clear()
        microseconds = microseconds_per_token(generator.generate(prompt, new_tokens, logit_bias=_BIAS))
        if generator is drafting and kind == "step":
            return 1e6 * float(np.median(np.diff(drafter.calls)))
        return microseconds

    for generator in (plain, drafting):
        tokens = list(generator.generate(prompt, new_tokens, logit_bias=_BIAS))
    logits = drafting.driver.last_logits()[0]
    ours, peer = np.median([[timed(drafting), timed(plain)] for _ in range(REPEATS)], axis=0).tolist()
    return Measurement(
        ours, peer, relative_error(logits, unfused_logits(original, optimized, prompt + tokens[:-1])[-1])
    )
