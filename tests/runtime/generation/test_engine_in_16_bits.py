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
from tests.conftest import need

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

    def add_attention(self, g, x, last, total):
        shape = ["batch", KV_HEADS, "past", self.geometry.head_size]
        window = self.geometry.window or -1
        pasts = [g.input(name, np.float16, shape) for name in ("past_key", "past_value")]
        return g.GroupQueryAttention(
            *(g.MatMul(x, self.weights[name]) for name in ("query", "key", "value")), *pasts, last, total, outputs=3,
            domain="com.microsoft", num_heads=HEADS, kv_num_heads=KV_HEADS, local_window_size=window,
        )  # fmt: skip

    def attention(self, w, earlier, x):
        past = {}
        for name in ("key", "value"):
            past[f"past_{name}"] = (earlier @ w[name]).reshape(len(earlier), KV_HEADS, -1).swapaxes(0, 1)
        return attend(self.geometry, **{name: x @ w[name] for name in ("query", "key", "value")}, **past)[0]

    def model(self):
        g = support.Graph()
        w = self.weights
        g.input("ids", np.int64, ["batch", "sequence"])
        g.input("mask", np.int64, ["batch", "total"])
        x = g.Gather(w["embedding"], "ids")
        total = g.Cast(g.Squeeze(g.Shape("mask", start=1)), to=6)
        last = g.Expand(g.Sub(total, np.int32(1)), g.Shape("ids", end=1))
        mixed, *presents = self.add_attention(g, x, last, total)
        x = self.add_layer(g, g.Add(x, g.MatMul(mixed, w["out"])))
        gated = g.Mul(g.Sigmoid(g.MatMul(x, w["gate"])), g.MatMul(x, w["up"]))
        return compiler.optimize(g.model(g.MatMul(gated, w["head"]), *presents)).model

    def logprobs(self, past_tokens, tokens):
        w = {name: weight.astype(np.float64) for name, weight in self.weights.items()}
        x = w["embedding"][tokens]
        x = self.layer(x + self.attention(w, w["embedding"][past_tokens], x) @ w["out"], tokens)
        logits = (x @ w["up"]) / (1 + np.exp(-x @ w["gate"])) @ w["head"]
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


class LatentDecoder(Decoder):
    """Its attention is absorbed, over two caches. With a window it is sparse, and selects the latest keys."""

    SIZE = 32  # of a head's output, of its query's plain part, and of the shared key

    def __init__(self, latent, window):
        super().__init__(self.SIZE, window)
        random = np.random.default_rng(latent)
        self.latent = latent
        self.geometry = Geometry(ir.DataType.FLOAT, HEADS, 1, latent + self.SIZE, (latent / 2) ** -0.5, True, window)
        shapes = {"query": (WIDTH, 2 * HEADS * self.SIZE), "key": (WIDTH, latent), "value": (WIDTH, self.SIZE)}
        shapes |= {"absorb": (HEADS, self.SIZE, latent), "expand": (HEADS, latent, self.SIZE)}
        self.weights |= {
            n: random.normal(0, shape[-2] ** -0.5, shape).astype(np.float16) for n, shape in shapes.items()
        }

    def add_attention(self, g, x, last, total):
        w, size, window = self.weights, self.geometry.head_size, self.geometry.window
        pasts = [
            g.input(f"past{n}", np.float16, ["batch", 1, "past", d]) for n, d in enumerate((self.latent, self.SIZE))
        ]
        parts = [g.MatMul(x, w[name]) for name in ("key", "value")]
        presents = [g.Concat(past, g.Unsqueeze(part, [1]), axis=2) for past, part in zip(pasts, parts, strict=True)]

        def by_head(rows, name):
            return g.Transpose(g.MatMul(g.Transpose(rows, perm=[0, 2, 1, 3]), w[name]), perm=[0, 2, 1, 3])

        heads = g.Reshape(g.MatMul(x, w["query"]), [0, 0, HEADS, -1])
        plain, shared = g.Split(heads, axis=3, num_outputs=2, outputs=2)
        query = g.Reshape(g.Concat(by_head(plain, "absorb"), shared, axis=3), [0, 0, -1])
        new, cache = g.Concat(*parts, axis=2), g.Concat(*(presents if window else pasts), axis=3)
        attributes = {"domain": "com.microsoft", "num_heads": HEADS, "kv_num_heads": 1, "scale": self.geometry.scale}
        if window:
            positions = g.Range(g.Cast(g.Squeeze(g.Shape(pasts[0], start=2, end=3)), to=6), total, np.int32(1))
            positions = g.Reshape(g.Expand(positions, g.Shape("ids")), [-1])
            indices = g.Max(g.Sub(g.Unsqueeze(positions, [1]), np.arange(window, dtype=np.int32)), np.int32(-1))
            counts = g.Min(g.Add(positions, np.int32(1)), np.int32(window))
            inputs = query, new, new, cache, cache, None, None, indices, counts, last, total
            mixed = g.DynamicSparseAttention(*inputs, **attributes)
        else:
            mixed = g.GroupQueryAttention(query, new, new, cache, cache, last, total, outputs=3, **attributes)[0]
        latents = g.Slice(g.Reshape(mixed, [0, 0, HEADS, size]), [0], [self.latent], [3])
        return g.Reshape(by_head(latents, "expand"), [0, 0, -1]), *presents

    def attention(self, w, earlier, x):
        past, new = (rows @ np.hstack([w["key"], w["value"]]) for rows in (earlier[None], x))
        plain, shared = np.split((x @ w["query"]).reshape(len(x), HEADS, -1), 2, axis=2)
        query = np.concatenate([np.einsum("shk,hkn->shn", plain, w["absorb"]), shared], 2).reshape(len(x), -1)
        mixed = attend(self.geometry, query=query, key=new, value=new, past_key=past, past_value=past)[0]
        latents = mixed.reshape(len(x), HEADS, -1)[..., : self.latent]
        return np.einsum("shk,hkn->shn", latents, w["expand"]).reshape(len(x), -1)


class QuantizedDecoder(Decoder):
    """Its weights are levels times a power of two, and each block spans all levels. So rounding changes none."""

    def __init__(self, bits):
        super().__init__(64, None)
        self.bits = bits
        random = np.random.default_rng(bits)
        middle = 1 << bits - 1
        for name, weight in self.weights.items():
            step = 2 ** np.round(np.log2(2 * weight.std(dtype=np.float64) / middle))
            levels = np.clip(np.round(weight / step), 1 - middle, middle - 1)
            # In the same channels, the table's extremes times the matmuls' would swamp all else.
            extremes = levels[:, 1::32] if name == "embedding" else levels[::32]
            extremes[:] = middle * random.choice([-1, 1], extremes.shape)
            self.weights[name] = (levels * step).astype(np.float16)

    def model(self):
        return compiler.quantize(super().model(), weights=f"int{self.bits}", calibration="none").model


@pytest.mark.parametrize(
    ("kind", "size", "window"),
    [
        *((Decoder, *sizes) for sizes in ((64, None), (64, 150), (128, 70), (256, None))),
        *((LatentDecoder, *sizes) for sizes in ((512, None), (32, None), (128, 99))),
    ],
)
@pytest.mark.sweep(only="64-150")
def test_requests_of_awkward_lengths_that_share_a_prefix(kind, size, window, gpu):
    check_requests(kind(size, window), gpu)


@pytest.mark.parametrize("backend_name", ["cuda"])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(bits, backend_name):
    check_requests(QuantizedDecoder(bits), need(backend_name))


def check_requests(decoder, gpu):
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


@pytest.mark.parametrize("window", [None, 99])
def test_latents_are_paged_once_and_never_copied(window, described):
    card = described(90)
    with runtime.Engine(LatentDecoder(512, window).model(), max_context=CONTEXT, cache_tokens=128 * 400) as engine:
        assert engine.report()["memory"]["state"] < 1.1 * 128 * 400 * 2 * (512 + 32)
    for plan in card.plans:
        labels = " ".join(launch.label for launch in plan)
        assert "(hopper_latent)" in labels
        assert labels.count("(tensor_by_head)") == 2
        assert "copy of the cache" not in labels
