"""A decode step of dense latent attention alone, against the absorbed form by PyTorch's batched matmuls."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, model_of, on_card, peer_replayed, replayed
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error
from runtime.ops.dsa.reference import attend
from runtime.ops.gqa import OP_TYPE

LATENT, ROTARY, SCALE = 512, 64, 0.11472
SIZE = LATENT + ROTARY
# The heads, the requests, their context, and the calls in one timed run. Each call has a cache of its own.
WORK = {"b32": (16, 32, 4096, 2), "32k": (128, 1, 32768, 6)}


def _call(heads: int, call: int) -> list[onnx.NodeProto]:
    """As the compiler writes it: the latents and the rotary keys are two caches."""
    past = f"past{call}"
    inputs = ["query", "new", "new", past, past, "last", "total"]
    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": 1, "scale": SCALE}
    return [
        helper.make_node("Concat", [f"latents{call}", f"rotary{call}"], [past], axis=3),
        helper.make_node(OP_TYPE, inputs, [f"out{call}", f"k{call}", f"v{call}"], domain=MICROSOFT, **attributes),
    ]


def _ours(query: np.ndarray, rows: np.ndarray, calls: int) -> tuple[float, np.ndarray]:
    requests, heads, _ = query.shape
    context = rows.shape[1]
    given: Arrays = {"query": query.reshape(requests, 1, -1), "new": rows[:, -1:]}
    given |= {"last": np.full(requests, context - 1, np.int32), "total": np.array(context, np.int32)}
    for call in range(calls):
        given |= {f"latents{call}": rows[:, None, :-1, :LATENT], f"rotary{call}": rows[:, None, :-1, LATENT:]}
    nodes = [node for call in range(calls) for node in _call(heads, call)]
    session = runtime.InferenceSession(model_of(nodes, given, [f"out{call}" for call in range(calls)]), "cuda", True)
    output = session.run(None, {})[0].reshape(query.shape)
    return replayed(session, calls), output


def _peer(query: np.ndarray, rows: np.ndarray, calls: int) -> float:
    import torch

    scaled = on_card(query) * SCALE
    held = on_card(rows)

    def absorbed(cache: Any) -> Any:
        return torch.bmm(torch.softmax(torch.bmm(scaled, cache.transpose(1, 2)), -1), cache[..., :LATENT])

    return peer_replayed([partial(absorbed, held.clone()) for _ in range(calls)])


def measure(work: str, _folder: Path) -> Measurement:
    heads, requests, context, calls = WORK[work]
    random = np.random.default_rng(0)
    query = random.standard_normal((requests, heads, SIZE), np.float32).astype(np.float16)
    rows = random.standard_normal((requests, context, SIZE), np.float32).astype(np.float16)
    ours, output = _ours(query, rows, calls)
    exact = attend(query[-1:], key=rows[-1:], value=rows[-1:], sink=np.full((1, 1, 1), -np.inf), scale=SCALE)
    operations = 2 * requests * heads * context * (SIZE + LATENT)
    error = relative_error(output[-1:], exact)
    return Measurement(ours, _peer(query, rows, calls), error, rows.nbytes + 2 * query.nbytes, operations)
