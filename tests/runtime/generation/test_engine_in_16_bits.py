"""The tensor-core kernels on an engine's pages and stacked rows, against float64."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.gqa import Geometry
from runtime.ops.gqa.reference import attend
from tests import support

HEADS = 4
KV_HEADS = 2
WIDTH = 264
VOCABULARY = 136
CONTEXT = 4500


class Decoder:
    """One layer of attention and a gated MLP, in float16."""

    def __init__(self, head_size, window):
        random = np.random.default_rng(head_size)
        self.geometry = Geometry(ir.DataType.FLOAT, HEADS, KV_HEADS, head_size, head_size**-0.5, True, window)
        shapes = {
            "query": (WIDTH, HEADS * head_size),
            "key": (WIDTH, KV_HEADS * head_size),
            "value": (WIDTH, KV_HEADS * head_size),
            "out": (HEADS * head_size, WIDTH),
            "gate": (WIDTH, 200),
            "up": (WIDTH, 200),
            "head": (200, VOCABULARY),
        }
        self.weights = {name: random.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
        self.weights["query"] *= 3  # so that a few keys decide the result
        self.weights["embedding"] = random.standard_normal((VOCABULARY, WIDTH))
        self.weights = {name: weight.astype(np.float16) for name, weight in self.weights.items()}

    def add_layer(self, g, x):
        """A subclass may put something between the attention and the MLP."""
        return x

    def layer(self, x, tokens):
        return x

    def model(self):
        g = support.Graph()
        w = self.weights
        g.input("ids", np.int64, ["batch", "sequence"])
        g.input("mask", np.int64, ["batch", "total"])
        shape = ["batch", KV_HEADS, "past", self.geometry.head_size]
        pasts = [g.input(name, np.float16, shape) for name in ("past_key", "past_value")]
        x = g.Gather(w["embedding"], "ids")
        total = g.Cast(g.Squeeze(g.Shape("mask", start=1)), to=6)
        last = g.Expand(g.Sub(total, np.int32(1)), g.Shape("ids", end=1))
        window = self.geometry.window or -1
        mixed, *presents = g.GroupQueryAttention(
            *(g.MatMul(x, w[name]) for name in ("query", "key", "value")), *pasts, last, total, outputs=3,
            domain="com.microsoft", num_heads=HEADS, kv_num_heads=KV_HEADS, local_window_size=window,
        )  # fmt: skip
        x = self.add_layer(g, g.Add(x, g.MatMul(mixed, w["out"])))
        gated = g.Mul(g.Sigmoid(g.MatMul(x, w["gate"])), g.MatMul(x, w["up"]))
        return compiler.optimize(g.model(g.MatMul(gated, w["head"]), *presents)).model

    def logprobs(self, past_tokens, tokens):
        w = {name: weight.astype(np.float64) for name, weight in self.weights.items()}
        x = w["embedding"][tokens]
        past = {}
        for name in ("key", "value"):
            rows = w["embedding"][past_tokens] @ w[name]
            past[f"past_{name}"] = rows.reshape(len(rows), KV_HEADS, -1).swapaxes(0, 1)
        new = {name: x @ w[name] for name in ("query", "key", "value")}
        x = self.layer(x + attend(self.geometry, **new, **past)[0] @ w["out"], tokens)
        logits = (x @ w["up"]) / (1 + np.exp(-x @ w["gate"])) @ w["head"]
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


@pytest.mark.parametrize(("head_size", "window"), [(64, None), (64, 150), (128, 70), (256, None)])
@pytest.mark.sweep(only="64-150")
def test_requests_of_awkward_lengths_that_share_a_prefix(head_size, window, gpu):
    decoder = Decoder(head_size, window)
    random = np.random.default_rng(0)
    count = 140 if gpu == "cuda" else 4
    shared = random.integers(0, VOCABULARY, 260).tolist()
    prompts = [
        shared[: random.integers(0, 261)] + random.integers(0, VOCABULARY, random.integers(2, 130)).tolist()
        for _ in range(count)
    ]
    if gpu == "cuda":  # more tiles than a warp looks up at once
        prompts[0] = random.integers(0, VOCABULARY, CONTEXT - 100).tolist()
    with runtime.Engine(decoder.model(), gpu, CONTEXT, max_requests=count, strict=True) as engine:
        replies = [engine.submit(prompt, 60 - index % 40, logprobs=20) for index, prompt in enumerate(prompts)]
        completions = [reply.result(timeout=300) for reply in replies]
        prompts.append([*prompts[0], 1, 2, 3])  # a lone turn, of which nearly all is cached
        completions.append(engine.submit(prompts[-1], 2, logprobs=20).result())
    for prompt, completion in zip(prompts, completions, strict=True):
        wanted = decoder.logprobs(prompt[:-1], prompt[-1:] + completion.tokens[:-1])
        for found, row in zip(completion.logprobs, wanted, strict=True):
            assert relative_error(np.array([*found.top.values()]), row[[*found.top]]) < support.TOLERANCES[np.float16]


def test_they_are_hoppers_own_kernels(described):
    card = described(90)
    runtime.Engine(Decoder(64, None).model(), max_context=CONTEXT, max_requests=70).close()
    labels = {launch.label for plan in card.plans for launch in plan}
    assert {"GroupQueryAttention (hopper_prefill)", "GroupQueryAttention (merge)", "MatMul (hopper_matvec)"} <= labels
