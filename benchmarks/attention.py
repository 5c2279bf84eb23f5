"""GroupQueryAttention alone: on CUDA against cuDNN, and on WebGPU against onnxruntime's own kernel.

Fusewright's times include appending the new keys and values to the cache, which cuDNN's do not.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import compiler
import runtime
from benchmarks.decode import microseconds_per_token
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, chained, model_of, on_card, on_webgpu, peer_replayed, peer_session, replayed
from runtime.generation.engine.driver import Batch
from runtime.graph.facts import MICROSOFT
from runtime.ops.accuracy import relative_error
from runtime.ops.gqa import OP_TYPE, Geometry
from runtime.ops.gqa.reference import attend

HEADS, KV_HEADS, NEW_TOKENS, VOCABULARY = 32, 8, 64, 64


@dataclass(frozen=True)
class Work:
    """`calls` are in one timed run: enough that their data does not stay in the card's cache."""

    kind: str
    tokens: int
    calls: int
    batch: int = 1
    size: int = 128
    dtype: Any = np.float16
    padding: int = 0  # on the left of the last request

    @property
    def least(self) -> tuple[int, int]:
        """A call's bytes and operations."""
        queries, lengths = 1 if self.kind == "decode" else self.tokens, [self.tokens] * self.batch
        lengths[-1] -= self.padding
        pairs = sum(n if queries == 1 else n * n // 2 for n in lengths)
        return 4 * self.size * self.batch * (KV_HEADS * self.tokens + HEADS * queries), 4 * HEADS * self.size * pairs


WORK = {
    "prefill-2k": Work("prefill", 2048, 4),
    "prefill-8k": Work("prefill", 8192, 2),
    "prefill-2047": Work("prefill", 2047, 4),
    "prefill-h64": Work("prefill", 2048, 6, size=64),
    "prefill-h256": Work("prefill", 2048, 2, size=256),
    "prefill-bf16": Work("prefill", 2048, 4, dtype=ml_dtypes.bfloat16),
    "prefill-padded": Work("prefill", 2048, 2, batch=2, padding=300),
    "decode-4k": Work("decode", 4096, 16),
    "decode-32k": Work("decode", 32768, 4),
    "decode-b8": Work("decode", 4096, 4, batch=8),
    "decode-b32": Work("decode", 4096, 2, batch=32),
    "decode-h64": Work("decode", 4096, 16, size=64),
    "decode-h256": Work("decode", 4096, 8, size=256),
    "webgpu-prefill-2k": Work("webgpu", 2048, 8),
}


def _node(inputs: list[str], outputs: list[str]) -> onnx.NodeProto:
    return helper.make_node(OP_TYPE, inputs, outputs, domain=MICROSOFT, num_heads=HEADS, kv_num_heads=KV_HEADS)


def _operands(work: Work, *rows: int) -> Arrays:
    random = np.random.default_rng(0)
    heads = {"query": HEADS, "key": KV_HEADS, "value": KV_HEADS}
    return {
        name: random.standard_normal((*rows, n * work.size), np.float32).astype(work.dtype) for name, n in heads.items()
    }


def _exact(work: Work, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    """In float64, for the last tokens of one request."""
    past = len(key) - len(query)
    rows = [x[:past].reshape(past, KV_HEADS, -1).swapaxes(0, 1) for x in (key, value)]
    geometry = Geometry(ir.DataType.FLOAT, HEADS, KV_HEADS, work.size, work.size**-0.5)
    return attend(geometry, query=query, key=key[past:], value=value[past:], past_key=rows[0], past_value=rows[1])[0]


def _prefill_error(work: Work, given: Arrays, output: np.ndarray) -> float:
    keys = (given[name][-1, work.padding :] for name in ("key", "value"))
    return relative_error(output[-1, -16:], _exact(work, given["query"][-1, -16:], *keys))


def _lengths(work: Work) -> Arrays:
    return {"last": np.full(work.batch, work.tokens - 1, np.int32), "total": np.array(work.tokens, np.int32)}


def _cudnn(work: Work, queries: int) -> float:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    dtype, options = on_card(np.zeros(1, work.dtype)).dtype, {"is_causal": queries > 1, "enable_gqa": True}
    shapes = [(work.batch, HEADS, queries, work.size), *[(work.batch, KV_HEADS, work.tokens, work.size)] * 2]
    sets = [[torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes] for _ in range(work.calls)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return peer_replayed([partial(torch.nn.functional.scaled_dot_product_attention, *s, **options) for s in sets])


def _prefill(work: Work, _folder: Path) -> Measurement:
    """The peer of a padded batch is cuDNN without the padding, which is faster than with a mask."""
    given, nodes, weights = _operands(work, work.batch, work.tokens), [], _lengths(work)
    if work.padding:
        weights["hidden"] = np.zeros((work.batch, 1, 1, work.tokens), work.dtype)
        weights["hidden"][-1, ..., : work.padding] = -6e4
        weights["square"] = np.array([work.tokens] * 2)
        nodes.append(helper.make_node("Expand", ["hidden", "square"], ["bias"]))
    feeds = {f"{name}{call}": array for call in range(work.calls) for name, array in given.items()}
    rest = ["", "", "last", "total", *(["", "", "", "bias"] if work.padding else [])]
    nodes += [
        _node([*(f"{name}{n}" for name in given), *rest], [f"out{n}", f"k{n}", f"v{n}"]) for n in range(work.calls)
    ]
    session = runtime.InferenceSession(
        model_of(nodes, weights | feeds, [f"out{n}" for n in range(work.calls)]), "cuda", True
    )
    error = _prefill_error(work, given, session.run(["out0"], {})[0])
    return Measurement(replayed(session, work.calls), _cudnn(work, work.tokens), error, *work.least)


def _stack(work: Work, tables: Arrays, layers: int, path: Path) -> runtime.Generator:
    """A decoder of nothing but attention. A layer's output is the next one's query, and the first's the logits."""
    nodes = [helper.make_node("Gather", [f"{name}s", "ids"], [name]) for name in tables]
    nodes += [
        helper.make_node("Shape", ["mask"], ["length"], start=1),
        helper.make_node("Shape", ["mask"], ["requests"], end=1),
        helper.make_node("Cast", ["length"], ["total"], to=onnx.TensorProto.INT32),
        helper.make_node("Sub", ["total", "one"], ["end"]),
        helper.make_node("Expand", ["end", "requests"], ["last"]),
    ]
    for n in range(layers):
        inputs = [f"out{n - 1}" if n else "query", "key", "value", f"past_k{n}", f"past_v{n}", "last", "total"]
        nodes.append(_node(inputs, [f"out{n}", f"present_k{n}", f"present_v{n}"]))
    nodes.append(helper.make_node("Concat", ["out0", f"out{layers - 1}"], ["both"], axis=2))
    nodes.append(helper.make_node("MatMul", ["both", "head"], ["logits"]))
    weights = {f"{name}s": table for name, table in tables.items()} | {"one": np.ones(1, np.int32)}
    weights["head"] = np.eye(2 * HEADS * work.size, VOCABULARY, dtype=work.dtype)
    state = [f"{side}{n}" for n in range(layers) for side in "kv"]
    model = onnx.ModelProto.FromString(model_of(nodes, weights, ["logits", *(f"present_{name}" for name in state)]))
    dtype, declare = helper.np_dtype_to_tensor_dtype(np.dtype(work.dtype)), helper.make_tensor_value_info
    model.graph.input.extend(
        declare(name, onnx.TensorProto.INT64, ["b", n]) for name, n in (("ids", "s"), ("mask", "t"))
    )
    model.graph.input.extend(declare(f"past_{name}", dtype, ["b", KV_HEADS, "p", work.size]) for name in state)
    compiler.optimize(model).save(path)
    return runtime.Generator(path, "cuda", work.tokens + 1, strict=True)


def _decode(work: Work, folder: Path) -> Measurement:
    """A cache is updated in place only under `Generator`: this is the difference between a deep and a shallow stack."""
    tables, times = _operands(work, VOCABULARY), []
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (work.batch, work.tokens - NEW_TOKENS + 1)).tolist()
    for layers in (work.calls, 2 * work.calls):
        generator = _stack(work, tables, layers, folder / f"{layers}.onnx")
        tokens = prompts[0] + generator.generate_batch(prompts, NEW_TOKENS)[0][:-1]
        times.append(
            np.median([microseconds_per_token(generator.driver.stream(Batch(prompts, NEW_TOKENS))) for _ in range(5)])
        )
    exact = _exact(work, tables["query"][tokens[-1:]], tables["key"][tokens], tables["value"][tokens])
    error = relative_error(generator.driver.last_logits()[0], exact[0, :VOCABULARY])
    return Measurement(float(times[1] - times[0]) / work.calls, _cudnn(work, 1), error, *work.least)


def _on_webgpu(work: Work, _folder: Path) -> Measurement:
    given = _operands(work, 1, work.tokens)
    weights, feeds = (
        given | _lengths(work) | {"zero": np.array([0]), "one": np.array([1])},
        {"unit": np.ones(1, work.dtype)},
    )

    def chain(length: int, ends: str = "one") -> tuple[bytes, Arrays]:
        """Each call's output is the next one's query, and a sliver of the last is read."""
        nodes = [helper.make_node("Mul", ["query", "unit"], ["out0"])]
        nodes += [
            _node([f"out{n}", "key", "value", "", "", "last", "total"], [f"out{n + 1}", f"k{n}", f"v{n}"])
            for n in range(length)
        ]
        nodes.append(helper.make_node("Slice", [f"out{length}", "zero", ends, "one"], ["sliver"]))
        return model_of(
            nodes, weights | {"all": np.array([work.tokens])} if ends == "all" else weights, ["sliver"], feeds
        ), feeds

    error = _prefill_error(work, given, on_webgpu(chain(1, "all")[0]).run(None, feeds)[0])
    ours, peer = (chained(session, chain, work.calls) for session in (on_webgpu, peer_session))
    return Measurement(ours, peer, error, *work.least)


def measure(name: str, folder: Path) -> Measurement:
    return {"prefill": _prefill, "decode": _decode, "webgpu": _on_webgpu}[WORK[name].kind](WORK[name], folder)
