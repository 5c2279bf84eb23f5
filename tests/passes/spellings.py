"""One attention layer, written in many ways. A `Spelling` keeps its meaning; a `twist` changes it."""

import random
from dataclasses import dataclass, fields

import numpy as np

from tests.support import Graph

HEADS, SIZE, WIDTH = 4, 32, 24
LOWEST = float(np.finfo(np.float32).min)
CHOICES = {
    "kv_heads": (1, 2, 4),
    "projection": ("apart", "packed"),
    "rotary": (None, "half", "halves apart", "interleaved", "partial", "table", "operator"),
    "cache": (None, "heads first", "tokens first"),
    "repeat": ("expand", "tile", "concat", "gather", "broadcast", "folded"),
    "scale": ("query", "both", "multiply", "divide", "after the mask"),
    "product": ("matmul", "einsum", "flat"),
    "mask": ("add", "where", "arithmetic", "trilu", "two terms"),
    "window": (None, None, 5),
    "softcap": (False, False, True),
    "guard": (None, "nan", "shift"),
}


@dataclass(frozen=True)
class Spelling:
    kv_heads: int = 2
    projection: str = "apart"
    rotary: str | None = "half"
    cache: str | None = "heads first"
    repeat: str = "expand"
    scale: str = "multiply"
    product: str = "matmul"
    mask: str = "add"
    window: int | None = None
    softcap: bool = False
    guard: str | None = None

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(seed)
        return cls(**{field.name: chance.choice(CHOICES[field.name]) for field in fields(cls)})


class Layer:
    def __init__(self, spelling, twist=None):
        self.how, self.twist, self.random = spelling, twist, np.random.default_rng(0)
        g = self.g = Graph(opset=23 if spelling.rotary == "operator" else 18)
        g.input("ids", np.int64, ["b", "s"])
        g.input("keep", np.int64, ["b", "t" if spelling.cache else "s"])
        g.input("where", np.int64, ["b", "s"])
        self.batch, self.tokens, self.outputs = g.Shape("ids", end=1), g.Shape("ids", start=1), []
        q, k, v = self.project(g.Gather(self.normal(50, WIDTH), "ids"))
        q, k = self.rotate(q, "query"), self.rotate(k, "key")
        k, v = self.append(k, "k"), self.append(v, "v")
        self.keys = g.Shape(k, start=2, end=3)
        self.model = g.model(g.MatMul(self.attend(q, k, v), self.normal(HEADS * SIZE, 50)), *self.outputs)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32) / 3

    def shape(self, *dims):
        return self.g.Concat(*(dim if isinstance(dim, str) else [dim] for dim in dims), axis=0)

    def project(self, x):
        g, widths = self.g, [HEADS * SIZE, *[self.how.kv_heads * SIZE] * 2]
        if self.how.projection == "packed":
            parts = g.Split(g.MatMul(x, self.normal(WIDTH, sum(widths))), widths, outputs=3, axis=-1)
        else:
            parts = [g.Add(g.MatMul(x, self.normal(WIDTH, width)), self.normal(width)) for width in widths]
        return [g.Transpose(g.Reshape(part, [0, 0, -1, SIZE]), perm=[0, 2, 1, 3]) for part in parts]

    def rotate(self, x, which):
        g, style = self.g, self.how.rotary
        if style is None:
            return x
        pairs = SIZE // (4 if style == "partial" else 2)
        rates = (100.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)
        if self.twist == "rotary switches late":
            rates = g.Where(g.Greater(g.ReduceMax("where"), 900), rates / 4, rates)
        angles = g.Mul(g.Cast(g.Unsqueeze("where", [1, 3]), to=1), rates)
        if (self.twist, which) == ("keys turn differently", "key"):
            angles = g.Mul(angles, 1.0001)
        if style == "operator":
            return g.RotaryEmbedding(x, *(g.Squeeze(wave(angles), [1]) for wave in (g.Cos, g.Sin)))
        if style == "halves apart":
            (a, b), cos, sin = g.Split(x, outputs=2, num_outputs=2, axis=-1), g.Cos(angles), g.Sin(angles)
            return g.Concat(g.Sub(g.Mul(a, cos), g.Mul(sin, b)), g.Add(g.Mul(a, sin), g.Mul(b, cos)), axis=-1)
        if style == "interleaved":
            angles = g.Gather(angles, np.arange(SIZE) // 2, axis=3)
            even, odd = (g.Unsqueeze(g.Slice(x, [start], [SIZE], [3], [2]), [-1]) for start in (0, 1))
            turned = g.Reshape(g.Concat(g.Neg(odd), even, axis=-1), [0, 0, 0, -1])
            return g.Add(g.Mul(x, g.Cos(angles)), g.Mul(turned, g.Sin(angles)))
        second = g.Mul(angles, 1.0001) if self.twist == "halves turn differently" else angles
        cos, sin = (wave(g.Concat(angles, second, axis=-1)) for wave in (g.Cos, g.Sin))
        if style == "table":
            table = np.tile(np.arange(6000, dtype=np.float32)[:, None] * (100.0 ** -(np.arange(pairs) / pairs)), 2)
            cos, sin = (
                g.Unsqueeze(g.Gather(wave(table).astype(np.float32), "where"), [1]) for wave in (np.cos, np.sin)
            )
        inner = g.Slice(x, [0], [2 * pairs], [3])
        a, b = g.Slice(inner, [0], [pairs], [3]), g.Slice(inner, [pairs], [SIZE], [3])
        turned = g.Concat(b if self.twist == "rotary without a sign" else g.Neg(b), a, axis=-1)
        result = g.Add(g.Mul(cos, inner), g.Mul(turned, sin))
        return g.Concat(result, g.Slice(x, [2 * pairs], [SIZE], [3]), axis=3) if style == "partial" else result

    def append(self, x, name):
        g, heads = self.g, self.how.kv_heads
        if self.how.cache == "heads first":
            self.outputs.append(g.Concat(g.input(name, np.float32, ["b", heads, "p", SIZE]), x, axis=2))
            return self.outputs[-1]
        if self.how.cache == "tokens first":
            self.outputs.append(
                g.Concat(g.input(name, np.float32, ["b", "p", heads, SIZE]), g.Transpose(x, perm=[0, 2, 1, 3]), axis=1)
            )
            return g.Transpose(self.outputs[-1], perm=[0, 2, 1, 3])
        return x

    def repeat(self, x):
        g, group, style = self.g, HEADS // self.how.kv_heads, self.how.repeat
        if self.twist == "heads are tiled":
            return g.Tile(x, [1, group, 1, 1])
        if style == "gather":
            return g.Gather(x, np.arange(HEADS) // group, axis=1)
        x = g.Unsqueeze(x, [2])
        x = (
            g.Tile(x, [1, 1, group, 1, 1])
            if style == "tile"
            else g.Concat(*[x] * group, axis=2)
            if style == "concat"
            else g.Expand(x, [1, 1, group, 1, 1])
        )
        return g.Reshape(x, self.shape(self.batch, HEADS, -1, SIZE))

    def attend(self, q, k, v):
        g, how, scale = self.g, self.how, SIZE**-0.5
        late = how.scale == "after the mask" and not how.softcap
        if how.scale in ("query", "both"):
            q, k = (g.Mul(q, scale), k) if how.scale == "query" else (g.Mul(scale**0.5, q), g.Div(k, scale**-0.5))
        rows = [self.batch, HEADS, self.tokens]
        if how.repeat == "broadcast" and self.twist != "heads are tiled":
            rows, k, v = (
                [self.batch, how.kv_heads, HEADS // how.kv_heads, self.tokens],
                g.Unsqueeze(k, [2]),
                g.Unsqueeze(v, [2]),
            )
        elif how.repeat == "folded" and self.twist != "heads are tiled":
            rows = [self.batch, how.kv_heads, -1]
        else:
            k, v = self.repeat(k), self.repeat(v)
            if how.product == "flat":
                rows, (k, v) = [-1, self.tokens], (g.Reshape(x, self.shape(-1, self.keys, SIZE)) for x in (k, v))
        q = g.Reshape(q, self.shape(*rows, SIZE))
        einsum, swap = how.product == "einsum", [*range(len(rows) - 1), len(rows), len(rows) - 1]
        scores = g.Einsum(q, k, equation="...sd,...td->...st") if einsum else g.MatMul(q, g.Transpose(k, perm=swap))
        scores = g.Reshape(scores, self.shape(self.batch, HEADS, self.tokens, self.keys))
        if how.scale not in ("query", "both") and not late:
            scores = g.Div(scores, SIZE**0.5) if how.scale == "divide" else g.Mul(scale, scores)
        if how.softcap:
            scores = g.Mul(g.Tanh(g.Div(scores, 2.0)), 2.0)
        weights = self.softmax(g.Mul(self.mask(scores), scale) if late else self.mask(scores))
        weights = g.Reshape(weights, self.shape(*rows, self.keys))
        mixed = g.Einsum(v, weights, equation="...td,...st->...sd") if einsum else g.MatMul(weights, v)
        mixed = g.Reshape(mixed, self.shape(self.batch, HEADS, self.tokens, SIZE))
        return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def mask(self, scores):
        g, style, twist = self.g, self.how.mask, self.twist
        past = g.Sub(self.keys, self.tokens)
        key = g.Range(0, g.Squeeze(self.keys), 1)
        query = g.Unsqueeze(g.Range(g.Squeeze(past), g.Squeeze(self.keys), 1), [1])
        seen = g.LessOrEqual(key, g.Add(query, 1) if twist == "sees one key ahead" else query)
        if style == "trilu" and not twist:
            seen = g.Cast(g.Trilu(g.Expand(1.0, self.shape(self.tokens, self.keys)), g.Squeeze(past), upper=0), to=9)
        if window := {"window opens late": 1500}.get(twist, self.how.window):
            seen = g.And(seen, g.Less(g.Sub(query, key), window))
        if twist == "prefix":
            seen = g.Or(seen, g.Less(key, 3))
        if twist == "future opens late":
            seen = g.Or(seen, g.Greater(query, 1500))
        if twist == "blocks end late":
            seen = g.And(seen, g.Equal(g.Div(key, 1500), g.Div(query, 1500)))
        if twist == "one token is seen by all":
            seen = g.Or(seen, g.Unsqueeze(g.Equal(g.Pad("ids", self.shape(0, past, 0, 0)), 37), [1, 2]))
        if twist in ("alibi", "faint bias"):
            slopes = np.float32([0.5, 0.25, 0.1, 0.05])[:, None, None] * np.float32(1 if twist == "alibi" else 1e-4)
            scores = g.Add(scores, g.Mul(slopes, g.Cast(g.Sub(key, query), to=1)))
        real = g.Unsqueeze(g.Cast("keep", to=9), [1, 2])
        if style == "two terms":
            return g.Add(g.Where(seen, scores, -1e9), g.Where(real, 0.0, -1e9))
        seen = g.And(seen, real)
        if style == "where":
            return g.Where(g.Not(seen), LOWEST, scores)
        if style == "arithmetic":
            return g.Sub(scores, g.Mul(g.Sub(1.0, g.Cast(seen, to=1)), 1e9))
        return g.Add(
            g.Where(seen, 0.0, -5.0 if twist == "mask is soft" else -np.inf if self.how.guard == "nan" else LOWEST),
            scores,
        )

    def softmax(self, scores):
        g = self.g
        if self.how.guard == "shift":
            scores = g.Sub(scores, g.ReduceMax(scores, [-1]))
        weights = g.Softmax(scores, axis=2 if self.twist == "softmax over queries" else -1)
        if self.twist == "probabilities are an output":
            self.outputs.append(weights)
        if self.twist == "small probabilities are dropped":
            return g.Where(g.Less(weights, 0.01), 0.0, weights)
        return g.Where(g.IsNaN(weights), 0.0, weights) if self.how.guard == "nan" else weights

    def feeds(self, pads, tokens, past):
        random, past = np.random.default_rng(past), past if self.how.cache else 0
        keep = np.arange(past + tokens) >= np.array(pads)[:, None]
        feeds = {"ids": random.integers(30, 50, (len(pads), tokens)), "keep": keep.astype(np.int64)}
        feeds["where"] = np.maximum(keep.cumsum(1) - 1, 0)[:, past:]
        shape = (self.how.kv_heads, past) if self.how.cache == "heads first" else (past, self.how.kv_heads)
        feeds |= {
            name: random.standard_normal((len(pads), *shape, SIZE), np.float32) for name in "kv" if self.how.cache
        }
        return feeds, keep[:, past:]
