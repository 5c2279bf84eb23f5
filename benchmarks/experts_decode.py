"""A token of a model with experts through `Generator`, at context 1024, against the time that its bytes take."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

import compiler
import runtime
from benchmarks.decode import NEW_TOKENS, PROMPT, REPEATS, least_work, microseconds_per_token, unfused_logits
from benchmarks.row import BYTES_PER_US, Measurement
from models.shapes import SHAPES, build
from runtime.ops.accuracy import relative_error

_CHECKED_STEPS = 5


def _error(generator: runtime.Generator, optimized: Path, prompt: list[int]) -> float:
    """The median over the last few steps, since rounding now and then gives a token another expert.

    The reference is the fused graph in float32 on onnxruntime: the unfused one copies its experts for each token.
    """
    logits = []
    for steps in range(NEW_TOKENS - _CHECKED_STEPS + 1, NEW_TOKENS + 1):
        tokens = list(generator.generate(prompt, steps))
        logits.append(generator.driver.last_logits()[0])
    exact = unfused_logits(optimized, optimized, prompt + tokens[:-1])[-_CHECKED_STEPS:]
    return float(np.median(list(map(relative_error, logits, exact))))


def measure(work: str, folder: Path) -> Measurement:
    backend, shape_name, layers = work.split()
    shape = replace(SHAPES[shape_name], layers=int(layers))
    optimized = folder / "model.opt.onnx"
    compiler.optimize(build(shape, folder)).save(optimized)
    generator = runtime.Generator(optimized, backend, max_context=PROMPT + NEW_TOKENS, strict=True)
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, PROMPT).tolist()
    error = _error(generator, optimized, prompt)
    ours = np.median([microseconds_per_token(generator.generate(prompt, NEW_TOKENS)) for _ in range(REPEATS)])

    as_dense = replace(shape, intermediate=shape.intermediate * shape.experts_per_token)
    moved, operations = least_work(as_dense, 1, PROMPT + NEW_TOKENS // 2, 2)
    routers = 2 * shape.layers * shape.hidden * shape.experts
    return Measurement(float(ours), (moved + routers) / BYTES_PER_US, error, moved + routers, operations + routers)
