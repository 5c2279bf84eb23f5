"""The first token after a long prompt through two DeepSeek-V3.2 layers, against the time that its products take."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

import compiler
import runtime
from benchmarks.row import Measurement
from benchmarks.timing import in_turns
from models.shapes import SHAPES, build, config_of
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error

SHAPE = replace(SHAPES["deepseek-v3.2"], layers=2, intermediate=2048)
OPERATIONS_PER_US = 765e6  # of cuBLAS on an H100
_REFERENCE_CHUNK = 500  # tokens


def _operations(tokens: int) -> int:
    """Of the weights, of absorbed attention over the selected latents, and of the indexer over all visible keys."""
    latent = SHAPE.latent
    assert latent is not None
    assert latent.query_rank is not None
    row = latent.rank + latent.rotary_size
    index_channels = latent.index_heads * latent.index_size
    weights = SHAPE.hidden * (latent.query_rank + row + latent.index_size + latent.index_heads)
    weights += latent.query_rank * (SHAPE.heads * (SHAPE.head_size + latent.rotary_size) + index_channels)
    weights += SHAPE.heads * SHAPE.head_size * (2 * latent.rank + SHAPE.hidden) + 3 * SHAPE.hidden * SHAPE.intermediate
    visible = np.arange(1, tokens + 1)
    attention = int(np.minimum(visible, latent.top_k).sum()) * SHAPE.heads * (row + latent.rank)
    return 2 * SHAPE.layers * (tokens * weights + attention + int(visible.sum()) * index_channels)


def exact_logits(original: Path, prompt: list[int]) -> np.ndarray:
    """From transformers in float32 on the card, with the weights of the export."""
    import torch
    import transformers

    with torch.device("cuda"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config_of(SHAPE, SHAPE.layers), dtype=torch.float32)
        weights = load(original).graph.initializers
        for name, parameter in model.named_parameters():
            stored = weights[f"model.{name}"]
            assert stored.const_value is not None
            values = torch.tensor(stored.const_value.numpy())
            parameter.copy_(values.T if any(node.op_type == "MatMul" for node in stored.consumers()) else values)
        cache = transformers.DynamicCache(config=model.config)
        for chunk in torch.tensor([prompt]).split(_REFERENCE_CHUNK, 1):
            logits = model.eval()(chunk, cache=cache, use_cache=True, logits_to_keep=1).logits
    return np.asarray(logits[0, -1].cpu())


def measure(work: str, folder: Path) -> Measurement:
    tokens = int(work)
    original = build(SHAPE, folder)
    compiler.optimize(original).save(folder / "model.opt.onnx")
    generator = runtime.Generator(folder / "model.opt.onnx", "cuda", max_context=tokens + 1, strict=True)
    prompt = np.random.default_rng(0).integers(0, SHAPE.vocabulary, tokens).tolist()
    (ours,) = in_turns(lambda: list(generator.generate(prompt, 1)), repeats=7)
    error = relative_error(generator.driver.last_logits()[0], exact_logits(original, prompt))
    operations = _operations(tokens)
    return Measurement(ours, operations / OPERATIONS_PER_US, error, operations=operations)
