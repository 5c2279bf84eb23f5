"""A small seeded model for each op that has routes, on which the self-test runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from runtime.graph.facts import MICROSOFT
from runtime.ops import dsa, matmul, matmul_by_head, mha
from runtime.ops.dsa import routes as dsa_routes
from runtime.ops.gdn import routes as gdn_routes
from runtime.ops.gqa import routes as gqa_routes
from runtime.ops.indexer import routes as indexer_routes
from runtime.ops.moe import routes as moe_routes
from runtime.ops.routing import Route

_HEAD_SIZE = 64
_LATENT_SIZE = 128
_HEADS = 4
_PAST = 150  # keys in the cache: two tiles and a part of one
_SELECTED = 90


class Sketch:
    """A model and its feeds, being built. Floats are exact in float16, so a sketch has the same numbers in any type."""

    def __init__(self, dtype: type, rows: int) -> None:
        self.dtype = dtype
        self.rows = rows
        self.random = np.random.default_rng(0)
        self.feeds: dict[str, np.ndarray] = {}
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, MICROSOFT: 1})

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return (scale * self.random.standard_normal(shape)).astype(np.float16).astype(self.dtype)

    def feed(self, array: np.ndarray) -> ir.Value:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = array
        value = ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape))
        self._graph.inputs.append(value)
        return value

    def op(self, name: str, *operands: Any, outputs: int = 1, **attributes: Any) -> ir.Value:
        """Add a node, and give its first output. An operand that is not a value becomes a weight."""
        domain, _, op_type = name.rpartition(".")
        node = ir.node(op_type, list(map(self._value, operands)), attributes, domain=domain, num_outputs=outputs)
        self._graph.append(node)
        return node.outputs[0]

    def _value(self, operand: Any) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        weight = ir.val(f"weight{len(self._graph.initializers)}", const_value=ir.tensor(np.asarray(operand)))
        self._graph.register_initializer(weight)
        return weight

    def model(self, output: ir.Value) -> ir.Model:
        self._graph.outputs.append(output)
        return ir.Model(self._graph, ir_version=10)


@dataclass(frozen=True)
class Example:
    name: str
    pin: str | None  # the op's name in `routes=`. Without one, the rows and the type decide
    routes: Sequence[Route[Any]]
    build: Callable[[Sketch], ir.Value]


def _attention_operands(sketch: Sketch, *, is_latent: bool, capacity: int) -> list[ir.Value]:
    """The queries, the new keys and values, and the cached ones."""
    kv_heads, size = (1, _LATENT_SIZE) if is_latent else (2, _HEAD_SIZE)
    query = sketch.feed(sketch.normal(1, sketch.rows, _HEADS * size))
    count = 1 if is_latent else 2  # a latent is both key and value
    new = [sketch.feed(sketch.normal(1, sketch.rows, kv_heads * size)) for _ in range(count)]
    cached = [sketch.feed(sketch.normal(1, kv_heads, capacity, size)) for _ in range(count)]
    return [query, new[0], new[-1], cached[0], cached[-1]]


def _lengths(sketch: Sketch) -> list[Any]:
    total = _PAST + sketch.rows
    return [sketch.feed(np.array([total - 1], np.int32)), np.int32(total)]


def _attention(sketch: Sketch, *, is_latent: bool = False, pads_values: bool = False) -> ir.Value:
    operands = _attention_operands(sketch, is_latent=is_latent, capacity=_PAST)
    if pads_values:
        narrow = sketch.feed(sketch.normal(1, 2, _PAST, _HEAD_SIZE - 16))
        operands[-1] = sketch.op("Pad", narrow, [0] * 7 + [16])
    heads = {"num_heads": _HEADS, "kv_num_heads": 1 if is_latent else 2}
    return sketch.op(f"{MICROSOFT}.GroupQueryAttention", *operands, *_lengths(sketch), outputs=3, **heads)


def _multi_head_attention(sketch: Sketch) -> ir.Value:
    """A single query attends to another sequence, and more attend to their own."""
    keys = _PAST if sketch.rows == 1 else sketch.rows
    operands = [sketch.feed(sketch.normal(1, rows, _HEADS * _HEAD_SIZE)) for rows in (sketch.rows, keys, keys)]
    return sketch.op(f"{MICROSOFT}.{mha.OP_TYPE}", *operands, num_heads=_HEADS)


def _sparse_attention(sketch: Sketch, *, is_latent: bool = False) -> ir.Value:
    operands = _attention_operands(sketch, is_latent=is_latent, capacity=_PAST + sketch.rows)
    picks = [sketch.random.permutation(_PAST)[:_SELECTED] for _ in range(sketch.rows)]
    indices = sketch.feed(np.array(picks, np.int32))
    counts = sketch.feed(np.full(sketch.rows, _SELECTED, np.int32))
    inputs = [*operands, None, None, indices, counts, *_lengths(sketch)]
    heads = {"num_heads": _HEADS, "kv_num_heads": 1 if is_latent else 2}
    return sketch.op(f"{MICROSOFT}.{dsa.OP_TYPE}", *inputs, outputs=3, **heads)


def _indexer(sketch: Sketch) -> ir.Value:
    """The best scores, which unlike their indices do not depend on how a near tie falls."""
    queries = sketch.op("Cast", sketch.feed(sketch.normal(1, sketch.rows, 8, _HEAD_SIZE)), to=ir.DataType.FLOAT)
    keys = sketch.op("Cast", sketch.feed(sketch.normal(1, 1, 2 * _PAST, _HEAD_SIZE)), to=ir.DataType.FLOAT)
    weights = sketch.feed(sketch.normal(1, sketch.rows, 1, 8).astype(np.float32))
    products = sketch.op("MatMul", queries, sketch.op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = sketch.op("Squeeze", sketch.op("MatMul", weights, sketch.op("Relu", products)), [2])
    return sketch.op("TopK", scores, [_SELECTED], outputs=2)


def _delta_rule(sketch: Sketch) -> ir.Value:
    query, key, value = (sketch.feed(sketch.normal(1, sketch.rows, 2, _HEAD_SIZE)) for _ in range(3))
    decay = sketch.feed(sketch.random.uniform(-0.2, 0, (1, sketch.rows, 2)).astype(np.float32))
    beta = sketch.feed(sketch.random.random((1, sketch.rows, 2), np.float32))
    state = sketch.feed(sketch.normal(1, 2, _HEAD_SIZE, _HEAD_SIZE).astype(np.float32))
    return sketch.op(f"{MICROSOFT}.GatedDeltaNet", query, key, value, None, decay, beta, state, outputs=2, qk_l2_norm=1)


def _experts(sketch: Sketch) -> ir.Value:
    x = sketch.feed(sketch.normal(sketch.rows, 64))
    scores = sketch.feed(np.array([sketch.random.permutation(6) / 4 for _ in range(sketch.rows)], sketch.dtype))
    up = sketch.normal(6, 2 * 96, 64, scale=1 / 8)
    down = sketch.normal(6, 64, 96, scale=1 / 8)
    return sketch.op(f"{MICROSOFT}.MoE", x, scores, up, None, down, k=2, activation_type="swiglu", swiglu_fusion=1)


def _matmul(sketch: Sketch) -> ir.Value:
    return sketch.op("MatMul", sketch.feed(sketch.normal(sketch.rows, 520)), sketch.normal(520, 136, scale=1 / 16))


def _quantized_matmul(sketch: Sketch) -> ir.Value:
    x = sketch.feed(sketch.normal(sketch.rows, 512))
    levels = sketch.random.integers(0, 256, (128, 16, 16), np.uint8)
    scales = sketch.normal(128, 16, scale=1 / 64)
    return sketch.op(f"{MICROSOFT}.MatMulNBits", x, levels, scales, K=512, N=128, bits=4, block_size=32)


def _matmul_by_head(sketch: Sketch) -> ir.Value:
    return sketch.op("MatMul", sketch.feed(sketch.normal(3, sketch.rows, 72)), sketch.normal(3, 72, 40, scale=1 / 8))


def unrouted_ops(sketch: Sketch) -> ir.Value:
    """Kernels that have one form: a norm, a map, a softmax, a cumulative sum and a reduction."""
    normed = sketch.op("LayerNormalization", sketch.feed(sketch.normal(sketch.rows, 264)), sketch.normal(264))
    shares = sketch.op("Softmax", sketch.op("Gelu", normed))
    return sketch.op("ReduceSum", sketch.op("CumSum", shares, np.int64(1)), [0])


_IN_PLACE = [route for route in gqa_routes.ROUTES if route.name == "in_place_decode"]
_PLAIN = [route for route in gqa_routes.ROUTES if not route.latent and route not in _IN_PLACE]
EXAMPLES = (
    Example("gqa", "gqa", _PLAIN, _attention),
    Example("gqa", "gqa", _IN_PLACE, partial(_attention, pads_values=True)),
    Example("gqa", "gqa", [each for each in gqa_routes.ROUTES if each.latent], partial(_attention, is_latent=True)),
    Example("mha", "mha", mha.ROUTES, _multi_head_attention),
    Example("dsa", "dsa", [each for each in dsa_routes.ROUTES if not each.latent], _sparse_attention),
    Example(
        "dsa", "dsa", [each for each in dsa_routes.ROUTES if each.latent], partial(_sparse_attention, is_latent=True)
    ),
    Example("indexer", "indexer", indexer_routes.ROUTES, _indexer),
    Example("gdn", "gdn", gdn_routes.ROUTES, _delta_rule),
    Example("moe", "moe", moe_routes.ROUTES, _experts),
    Example("matmul", "matmul", matmul.ROUTES, _matmul),
    Example("matmul int4", "matmul", matmul.ROUTES, _quantized_matmul),
    Example("matmul by head", None, matmul_by_head.ROUTES, _matmul_by_head),
)
