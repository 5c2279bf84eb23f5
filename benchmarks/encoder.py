"""BERT-base through `run`, from token ids in host memory to hidden states in host memory, against torch.compile."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import compiler
import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, in_turns
from benchmarks.torch_encoder import CompiledEncoder
from models.folder import MODEL_FILE, save_model
from models.tracing import trace
from runtime.ops.accuracy import relative_error

WORK = {"1": (1, 128), "32": (32, 512)}  # requests and tokens
_REPEATS = 101


def seeded_bert(layers: int = 12) -> Any:
    """In float16. Biases and gains are drawn too, since an export leaves out those of 0 and 1."""
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers), add_pooling_layer=False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.half().eval()


def optimized_export(model: Any, folder: Path) -> Path:
    save_model(trace(model, decoder=False), folder)
    compiler.optimize(folder / MODEL_FILE).save(folder / "model.opt.onnx")
    return folder / "model.opt.onnx"


def token_feeds(batch: int, tokens: int) -> Arrays:
    ids = np.random.default_rng(0).integers(0, transformers.BertConfig().vocab_size, (batch, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def in_float32(model: Any, feeds: Arrays) -> np.ndarray:
    """The hidden states by transformers. The model stays on the card, in float32."""
    with torch.no_grad():
        inputs = {name: torch.from_numpy(array).cuda() for name, array in feeds.items()}
        return model.cuda().float()(**inputs).last_hidden_state.cpu().numpy()


def least_work(config: Any, batch: int, tokens: int) -> tuple[int, int]:
    """The bytes of the layers' weights, and the operations of all products."""
    width = config.hidden_size
    weights = config.num_hidden_layers * width * (4 * width + 2 * config.intermediate_size)
    return 2 * weights, batch * tokens * (2 * weights + config.num_hidden_layers * 4 * tokens * width)


def measure(work: str, folder: Path) -> Measurement:
    batch, tokens = WORK[work]
    model = seeded_bert()
    feeds = token_feeds(batch, tokens)
    session = runtime.InferenceSession(optimized_export(model, folder), "cuda", strict=True)
    peer = CompiledEncoder(model, batch, tokens)
    ours, theirs = in_turns(partial(session.run, None, feeds), partial(peer.run, feeds), repeats=_REPEATS)
    exact = in_float32(model, feeds)
    assert relative_error(peer.run(feeds), exact) < 2e-2, "the peer computes something else"
    error = relative_error(session.run(None, feeds)[0], exact)
    return Measurement(ours, theirs, error, *least_work(model.config, batch, tokens))
