"""Seeded cases for attention that reads its keys where they lie, and for the layers of an encoder."""

import math
from dataclasses import dataclass

import numpy as np

from tests.cases.kernel_cases import F16, F32
from tests.support import BFLOAT16, Graph

MICROSOFT = {"domain": "com.microsoft"}


def by_head(x, heads):
    return x.astype(np.float64).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def attention(q, k, v, bias):
    """Of operands by head, as `[batch, queries, heads * size]`."""
    scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2)
    return mixed.reshape(*mixed.shape[:2], -1)


def real_tokens(lengths, keys):
    return np.arange(keys) < np.array(lengths)[:, None]


@dataclass(frozen=True)
class MultiHeadCase:
    """`layout` says how keys and values arrive: by `token`, by `head`, `joined` in one matrix, or after a `past`."""

    dtype: type
    heads: int
    size: int
    queries: int
    lengths: tuple  # the real keys of each request
    layout: str = "token"
    bias: str | None = None  # "padding", "holes", "marks" for a key_padding_mask, or "general"
    value_size: int | None = None
    projection_bias: bool = False
    causal: bool = False
    route: str | None = None

    def __str__(self):
        sizes = f"{self.heads}x{self.size}-{self.queries}-on-{max(self.lengths)}"
        return "-".join(filter(None, [np.dtype(self.dtype).name, sizes, self.layout, self.bias, self.route]))

    def build(self):
        random, g = np.random.default_rng(self.size + self.queries), Graph()
        batch, keys, heads = len(self.lengths), max(self.lengths), self.heads

        def normal(*shape):
            return random.standard_normal(shape).astype(self.dtype)

        sizes = (self.size, self.size, self.value_size or self.size)
        q, k, v = (normal(batch, n, heads * size) for n, size in zip((self.queries, keys, keys), sizes, strict=True))
        exact = [by_head(x, heads) for x in (q, k, v)]
        feeds = {"q": q, "k": k, "v": v}
        if self.layout == "head":
            feeds |= {"k": exact[1].astype(self.dtype), "v": exact[2].astype(self.dtype)}
        elif self.layout == "joined":
            feeds = {"q": q, "kv": np.concatenate([v, q[:, :1].repeat(keys, 1), k], -1)}
        elif self.layout == "past":
            feeds = {"q": q, "k": k[:, -self.queries :], "v": v[:, -self.queries :]}
            feeds |= {
                f"past_{n}": exact[slot][:, :, : -self.queries].astype(self.dtype) for slot, n in ((1, "k"), (2, "v"))
            }

        real = real_tokens(self.lengths, keys)
        bias = np.zeros((batch, 1, self.queries, keys))
        if self.bias == "general":
            feeds["bias"] = bias = normal(1, heads, self.queries, keys)
        elif self.bias == "marks":
            feeds["marks"] = real.astype(np.int32)
            bias = np.where(real, 0, -1e4)[:, None, None]
        elif self.bias:
            real &= (random.random(real.shape) < 0.7) | (self.bias == "padding")
            feeds["by_key"] = bias = np.where(real, 0, -65504).astype(self.dtype)[:, None, None]
        if self.causal:
            bias = bias + np.triu(np.full((self.queries, keys), -1e4), keys - self.queries + 1)
        for name, array in feeds.items():
            fixed = {"bias": 1, "by_key": 1, "past_k": 1, "past_v": 1} | dict.fromkeys(
                "kv" * (self.layout == "head"), 1
            )
            last = array.ndim - (name not in ("bias", "by_key", "marks"))
            dims = [
                f"n{n}" if axis < last and axis != fixed.get(name) and n > 1 else n
                for axis, n in enumerate(array.shape)
            ]
            g.input(name, array.dtype, dims)

        names = {name: name for name in feeds}
        if self.layout == "joined":
            names["v"], _, names["k"] = g.Split("kv", axis=2, num_outputs=3, outputs=3)
        if "by_key" in feeds:
            names["bias"] = g.Expand("by_key", g.Concat([1, 1], g.Shape("q", start=1, end=2), [1], axis=0))
        if self.projection_bias:
            parts = [normal(heads * size) for size in sizes]
            names["added"] = np.concatenate(parts)
            exact = [x + by_head(part[None, None], heads) for x, part in zip(exact, parts, strict=True)]
        inputs = map(names.get, ("q", "k", "v", "added", "marks", "bias", "past_k", "past_v"))
        count = 3 if self.layout == "past" else 1
        made = g.MultiHeadAttention(
            *inputs, outputs=count, num_heads=heads, unidirectional=int(self.causal), **MICROSOFT
        )
        if self.route:
            g.nodes[-1].metadata_props.add(key="fusewright.route", value=f'{{"version": 1, "pinned": "{self.route}"}}')
        wanted = [attention(*exact, bias.astype(np.float64)), *exact[1:]]
        return g.model(*(made if count > 1 else [made])), feeds, wanted[:count]


MULTI_HEAD = [
    MultiHeadCase(F32, 3, 16, 5, (37, 20), bias="marks", projection_bias=True),
    MultiHeadCase(F32, 2, 12, 1, (150, 3), bias="padding", value_size=20),
    MultiHeadCase(F32, 2, 16, 4, (150, 3), "head", bias="padding"),
    MultiHeadCase(F32, 2, 8, 3, (9, 9), "past", bias="general", causal=True),
    MultiHeadCase(F32, 2, 24, 35, (140, 0, 129), "joined", bias="holes"),
    MultiHeadCase(F32, 3, 5, 1, (11,), "past"),
    MultiHeadCase(F32, 3, 32, 1, (300, 300), "joined", bias="general"),
    MultiHeadCase(F16, 6, 64, 1, (1500,), "head"),
    MultiHeadCase(F16, 6, 64, 4, (1500,), "joined"),
    MultiHeadCase(F16, 3, 128, 1, (700, 130), "joined", bias="padding"),
    MultiHeadCase(F16, 3, 64, 300, (515, 128, 1, 260), "joined", bias="padding"),
    MultiHeadCase(BFLOAT16, 2, 128, 131, (70, 33), "head", bias="general"),
    MultiHeadCase(F16, 2, 64, 70, (200, 140), "joined", bias="holes", route="flash_prefill"),
    MultiHeadCase(BFLOAT16, 5, 40, 65, (129, 64), bias="marks", projection_bias=True),
    MultiHeadCase(F16, 4, 64, 1, (90, 90), "past", bias="general"),
    MultiHeadCase(F16, 2, 20, 9, (33,), value_size=64),
    MultiHeadCase(F16, 2, 64, 1, (133,), "joined", route="generic_decode"),
    MultiHeadCase(BFLOAT16, 3, 40, 128, (128, 5), "joined", bias="general"),
    MultiHeadCase(F16, 2, 64, 140, (400, 0, 290), bias="holes"),
]


@dataclass(frozen=True)
class EncoderCase:
    """A layer of BERT, with GroupQueryAttention as `optimize` writes it. Whisper's keys have no bias."""

    dtype: type
    heads: int
    size: int
    lengths: tuple
    key_bias: bool = True

    def __str__(self):
        return f"{np.dtype(self.dtype).name}-encoder-{self.heads}x{self.size}-{len(self.lengths)}x{max(self.lengths)}"

    def build(self):
        random, g = np.random.default_rng(self.size), Graph()
        width, tokens = self.heads * self.size, max(self.lengths)

        def normal(*shape, scale=1.0):
            return (scale * random.standard_normal(shape)).astype(self.dtype)

        def number(value):
            return np.array(value, self.dtype)

        def linear(x, exact, columns, has_bias=True):
            weight, bias = normal(exact.shape[-1], columns, scale=exact.shape[-1] ** -0.5), normal(columns, scale=0.3)
            product, exact = g.MatMul(x, weight), exact @ weight.astype(np.float64)
            return (g.Add(product, bias), exact + bias.astype(np.float64)) if has_bias else (product, exact)

        def norm(first, second):
            gain, bias, total = normal(width), normal(width), first[1] + second[1]
            total -= total.mean(-1, keepdims=True)
            exact = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-5) * gain + bias.astype(np.float64)
            return g.LayerNormalization(g.Add(first[0], second[0]), gain, bias), exact

        feeds = {"x": normal(len(self.lengths), tokens, width), "mask": real_tokens(self.lengths, tokens)}
        x = g.input("x", self.dtype, ["b", "s", width]), feeds["x"].astype(np.float64)
        by_key = g.Unsqueeze(g.Where(g.input("mask", bool, ["b", "s"]), number(0), number(-65504)), [1, 2])
        count = g.Shape("x", start=1, end=2)
        bias = g.Expand(by_key, g.Concat([1, 1], count, [1], axis=0))
        last = g.Expand(g.Cast(g.Sub(count, [1]), to=6), g.Shape("x", end=1))
        names, exact = zip(*(linear(*x, width, has_bias) for has_bias in (True, self.key_bias, True)), strict=True)
        inputs = (*names, None, None, last, g.Cast(count, to=6), None, None, None, bias)
        attributes = {"num_heads": self.heads, "kv_num_heads": self.heads, "causal": 0, **MICROSOFT}
        mixed = g.GroupQueryAttention(*inputs, outputs=3, **attributes)[0]
        hidden = np.where(feeds["mask"], 0, -65504)[:, None, None]
        x = norm(x, linear(mixed, attention(*(by_head(each, self.heads) for each in exact), hidden), width))
        wide, exact = linear(*x, 4 * width)
        gate = g.Mul(number(0.5), g.Add(g.Erf(g.Div(wide, number(2**0.5))), number(1)))
        erf = np.frompyfunc(math.erf, 1, 1)(exact / float(number(2**0.5))).astype(np.float64)
        result, exact = norm(x, linear(g.Mul(wide, gate), 0.5 * exact * (1 + erf), width))
        return g.model(result), feeds, [exact]


ENCODERS = [
    EncoderCase(F32, 2, 16, (133, 40), key_bias=False),
    EncoderCase(F16, 4, 64, (77, 30)),
    EncoderCase(F16, 5, 64, (301, 130, 5), key_bias=False),
    EncoderCase(BFLOAT16, 9, 32, (70, 33, 51)),
]
MANY_ROWS = EncoderCase(F16, 4, 64, (*[300] * 19, 129, 7))
