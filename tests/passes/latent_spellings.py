"""Latent attention, written in many ways. A `Spelling` keeps its meaning; a `twist` keeps it from being absorbed."""

import random
from dataclasses import dataclass, fields

import numpy as np

from tests.support import Graph

HEADS = 4
WIDTH = 24
VOCABULARY = 50
CAPACITY = 20  # of a static cache
LOWEST = float(np.finfo(np.float32).min)
CHOICES = {
    "cache": ("two", "two without heads", "one", "expanded", None),
    "static": (False, False, True),
    "projection": ("packed", "apart", "halves", "transposed", "gemm", "einsum", "by head", "absorbed"),
    "key": ("concat", "assigned", "indexed", "shared first", "two products"),
    "attention": ("softmax", "softmax", "scaled apart", "Attention", "MultiHeadAttention"),
    "latent": (32, 20),
    "shared": (8, 8, 0),
    "value": (8, 24, 40),
}


@dataclass(frozen=True)
class Spelling:
    cache: str | None = "two"
    static: bool = False
    projection: str = "packed"
    key: str = "concat"
    attention: str = "softmax"
    latent: int = 32
    shared: int = 8
    value: int = 8
    plain: int = 16

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        return cls(**{field.name: chance.choice(CHOICES[field.name]) for field in fields(cls) if field.name in CHOICES})

    @property
    def is_static(self):
        return self.static and self.cache is not None

    @property
    def caches_latents(self):
        return self.cache not in ("expanded", None)

    @property
    def is_absorbed(self):
        return self.projection == "absorbed" and self.cache != "expanded"


class Decoder:
    def __init__(self, spelling, twist=None, layers=2):
        self.how = spelling
        self.twist = twist
        self.random = np.random.default_rng(0)
        self.pasts = {}  # the shape of each, with None for the tokens
        self.presents = []
        g = self.g = Graph(opset=24)
        g.input("input_ids", np.int64, ["b", "s"])
        g.input("attention_mask", np.int64, ["b", CAPACITY if spelling.is_static else "t" if spelling.cache else "s"])
        g.input("position_ids", np.int64, ["b", "s"])
        if spelling.is_static:
            g.input("past_length", np.int64, [1])
        self.batch = g.Shape("input_ids", end=1)
        self.tokens = g.Shape("input_ids", start=1)
        x = g.Gather(self.normal(VOCABULARY, WIDTH) * 5, "input_ids")
        for _ in range(layers):
            x = g.Add(x, g.MatMul(self.layer(x), self.normal(HEADS * spelling.value, WIDTH)))
        self.model = g.model(g.MatMul(x, self.normal(WIDTH, VOCABULARY)), *self.presents)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32) / 5

    def shape(self, *dims):
        return self.g.Concat(*(dim if isinstance(dim, str) else [dim] for dim in dims), axis=0)

    def heads(self, x, size, count=HEADS):
        """From `[batch, tokens, count * size]` to `[batch, count, tokens, size]`."""
        return self.g.Transpose(self.g.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def linear(self, x, size, count=HEADS):
        return self.heads(self.g.MatMul(x, self.normal(WIDTH, count * size)), size, count)

    def turned(self, x):
        """It stands for the rotary embedding."""
        g = self.g
        angles = g.Mul(g.Cast(g.Unsqueeze("position_ids", [1, 3]), to=1), self.normal(self.how.shared))
        return g.Mul(x, g.Cos(angles))

    def layer(self, x):
        g = self.g
        how = self.how
        shared_heads = HEADS if self.twist == "rotary keys for each head" else 1
        queries = [self.linear(x, how.plain), *([self.turned(self.linear(x, how.shared))] if how.shared else [])]
        rows = [g.Tanh(self.linear(x, how.latent, 1))]
        rows += [self.turned(self.linear(x, how.shared, shared_heads))] if how.shared else []
        sizes = [how.latent, how.shared][: len(rows)]
        if how.cache == "one":
            joined = self.stored(g.Concat(*rows, axis=3), 1, sum(sizes))
            rows = [g.Slice(joined, [0], [how.latent], [3]), g.Slice(joined, [how.latent], [sum(sizes)], [3])]
        elif how.caches_latents:
            rows = [self.stored(*each) for each in zip(rows, (1, shared_heads), sizes, strict=False)]
        latent, *shared = rows[: len(sizes)]
        if how.is_absorbed:
            queries[0] = g.MatMul(queries[0], self.normal(HEADS, how.plain, how.latent))
            mixed = self.attend(queries, [latent, *shared], [how.latent, how.shared], latent, how.latent)
            mixed = g.MatMul(mixed, self.normal(HEADS, how.latent, how.value))
        else:
            key, value = self.project(latent, x)
            mixed = self.attend(queries, [key, *shared], [how.plain, how.shared], value, how.value)
        return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def stored(self, new, heads, size):
        """`new` after the rows of the past, as `[batch, heads, keys, size]`."""
        g = self.g
        is_flat = self.how.cache == "two without heads"
        name = f"past.{len(self.pasts)}"
        self.pasts[name] = (None, size) if is_flat else (heads, None, size)
        length = CAPACITY if self.how.static else "p"
        g.input(name, np.float32, ["b", *(dim or length for dim in self.pasts[name])])
        new = g.Squeeze(new, [1]) if is_flat else new
        if self.how.static:
            self.presents.append(g.TensorScatter(name, new, g.Expand("past_length", self.batch)))
        else:
            self.presents.append(g.Concat(name, new, axis=-2))
        return g.Unsqueeze(self.presents[-1], [1]) if is_flat else self.presents[-1]

    def project(self, latent, x):
        """Each head's plain key and its value."""
        g = self.g
        how = self.how
        style = how.projection
        sizes = [how.plain, how.value]
        if style == "by head":
            return [g.MatMul(latent, self.normal(HEADS, how.latent, size)) for size in sizes]
        rows = g.Squeeze(latent, [1])
        if style == "einsum":
            return [g.Einsum(self.normal(HEADS, size, how.latent), rows, equation="hdc,btc->bhtd") for size in sizes]
        if style == "apart" or self.twist == "a latent for the keys alone":
            other = g.Squeeze(self.stored(self.linear(x, how.latent, 1), 1, how.latent), [1]) if self.twist else rows
            pairs = zip((other, rows), sizes, strict=True)
            return [self.heads(g.MatMul(each, self.normal(how.latent, HEADS * size)), size) for each, size in pairs]
        both = self.product(rows, self.normal(how.latent, HEADS * sum(sizes)))
        if style == "halves":
            halves = g.Split(both, [HEADS * size for size in sizes], outputs=2, axis=2)
            return [self.heads(half, size) for half, size in zip(halves, sizes, strict=True)]
        key, value = g.Split(self.heads(both, sum(sizes)), sizes, outputs=2, axis=3)
        if self.twist == "a norm on the keys":
            key = g.RMSNormalization(key, self.normal(how.plain) + 1)
        if self.twist == "one part of the keys is scaled":
            key = g.Mul(key, 2.0)
        return key, g.Relu(value) if self.twist == "an activation on the values" else value

    def product(self, rows, weight):
        g = self.g
        style = self.how.projection
        if style == "gemm":
            flat = g.Gemm(g.Reshape(rows, [-1, len(weight)]), weight.T.copy(), transB=1)
            return g.Reshape(flat, self.shape(g.Shape(rows, end=2), weight.shape[1]))
        if style == "MatMulNBits":
            depth, width = weight.shape
            packed = self.random.integers(0, 256, (width, depth // 16, 8), np.uint8)
            attributes = {"K": depth, "N": width, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
            attributes["accuracy_level"] = 4 if self.twist == "the latent is rounded to int8" else 0
            return g.MatMulNBits(rows, packed, self.normal(width, depth // 16) / 4, **attributes)
        if style == "DequantizeLinear":
            weight = g.DequantizeLinear(np.int8(weight * 100), np.abs(self.normal(weight.shape[1])) / 16)
        elif style == "transposed":
            weight = g.Transpose(g.Cast(weight.T.astype(np.float16), to=1))
        product = g.MatMul(rows, weight)
        return g.Add(product, self.normal(weight.shape[1])) if self.twist == "a bias" else product

    def repeated(self, x):
        return self.g.Expand(x, [1, HEADS, 1, 1])

    def joined(self, parts, sizes):
        g = self.g
        parts = [self.repeated(part) for part in parts]
        if self.how.key == "indexed":
            return self.indexed(parts, sizes)
        if self.how.key != "assigned":
            return g.Concat(*parts, axis=3)
        whole = g.Expand(0.0, self.shape(sum(sizes), g.Shape(parts[0], end=3)))
        for part, start, size in zip(parts, (0, sizes[0]), sizes, strict=False):
            whole = g.ScatterND(whole, np.arange(start, start + size)[:, None], g.Transpose(part, perm=[3, 0, 1, 2]))
        return g.Transpose(whole, perm=[1, 2, 3, 0])

    def indexed(self, parts, sizes):
        """As TorchScript writes an assignment: with all coordinates of each element."""
        g = self.g
        whole = g.Expand(0.0, self.shape(g.Shape(parts[0], end=3), sum(sizes)))
        outer = [g.Range(0, g.Squeeze(g.Shape(parts[0], start=axis, end=axis + 1)), 1) for axis in range(3)]
        if self.twist == "the keys are written in reverse":
            outer[2] = g.Sub(g.ReduceMax(outer[2]), outer[2])
        for part, start, size in zip(parts, (0, sizes[0]), sizes, strict=False):
            counts = [*outer, np.arange(start, start + size)]
            shaped = [g.Reshape(each, [-1, *[1] * (4 - axis)]) for axis, each in enumerate(counts)]
            coordinates = [g.Expand(each, self.shape(g.Shape(part), 1)) for each in shaped]
            whole = g.ScatterND(whole, g.Concat(*coordinates, axis=4), part)
        return whole

    def attend(self, queries, keys, sizes, value, value_size):
        g = self.g
        how = self.how
        scale = (how.plain + how.shared) ** -0.5
        if how.key == "shared first":
            queries = queries[::-1]
            keys = keys[::-1]
        is_softmax = how.attention in ("softmax", "scaled apart")
        if how.key != "two products" or how.cache == "expanded" or not is_softmax:
            queries = [g.Concat(*queries, axis=3)]
            keys = [self.joined(keys, sizes)]
        if how.cache == "expanded":
            keys = [self.stored(keys[0], HEADS, sum(sizes))]
            value = self.stored(value, HEADS, value_size)
        bias = self.bias(g.Shape(value, start=2, end=3))
        if how.attention == "Attention":
            return g.Attention(queries[0], keys[0], self.repeated(value), bias, scale=scale)
        if how.attention == "MultiHeadAttention":
            operands = (queries[0], keys[0], self.repeated(value))
            packed = [g.Reshape(g.Transpose(each, perm=[0, 2, 1, 3]), [0, 0, -1]) for each in operands]
            attributes = {"num_heads": HEADS, "scale": scale, "domain": "com.microsoft"}
            return self.heads(g.MultiHeadAttention(*packed, None, None, bias, **attributes), value_size)
        if how.attention == "scaled apart":
            queries = [g.Mul(each, scale**0.5) for each in queries]
            keys = [g.Mul(each, scale**0.5) for each in keys]
            scale = 1.0
        products = [g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])) for q, k in zip(queries, keys, strict=True)]
        if self.twist == "one product is scaled":
            products[1] = g.Mul(products[1], 0.5)
        scores = g.Mul(g.Add(*products) if len(products) == 2 else products[0], scale)
        return g.MatMul(g.Softmax(g.Add(scores, bias), axis=-1), value)

    def bias(self, keys):
        g = self.g
        first = g.Squeeze("past_length" if self.how.is_static else g.Sub(keys, self.tokens))
        query = g.Unsqueeze(g.Add(g.Range(0, g.Squeeze(self.tokens), 1), first), [1])
        seen = g.LessOrEqual(g.Range(0, g.Squeeze(keys), 1), query)
        real = g.Unsqueeze(g.Cast(g.Slice("attention_mask", [0], keys, [1]), to=9), [1, 2])
        return g.Where(g.And(seen, real), 0.0, LOWEST)

    def outputs(self, run, marks, cuts, tokens=None):
        """The logits and the cached rows of the real tokens, after calls that end at `cuts`."""
        batch, total = marks.shape
        how = self.how
        tokens = np.random.default_rng(1).integers(0, VOCABULARY, marks.shape) if tokens is None else tokens
        positions = np.maximum(marks.cumsum(1) - 1, 0)
        length = CAPACITY if how.is_static else 0
        state = [np.zeros((batch, *(dim or length for dim in shape)), np.float32) for shape in self.pasts.values()]
        found = []
        cuts = cuts if how.cache else [total]
        for start, end in zip([0, *cuts], cuts, strict=False):
            feeds = {"input_ids": tokens[:, start:end], "position_ids": positions[:, start:end]}
            feeds["attention_mask"] = np.pad(marks[:, :end], ((0, 0), (0, max(length - end, 0))))
            if how.is_static:
                feeds["past_length"] = np.array([start])
            logits, *state = run(feeds | dict(zip(self.pasts, state, strict=True)))
            found.append(logits)
        rows = [np.moveaxis(each, -2, 1)[:, :total] for each in state]
        return [each[marks == 1] for each in (np.concatenate(found, 1), *rows)]
