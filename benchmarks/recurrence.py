"""GatedDeltaNet alone: on CUDA against flash-linear-attention, and on WebGPU against onnxruntime's LinearAttention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, chained, model_of, on_card, on_webgpu, peer_replayed, peer_session, replayed
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error
from runtime.ops.gdn.reference import recur

HEADS, SIZE = 32, 128
# The backend, the batch, the tokens, and the calls in one timed run: enough that their data does not stay in the cache.
WORK = {
    "cuda-2k": ("cuda", 1, 2048, 4),
    "cuda-8k": ("cuda", 1, 8192, 2),
    "cuda-decode": ("cuda", 1, 1, 64),
    "cuda-decode-b64": ("cuda", 64, 1, 2),
    "webgpu-2k": ("webgpu", 1, 2048, 16),
    "webgpu-decode": ("webgpu", 1, 1, 1000),
}


def _operands(seed: int, batch: int, tokens: int, key_heads: int, dtype: Any) -> Arrays:
    random = np.random.default_rng(seed)
    query, key = random.standard_normal((2, batch, tokens, key_heads, SIZE), np.float32)
    return {
        "query": (query / np.linalg.norm(query, axis=-1, keepdims=True)).astype(dtype),
        "key": (key / np.linalg.norm(key, axis=-1, keepdims=True)).astype(dtype),
        "value": random.standard_normal((batch, tokens, HEADS, SIZE), np.float32).astype(dtype),
        "decay": -random.exponential(0.05, (batch, tokens, HEADS)).astype(np.float32),
        "beta": random.uniform(0, 1, (batch, tokens, HEADS)).astype(np.float32),
        "state": random.standard_normal((batch, HEADS, SIZE, SIZE), np.float32),
    }


def _error(given: Arrays, output: np.ndarray) -> float:
    """Of the first request's first key head, against float64."""
    group = HEADS // given["key"].shape[2]
    own = {name: given[name][0, :, : 1 if name in ("query", "key") else group] for name in given if name != "state"}
    return relative_error(output[0, :, :group], recur(**own, state=given["state"][0, :group], scale=SIZE**-0.5)[0])


def _least(given: Arrays) -> tuple[int, int]:
    """A call's bytes, and its operations token by token."""
    moved = sum(array.nbytes for array in (*given.values(), given["value"], given["state"]))
    return moved, 6 * SIZE * given["value"].size


def _node(names: dict[str, str], outputs: list[str]) -> onnx.NodeProto:
    inputs = [names.get(role, "") for role in ("query", "key", "value", "", "decay", "beta", "state")]
    return helper.make_node("GatedDeltaNet", inputs, outputs, domain=MICROSOFT)


def _on_cuda(batch: int, tokens: int, calls: int) -> Measurement:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    sets = [_operands(seed, batch, tokens, HEADS // 2, ml_dtypes.bfloat16) for seed in range(calls)]
    nodes = [_node({role: f"{role}{n}" for role in sets[0]}, [f"output{n}", f"present{n}"]) for n in range(calls)]
    weights = {f"{role}{n}": array for n, each in enumerate(sets) for role, array in each.items()}
    session = runtime.InferenceSession(
        model_of(nodes, weights, [name for node in nodes for name in node.output]), "cuda", True
    )
    error = _error(sets[0], session.run(["output0"], {})[0])
    ours = replayed(session, calls)

    rule = chunk_gated_delta_rule if tokens > 1 else fused_recurrent_gated_delta_rule
    names = ("q", "k", "v", "g", "beta", "initial_state")
    arguments = [dict(zip(names, map(on_card, each.values()), strict=True)) for each in sets]
    peer = peer_replayed([partial(rule, **each, output_final_state=True) for each in arguments])
    return Measurement(ours, peer, error, *_least(sets[0]))


def _chain(
    node: Callable[[dict[str, str], list[str]], onnx.NodeProto], given: Arrays, length: int
) -> tuple[bytes, Arrays]:
    """Each call's output and state feed the next. Only a gate is fed, and a sliver of the result is read."""
    nodes, names = [], {role: role for role in given}
    for n in range(length):
        nodes.append(node(names, [f"output{n}", f"present{n}"]))
        names |= {"value": f"output{n}", "state": f"present{n}"}
    nodes.append(helper.make_node("Slice", [names["value"], "zero", "one", "one"], ["sliver"]))
    weights = {role: array for role, array in given.items() if role != "beta"} | {
        "zero": np.array([0]),
        "one": np.array([1]),
    }
    return model_of(nodes, weights, ["sliver"], {"beta": given["beta"]}), {"beta": given["beta"]}


def _on_webgpu(batch: int, tokens: int, calls: int) -> Measurement:
    given = _operands(0, batch, tokens, HEADS, np.float16)
    single = model_of([_node({role: role for role in given}, ["output"])], {}, ["output"], given)
    error = _error(given, on_webgpu(single).run(None, given)[0])
    packed = {
        role: (a if role == "state" else a.reshape(batch, tokens, -1)).astype(np.float16) for role, a in given.items()
    }

    def linear_attention(names: dict[str, str], outputs: list[str]) -> onnx.NodeProto:
        inputs = [names[role] for role in ("query", "key", "value", "state", "decay", "beta")]
        return helper.make_node(
            "LinearAttention", inputs, outputs, domain=MICROSOFT, q_num_heads=HEADS, kv_num_heads=HEADS
        )

    ours = chained(on_webgpu, partial(_chain, _node, given), calls)
    peer = chained(peer_session, partial(_chain, linear_attention, packed), calls)
    return Measurement(ours, peer, error, *_least(given))


def measure(work: str, _folder: Path) -> Measurement:
    backend, batch, tokens, calls = WORK[work]
    return (_on_cuda if backend == "cuda" else _on_webgpu)(batch, tokens, calls)
