"""A token of a whole model at context 1024, read back, through `Generator`."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import compiler
import runtime
from benchmarks.row import Measurement
from models.shapes import SHAPES, build
from runtime.accuracy import relative_error
from runtime.graph.host import HostRegion
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load

PROMPT, NEW_TOKENS, REPEATS = 992, 64, 7  # the contexts of the timed tokens are centred on 1024


def microseconds_per_token(tokens: Iterable[object]) -> float:
    """From the second token to the last, so that the prompt and start-up stay out."""
    times = [time.perf_counter() for _ in tokens]
    return 1e6 * (times[-1] - times[1]) / (len(times) - 2)


def unfused_logits(original: Path, optimized: Path, tokens: list[int]) -> np.ndarray:
    """The logits at every position, from the unfused graph in float32."""
    model, ids = load(original), np.array([tokens])
    feeds = step_feeds(model, Interface.read(load(optimized)), ids, np.ones(ids.shape, bool), {})
    region = HostRegion(
        model, {value: value.dtype for value in model.graph.inputs}, model.graph.outputs[:1], widen=True
    )
    return region.run({value: feeds[value.name or ""] for value in model.graph.inputs})[0][0]


def measure(shape_name: str, folder: Path) -> Measurement:
    from benchmarks.torch_decoder import CompiledDecoder

    shape, optimized = SHAPES[shape_name], folder / "model.opt.onnx"
    original = build(shape, folder)
    compiler.optimize(original).save(optimized)
    generator = runtime.Generator(optimized, "cuda", max_context=PROMPT + NEW_TOKENS, strict=True)
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, PROMPT).tolist()
    tokens = list(generator.generate(prompt, NEW_TOKENS))
    assert generator._last is not None
    error = relative_error(generator._last.logits()[0], unfused_logits(original, optimized, prompt + tokens[:-1])[-1])
    peer = CompiledDecoder(shape, PROMPT + NEW_TOKENS)
    ours, theirs = [], []
    for _ in range(REPEATS):  # in turns, so that both see the same clocks
        ours.append(microseconds_per_token(generator.generate(prompt, NEW_TOKENS)))
        theirs.append(microseconds_per_token(peer.generate(PROMPT, NEW_TOKENS)))
    return Measurement(float(np.median(ours)), float(np.median(theirs)), error)
