"""Attention that arrives as one op: the standard `Attention` and `com.microsoft.MultiHeadAttention`."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
from runtime.ops.accuracy import relative_error
from tests.support import Graph, on_onnxruntime

SHAPES = {
    "q": ("b", "s", 64),
    "k": ("b", "s", 64),
    "v": ("b", "s", 64),
    "past_k": ("b", 4, "p", 16),
    "past_v": ("b", 4, "p", 16),
}
SHAPES |= {"bias": ("b", 4, "s", "s"), "other": ("b", "t", 64)}
SIZES = {"b": 2, "s": 5, "p": 3, "t": 7}
MHA = {"domain": "com.microsoft", "num_heads": 4}
STANDARD = {"q_num_heads": 4, "kv_num_heads": 4}
PROJECTION_BIAS = np.linspace(-1, 1, 192, dtype=np.float32)
CASES = {
    "causal with a past": (
        "fused",
        lambda g: g.MultiHeadAttention(
            "q", "k", "v", None, None, None, "past_k", "past_v", outputs=3, unidirectional=1, **MHA
        ),
    ),
    "first step": ("fused", lambda g: g.MultiHeadAttention("q", "k", "v", outputs=3, unidirectional=1, **MHA)),
    "encoder with biases": (
        "fused",
        lambda g: [g.MultiHeadAttention("q", "k", "v", PROJECTION_BIAS, None, "bias", scale=0.3, **MHA)],
    ),
    "encoder with padding": ("fused", lambda g: [g.MultiHeadAttention("q", "k", "v", None, "mask", **MHA)]),
    "cross-attention is kept": ("note", lambda g: [g.MultiHeadAttention("q", "other", "other", **MHA)]),
    "standard cross-attention": ("fused", lambda g: [g.Attention("q", "other", "other", **STANDARD)]),
    "standard with a softcap": (
        "fused",
        lambda g: g.Attention("q", "k", "v", None, "past_k", "past_v", outputs=3, is_causal=1, softcap=2.0, **STANDARD),
    ),
    "standard with a softcap and a bias": (
        "fused",
        lambda g: [g.Attention("q", "k", "v", "bias", softcap=0.5, **STANDARD)],
    ),
    "encoder with soft padding": (
        "fused",
        lambda g: [g.MultiHeadAttention("q", "k", "v", None, "mask", mask_filter_value=-3.0, **MHA)],
    ),
    "encoder with padding and a bias": (
        "fused",
        lambda g: [g.MultiHeadAttention("q", "k", "v", None, "mask", "bias", **MHA)],
    ),
    "a soft causal mask": (
        "missed",
        lambda g: [g.MultiHeadAttention("q", "k", "v", unidirectional=1, mask_filter_value=-30.0, **MHA)],
    ),
    "standard with a bias": ("fused", lambda g: [g.Attention("q", "k", "v", "bias", **STANDARD)]),
    "standard that sees its future": (
        "missed",
        lambda g: g.Attention("q", "k", "v", None, "past_k", "past_v", outputs=3, **STANDARD),
    ),
    "standard aligned with the first keys": (
        "missed",
        lambda g: [g.Attention("q", "other", "other", is_causal=1, **STANDARD)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_attention_op(name):
    status, build = CASES[name]
    g = Graph(opset=23)
    random = np.random.default_rng(0)
    feeds = {}
    outputs = build(g)
    for key in (key for key in g.nodes[0].input if key in SHAPES and key not in feeds):
        feeds[g.input(key, np.float32, SHAPES[key])] = random.standard_normal(
            [SIZES.get(d, d) for d in SHAPES[key]], np.float32
        )
    if "mask" in g.nodes[0].input:
        feeds[g.input("mask", np.int32, ["b", "s"])] = np.int32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]])
    result = compiler.optimize(g.model(*outputs))
    assert result.log[0]["status"] == status, result.log[0]["reason"]
    for actual, wanted in zip(
        on_onnxruntime(ir.to_proto(result.model), feeds), on_onnxruntime(g.model(*outputs), feeds), strict=True
    ):
        assert relative_error(actual, wanted) < 1e-5


def optimized_alike(model, feeds):
    result = compiler.optimize(model)
    for actual, wanted in zip(
        *(on_onnxruntime(each, feeds) for each in (ir.to_proto(result.model), model)), strict=True
    ):
        assert relative_error(actual, wanted) < 1e-5
    return result.log[0]


def operands(g):
    random = np.random.default_rng(0)
    return {g.input(name, np.float32, ["b", "s", 64]): random.standard_normal((2, 5, 64), np.float32) for name in "qkv"}


def test_a_mask_that_is_shorter_than_the_keys_is_not_broadcast():
    g = Graph(opset=24)
    operands(g)
    output = g.Attention("q", "k", "v", g.input("bias", np.float32, ["b", 1, "s", 1]), **STANDARD)
    entry = compiler.optimize(g.model(output)).log[0]
    assert (entry["status"], entry["reason"]) == ("missed", "the mask may be shorter than the keys")


@pytest.mark.parametrize(
    ("attributes", "size"), [({"num_heads": 2, "rotary_embedding_dim": 16}, 16), ({"num_heads": 4}, 0), ({}, 0)]
)
def test_a_rotary_op_goes_inside_only_if_its_heads_are_the_attentions(attributes, size):
    g = Graph()
    feeds = operands(g)
    feeds[g.input("positions", np.int64, ["b", "s"])] = np.tile(np.arange(5), (2, 1))
    tables = np.random.default_rng(1).standard_normal((2, 64, 8), np.float32)
    q, k = (g.RotaryEmbedding(name, "positions", *tables, domain="com.microsoft", **attributes) for name in "qk")
    output = g.MultiHeadAttention(q, k, "v", domain="com.microsoft", num_heads=2, unidirectional=1)
    facts = optimized_alike(g.model(output), feeds)["facts"]
    assert facts["rotary_size"] == size
    assert bool(facts["rotary_outside"]) == (size == 0)
