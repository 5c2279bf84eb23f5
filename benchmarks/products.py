"""Matrix products on WebGPU: there and back against onnxruntime, and an encoder against itself without Split-K."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import runtime
from benchmarks.row import Measurement
from benchmarks.timing import Arrays, chained, in_turns, model_of, on_webgpu, peer_session
from runtime.graph.facts import MICROSOFT
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostRegion

# The rows, the two widths, the pairs of products in a timed run, and the pairs of weights that they take turns on.
WORK = {
    "m1": (1, 2048, 8192, 32, 2),
    "m16": (16, 768, 3072, 64, 8),
    "m128": (128, 768, 3072, 64, 8),
    "m2048": (2048, 2048, 8192, 4, 1),
}
LAYERS, TOKENS, WIDTH, INNER, HEADS = 12, 32, 768, 3072, 12


def _weight(random: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return (random.standard_normal((rows, columns), np.float32) * rows**-0.5).astype(np.float16)


def _pairs(rows: int, width: int, inner: int, calls: int, turns: int) -> Measurement:
    random = np.random.default_rng(0)
    given = {"x": random.standard_normal((rows, width)).astype(np.float16), "zero": np.array([0]), "few": np.array([8])}
    for turn in range(turns):
        given |= {f"there{turn}": _weight(random, width, inner), f"back{turn}": _weight(random, inner, width)}
    feeds = {"unit": np.ones(1, np.float16)}

    def chain(length: int) -> tuple[bytes, Arrays]:
        nodes = [helper.make_node("Mul", ["x", "unit"], ["out0"])]
        for n in range(length):
            nodes.append(helper.make_node("MatMul", [f"out{n}", f"there{n % turns}"], [f"wide{n}"]))
            nodes.append(helper.make_node("MatMul", [f"wide{n}", f"back{n % turns}"], [f"out{n + 1}"]))
        nodes.append(helper.make_node("Slice", [f"out{length}", "zero", "few"], ["sliver"]))
        read = {name for node in nodes for name in node.input}
        return model_of(nodes, {name: array for name, array in given.items() if name in read}, ["sliver"], feeds), feeds

    exact = given["x"][:8].astype(np.float64) @ given["there0"].astype(np.float64) @ given["back0"].astype(np.float64)
    error = relative_error(on_webgpu(chain(1)[0]).run(None, feeds)[0], exact)
    ours, peer = (chained(session, chain, calls) for session in (on_webgpu, peer_session))
    return Measurement(ours, peer, error, 4 * (width * inner + rows * (width + inner)), 4 * rows * width * inner)


def _encoder() -> tuple[bytes, Arrays]:
    """BERT's layers, as `optimize` leaves them."""
    random, nodes = np.random.default_rng(0), list[onnx.NodeProto]()
    weights = {"last": np.array([TOKENS - 1], np.int32), "total": np.array(TOKENS, np.int32)}

    def op(op_type: str, *inputs: str | np.ndarray, outputs: int = 1, **attributes: object) -> str:
        names = [given if isinstance(given, str) else f"weight{len(nodes)}_{slot}" for slot, given in enumerate(inputs)]
        weights.update({name: given for name, given in zip(names, inputs, strict=True) if not isinstance(given, str)})
        nodes.append(helper.make_node(op_type, names, [f"t{len(nodes)}_{n}" for n in range(outputs)], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def linear(x: str, rows: int, columns: int) -> str:
        return op("Add", op("MatMul", x, _weight(random, rows, columns)), _weight(random, 100, columns)[0])

    def norm(x: str, added: str) -> str:
        return op(
            "LayerNormalization",
            op("Add", x, added),
            1 + _weight(random, 100, WIDTH)[0],
            _weight(random, 100, WIDTH)[0],
        )

    x, attention = (
        "x",
        partial(op, "GroupQueryAttention", outputs=3, domain=MICROSOFT, num_heads=HEADS, kv_num_heads=HEADS, causal=0),
    )
    for _ in range(LAYERS):
        mixed = attention(*(linear(x, WIDTH, WIDTH) for _ in range(3)), "", "", "last", "total")
        x = norm(x, linear(mixed, WIDTH, WIDTH))
        x = norm(x, linear(op("Gelu", linear(x, WIDTH, INNER)), INNER, WIDTH))
    feeds = {"x": random.standard_normal((1, TOKENS, WIDTH)).astype(np.float16)}
    return model_of(nodes, weights, [x], feeds), feeds


def _split_k() -> Measurement:
    model, feeds = _encoder()
    ours, unsplit = on_webgpu(model), runtime.InferenceSession(model, "webgpu", True, routes={"matmul": "tiled"})
    graph = (loaded := load(model)).graph
    (exact,) = HostRegion(loaded, {graph.inputs[0]: graph.inputs[0].dtype}, graph.outputs, widen=True).run(
        {graph.inputs[0]: feeds["x"]}
    )
    error = relative_error(ours.run(None, feeds)[0], exact)
    split, whole = in_turns(*(partial(session.run, None, feeds) for session in (ours, unsplit)))
    weights = LAYERS * WIDTH * (4 * WIDTH + 2 * INNER)
    return Measurement(split, whole, error, 2 * weights, 2 * TOKENS * weights)


def measure(work: str, _folder: Path) -> Measurement:
    return _split_k() if work == "encoder" else _pairs(*WORK[work])
