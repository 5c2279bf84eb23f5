"""DynamicSparseAttention alone, against gathering the selected rows and attending over them.

Every call selects other rows, so that what the calls of one run read does not stay in the card's cache.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, chained, model_of, on_webgpu, peer_replayed, peer_session, replayed
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error
from runtime.ops.dsa import OP_TYPE
from runtime.ops.dsa.reference import attend

HEADS, KV_HEADS, SIZE, SELECTED = 32, 8, 128, 2048
# The backend, the queries, the cached tokens, the calls in one timed run, and the caches that they take turns on.
WORK = {
    "cuda-decode": ("cuda", 1, 32768, 32, 2),
    "cuda-decode-8k": ("cuda", 1, 8192, 32, 8),
    "cuda-decode-128k": ("cuda", 1, 131072, 32, 1),
    "cuda-prefill": ("cuda", 512, 32768, 2, 2),
    "webgpu-decode": ("webgpu", 1, 32768, 64, 2),
}


def _operands(tokens: int, context: int, calls: int, caches: int) -> Arrays:
    """The cache already holds the new rows, as it does in an optimized model."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32).astype(np.float16)

    given = {"query": normal(1, tokens, HEADS * SIZE), "counts": np.full(tokens, SELECTED, np.int32)}
    given |= {"last": np.array([context - 1], np.int32), "total": np.array(context, np.int32)}
    for name in ("key", "value"):
        rows = normal(1, KV_HEADS, context, SIZE)
        given[name] = rows[:, :, -tokens:].swapaxes(1, 2).reshape(1, tokens, -1)
        given |= {f"{name}s{n}": rows.copy() for n in range(caches)}
    for call in range(calls):
        picks = [random.choice(context - tokens + s + 1, SELECTED, replace=False) for s in range(tokens)]
        given[f"indices{call}"] = np.array(picks, np.int32)
    return given


def _fused(query: str, call: int, cache: int) -> list[onnx.NodeProto]:
    inputs = [
        query,
        "key",
        "value",
        f"keys{cache}",
        f"values{cache}",
        "",
        "",
        f"indices{call}",
        "counts",
        "last",
        "total",
    ]
    return [helper.make_node(OP_TYPE, inputs, [f"out{call}"], domain=MICROSOFT, num_heads=HEADS, kv_num_heads=KV_HEADS)]


def _gathered(query: str, call: int, cache: int) -> list[onnx.NodeProto]:
    steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
        ("Gather", [f"keys{cache}", f"rows{call}"], "k", {"axis": 2}),
        ("Gather", [f"values{cache}", f"rows{call}"], "v", {"axis": 2}),
        ("Mul", [query, "scale"], "scaled", {}),
        ("Reshape", [f"scaled{call}", "grouped"], "q", {}),
        ("Transpose", [f"k{call}"], "kt", {"perm": [0, 1, 3, 2]}),
        ("MatMul", [f"q{call}", f"kt{call}"], "scores", {}),
        ("Softmax", [f"scores{call}"], "weights", {}),
        ("MatMul", [f"weights{call}", f"v{call}"], "mixed", {}),
        ("Reshape", [f"mixed{call}", "flat"], "out", {}),
    ]
    return [helper.make_node(op, inputs, [f"{name}{call}"], **attributes) for op, inputs, name, attributes in steps]


def _weights(nodes: list[onnx.NodeProto], given: Arrays, feeds: Arrays) -> Arrays:
    names = {name for node in nodes for name in node.input} - {*feeds, *(node.output[0] for node in nodes)}
    return {name: array for name, array in given.items() if name in names}


def _error(given: Arrays, output: np.ndarray) -> float:
    """Of the first call's last query, against float64."""
    key, value = (given[name][0][:, given["indices0"][-1]] for name in ("keys0", "values0"))
    query, sink = given["query"][0, -1].reshape(KV_HEADS, -1, SIZE), np.full((KV_HEADS, 1, 1), -np.inf)
    return relative_error(output[0, -1], attend(query, key=key, value=value, sink=sink, scale=SIZE**-0.5).ravel())


def _least(given: Arrays) -> tuple[int, int]:
    """A call's bytes, with each row that any query selects counted once, and its operations."""
    rows = len(np.unique(given["indices0"]))
    return 4 * rows * KV_HEADS * SIZE + 2 * given["query"].nbytes, 4 * given["query"].size * SELECTED


def _on_cuda(given: Arrays, calls: int, caches: int) -> Measurement:
    import torch

    nodes = [node for call in range(calls) for node in _fused("query", call, call % caches)]
    session = runtime.InferenceSession(model_of(nodes, given, [node.output[0] for node in nodes]), "cuda", True)
    error = _error(given, session.run(["out0"], {})[0])
    ours, held = replayed(session, calls), {name: torch.from_numpy(array).cuda() for name, array in given.items()}

    def gather_and_attend(call: int) -> Any:
        rows = held[f"indices{call}"]
        key, value = (
            held[f"{name}{call % caches}"][0].index_select(1, rows.view(-1)).unflatten(1, rows.shape).transpose(0, 1)
            for name in ("keys", "values")
        )
        query = held["query"].view(len(rows), HEADS, 1, SIZE)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    peer = peer_replayed([partial(gather_and_attend, call) for call in range(calls)])
    return Measurement(ours, peer, error, *_least(given))


def _on_webgpu(given: Arrays, calls: int, caches: int) -> Measurement:
    """Each call's output is the next one's query."""
    shapes = {"grouped": np.array([1, KV_HEADS, -1, SIZE]), "flat": np.array([1, 1, -1])}
    given = given | shapes | {"scale": np.array(SIZE**-0.5, np.float16)}
    given |= {f"rows{call}": given[f"indices{call}"][0] for call in range(calls)}
    names = [f"{name}{cache}" for name in ("keys", "values") for cache in range(caches)]
    given |= {f"stored {name}": given[name] for name in names}
    # The peer computes its caches once in either chain. It would gather from constants when it loads.
    computed = [helper.make_node("Mul", [f"stored {name}", "one"], [name]) for name in names]

    def chain(step: Any, length: int) -> tuple[bytes, Arrays]:
        nodes = [node for n in range(length) for node in step(f"out{n - 1}" if n else "query", n, n % caches)]
        nodes, feeds = computed * (step is _gathered) + nodes, {"query": given["query"], "one": np.ones(1, np.float16)}
        return model_of(nodes, _weights(nodes, given, feeds), [f"out{length - 1}"], feeds), feeds

    model, feeds = chain(_fused, 1)
    error = _error(given, on_webgpu(model).run(None, feeds)[0])
    ours = chained(on_webgpu, partial(chain, _fused), calls - 2)
    return Measurement(ours, chained(peer_session, partial(chain, _gathered), calls - 2), error, *_least(given))


def measure(work: str, _folder: Path) -> Measurement:
    backend, tokens, context, calls, caches = WORK[work]
    return (_on_cuda if backend == "cuda" else _on_webgpu)(_operands(tokens, context, calls, caches), calls, caches)
