"""Whole models through `Generator`: a token at context 1024, or the first token after a long prompt, read back."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import compiler
import runtime
from benchmarks.row import BYTES_PER_US, Measurement
from benchmarks.timing import in_turns
from models.shapes import SHAPES, DecoderShape, build
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.graph.walk import cone, operands
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostRegion, host_type

PROMPT, NEW_TOKENS, REPEATS = 992, 64, 7  # the contexts of the timed tokens are centred on 1024
LONG_PROMPTS = {"cuda": 2048, "webgpu": 512}
INT4_BYTES_PER_WEIGHT = 0.5 + 2 / 32  # with a 16-bit scale for each block
_NODES_AT_ONCE = 300  # of the reference, whose float32 weights then need not all fit in memory


def microseconds_per_token(tokens: Iterable[object]) -> float:
    """From the second token to the last, so that the prompt and start-up stay out."""
    times = [time.perf_counter() for _ in tokens]
    return 1e6 * (times[-1] - times[1]) / (len(times) - 2)


def unfused_logits(original: Path, optimized: Path, tokens: list[int]) -> np.ndarray:
    """The logits at every position, from the unfused graph in float32."""
    model, ids = load(original), np.array([tokens])
    feeds = step_feeds(model, Interface.read(load(optimized)), ids, np.ones(ids.shape, bool), {})
    values, logits = {value: feeds[value.name or ""] for value in model.graph.inputs}, model.graph.outputs[0]
    nodes = cone([logits])[0]
    for end in range(_NODES_AT_ONCE, len(nodes) + _NODES_AT_ONCE, _NODES_AT_ONCE):
        later = {logits, *(value for node in nodes[end:] for value in operands(node))}
        wanted = [value for node in nodes[end - _NODES_AT_ONCE : end] for value in node.outputs if value in later]
        region = HostRegion(model, {value: host_type(array) for value, array in values.items()}, wanted, widen=True)
        values |= zip(wanted, region.run(values), strict=True)
    return values[logits][0]


def _peers(shape: DecoderShape, backend: str, quantized: bool, context: int, tokens: int) -> Iterator[Any]:
    """Each build of the peer, for timed calls of `tokens` new tokens. The fastest counts."""
    if backend == "webgpu":
        yield import_module("benchmarks.ort_decoder").FusedDecoder(shape, context, quantized=quantized, tokens=tokens)
    elif shape.recurrent_layers:
        yield import_module("benchmarks.torch_hybrid").HybridDecoder(shape, context)
    else:
        for packs_mlp in (True, False):
            yield import_module("benchmarks.torch_decoder").CompiledDecoder(shape, context, packs_mlp=packs_mlp)


def least_work(shape: DecoderShape, tokens: int, context: int, weight_bytes: float) -> tuple[int, int]:
    """The bytes and the operations of a step that ends at `context`."""
    attention, width = shape.layers // (shape.recurrent_layers + 1), shape.heads * shape.head_size
    recurrent, channels = shape.layers - attention, 128 * shape.recurrent_heads
    columns = attention * ((2 + bool(recurrent)) * width + 2 * shape.kv_heads * shape.head_size)
    columns += recurrent * 5 * channels + shape.layers * 3 * shape.intermediate
    state = attention * 4 * shape.kv_heads * shape.head_size * context + recurrent * 8 * 128 * channels
    products = 2 * shape.hidden * (columns * tokens + shape.vocabulary)
    scores = attention * 4 * width * tokens * (context - tokens // 2)
    return int(shape.hidden * (columns + shape.vocabulary) * weight_bytes) + state, products + scores


def _first_token_times(generator: runtime.Generator, peer: Any, prompt: list[int]) -> list[float]:
    peer.first_token(prompt)
    return in_turns(lambda: list(generator.generate(prompt, 1)), lambda: peer.first_token(prompt))


def _decode_times(generator: runtime.Generator, peer: Any, prompt: list[int]) -> list[float]:
    """Medians. The two sides alternate, so that both see the same clocks."""
    list(peer.generate(len(prompt), 2))
    ours = []
    theirs = []
    for _ in range(REPEATS):
        ours.append(microseconds_per_token(generator.generate(prompt, NEW_TOKENS)))
        theirs.append(microseconds_per_token(peer.generate(len(prompt), NEW_TOKENS)))
    return [float(np.median(ours)), float(np.median(theirs))]


def measure(work: str, folder: Path) -> Measurement:
    backend, kind, shape_name, *weights = work.split()
    shape, optimized, quantized = SHAPES[shape_name], folder / "model.opt.onnx", weights == ["int4"]
    length, steps = (LONG_PROMPTS[backend], 1) if kind == "prefill" else (PROMPT, NEW_TOKENS)
    original = build(shape, folder)
    if quantized:
        compiler.quantize(original, calibration="none").save(folder / "model.int4.onnx")
        original = folder / "model.int4.onnx"
    compiler.optimize(original).save(optimized)
    generator = runtime.Generator(optimized, backend, max_context=length + steps, strict=True)
    prompt = np.random.default_rng(0).integers(0, shape.vocabulary, length).tolist()
    tokens = list(generator.generate(prompt, steps))
    error = relative_error(
        generator.driver.last_logits()[0], unfused_logits(original, optimized, prompt + tokens[:-1])[-1]
    )
    new_tokens = length if kind == "prefill" else 1
    moved, operations = least_work(shape, new_tokens, length + steps // 2, INT4_BYTES_PER_WEIGHT if quantized else 2)
    if backend == "webgpu" and shape.recurrent_layers:  # its peer is the limit
        times = [microseconds_per_token(generator.generate(prompt, steps)) for _ in range(REPEATS)]
        return Measurement(float(np.median(times)), moved / BYTES_PER_US, error, moved, operations)
    timed = _first_token_times if kind == "prefill" else _decode_times
    runs = [timed(generator, peer, prompt) for peer in _peers(shape, backend, quantized, length + steps, new_tokens)]
    ours, theirs = min(runs, key=lambda times: times[1])
    return Measurement(ours, theirs, error, moved, operations)
