"""Latent attention as the compiler writes it, and the products by head around it."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from runtime.ops.gqa import Geometry
from runtime.ops.gqa.reference import attend
from tests.cases.sparse_cases import F16, F32, SparseCase
from tests.support import BFLOAT16, Graph


@dataclass(frozen=True)
class LatentCase:
    """A GroupQueryAttention whose past is joined from a cache for each of `pieces`."""

    dtype: type
    heads: int
    pieces: tuple  # their channels. Only those of the first are read in the output, unless "whole" is a feature
    tokens: int
    pasts: tuple  # of each request
    features: str = ""
    window: int | None = None

    def __str__(self):
        sizes = f"{self.heads}x{'+'.join(map(str, self.pieces))}-{self.tokens}-after-{max(self.pasts)}"
        return "-".join([np.dtype(self.dtype).name, sizes, *self.features.split()])

    def build(self):
        random, has = np.random.default_rng(self.heads), self.features.split()
        batch, past, size = len(self.pasts), max(self.pasts), sum(self.pieces)
        scale, softcap, causal = 2 * size**-0.5, 3.0 * ("softcap" in has), "acausal" not in has

        def normal(*shape):
            return random.standard_normal(shape, F32).astype(self.dtype)

        query, new = normal(batch, self.tokens, self.heads * size), normal(batch, self.tokens, size)
        cache = normal(batch, 1, past, size)
        for row, length in enumerate(self.pasts):
            cache[row, :, length:] = np.nan
        # With "ragged", the last request is padded on the right.
        counts = np.int32([self.tokens] * (batch - 1) + [self.tokens - 2 * ("ragged" in has)])
        bias = normal(batch, self.heads, self.tokens, past + self.tokens) * self.dtype("bias" in has)
        bias[-1, ..., : min(self.pasts[-1], 70)] = -6e4 * ("bias" in has)
        sink = normal(self.heads) if "sink" in has else None
        pieces = np.split(cache, np.cumsum(self.pieces)[:-1], axis=3)
        feeds = {"q": query, "new": new, "lengths": np.int32(self.pasts) + counts - 1}
        feeds |= {f"past{n}": piece.copy() for n, piece in enumerate(pieces)}
        feeds |= ({"bias": bias} if "bias" in has else {}) | ({"counts": counts} if "ragged" in has else {})

        g = Graph()
        new_rows = g.Identity(feeds.pop("new")) if "constant" in has else "new"
        for name, array in feeds.items():
            g.like(name, array, dynamic={"bias": 4, "lengths": 1, "counts": 1}.get(name))
        if "halves" in has:  # the last piece of each query is joined from two, as a rotated one is
            *front, last = g.Split(g.Reshape("q", [0, 0, self.heads, size]), self.pieces, axis=3, outputs=len(pieces))
            halves = [g.Neg(g.Neg(half)) for half in g.Split(last, axis=3, num_outputs=2, outputs=2)]
            queries = g.Reshape(g.Concat(*front, g.Concat(*halves, axis=3), axis=3), [0, 0, -1])
        else:
            queries = "q"
        joined = g.Concat(*(f"past{n}" for n in range(len(pieces))), axis=3)
        total = g.Cast(g.Add(g.Shape("q", start=1, end=2), g.Shape("past0", start=2, end=3)), to=6)
        inputs = [
            queries,
            new_rows,
            new_rows,
            joined,
            joined,
            "lengths",
            total,
            None,
            None,
            None,
            "bias" * ("bias" in has),
            sink,
        ]
        inputs += [None] * 4 + ["counts"] if "ragged" in has else []
        attributes = {"num_heads": self.heads, "kv_num_heads": 1, "scale": scale, "softcap": softcap}
        attributes |= {"local_window_size": self.window or -1, "causal": int(causal)}
        output, present, _ = g.GroupQueryAttention(*inputs, outputs=3, domain="com.microsoft", **attributes)
        kept = size if "whole" in has else self.pieces[0]
        output = g.Slice(g.Reshape(output, [0, 0, self.heads, size]), [0], [kept], [3])
        output = g.Slice(output, [0], [counts[-1].item()], [1])

        geometry = Geometry(ir.DataType.FLOAT, self.heads, 1, size, scale, causal, self.window, softcap)
        wanted = []
        for row, (length, count) in enumerate(zip(self.pasts, counts, strict=True)):
            rows, old = new[row, :count], cache[row, :, :length]
            exact = attend(
                geometry, query=query[row, :count], key=rows, value=rows, past_key=old, past_value=old,
                bias=bias[row, :, :count, : length + count], sink=sink,
            )  # fmt: skip
            wanted.append(exact[0].reshape(count, self.heads, size)[: counts[-1], :, :kept])
        if "present" in has:
            return g.model(output, present), feeds, [np.array(wanted), np.concatenate([cache, new[:, None]], 2)]
        return g.model(output), feeds, [np.array(wanted)]


LATENT = [
    LatentCase(F16, 16, (512, 64), 1, (700, 0, 65), "halves"),
    LatentCase(BFLOAT16, 70, (512, 64), 1, (9000,), "sink"),
    LatentCase(F16, 16, (512, 64), 131, (270, 3), "bias"),
    LatentCase(F16, 5, (256, 32), 29, (333, 140), "ragged sink", window=150),
    LatentCase(BFLOAT16, 3, (512, 64), 150, (0,), "whole sink"),
    LatentCase(F16, 40, (88, 24, 32), 3, (200,), "softcap acausal"),
    LatentCase(F16, 4, (32, 16), 7, (77, 130), "bias halves"),
    LatentCase(F16, 2, (20, 12), 1, (100,), "whole"),
    LatentCase(F32, 6, (264, 8), 133, (70,), "bias sink", window=90),
    LatentCase(F32, 17, (32, 8), 1, (300, 12), "softcap"),
    LatentCase(F16, 1, (112, 16), 1, (5,), "constant present"),
]
SPARSE_LATENT = [
    SparseCase(F16, (128, 1, 576), 1, (2500,), 2048, 0, "same"),
    SparseCase(F16, (70, 1, 576), 131, (300,), 333, 0, "same"),
    SparseCase(BFLOAT16, (64, 1, 512), 3, (140, 9), 131, 66, "same sink committed"),
    SparseCase(F16, (4, 1, 48), 70, (30, 0), 67, 0, "same smooth"),
    SparseCase(F32, (5, 1, 40), 2, (200,), 150, 7, "same sink"),
]


@dataclass(frozen=True)
class ByHeadCase:
    dtype: type
    heads: int
    rows: tuple  # `(m,)` for `[heads, m, k]`, or `(batch, m)`
    k: int
    n: int

    def __str__(self):
        return f"{np.dtype(self.dtype).name}-{self.heads}-of-{'x'.join(map(str, (*self.rows, self.k, self.n)))}"

    def build(self):
        """The input is a slice of wider rows, transposed, as a query's plain part is."""
        random = np.random.default_rng(self.k)
        x = random.standard_normal((*self.rows, self.heads, self.k + 8), F32).astype(self.dtype)
        weight = (random.standard_normal((self.heads, self.k, self.n), F32) * self.k**-0.5).astype(self.dtype)
        g = Graph()
        perm = [1, 0, 2] if len(self.rows) == 1 else [0, 2, 1, 3]
        rows = g.Transpose(g.Slice(g.like("x", x, dynamic=len(self.rows)), [8], [self.k + 8], [-1]), perm=perm)
        wanted = x[..., 8:].transpose(perm).astype(np.float64) @ weight.astype(np.float64)
        return g.model(g.MatMul(rows, weight)), {"x": x}, [wanted]


BY_HEAD = [
    ByHeadCase(F16, 3, (1,), 512, 128),
    ByHeadCase(BFLOAT16, 5, (2, 13), 136, 200),
    ByHeadCase(F16, 2, (50,), 72, 520),
    ByHeadCase(F16, 3, (301,), 520, 136),
    ByHeadCase(F32, 4, (1, 3), 133, 68),
    ByHeadCase(F16, 2, (2,), 7, 5),
]


class SideBySideCase:
    """Two norms of parts of one row, and a map of each result, as a latent and an index key are made."""

    dtype = F32

    def build(self):
        random = np.random.default_rng(0)
        x, gain, bias = (random.standard_normal(shape, F32) for shape in ((2, 700), 600, 100))
        g = Graph()
        wide, narrow = g.Split(g.like("x", x, dynamic=0), [600, 100], axis=1, outputs=2)
        first = g.Neg(g.SimplifiedLayerNormalization(wide, gain, epsilon=1e-3))
        second = g.Abs(g.LayerNormalization(narrow, gain[:100], bias, epsilon=0.5))
        wide, narrow = np.split(x.astype(np.float64), [600], axis=1)
        narrow = (narrow - narrow.mean(1, keepdims=True)) / np.sqrt(narrow.var(1, keepdims=True) + 0.5)
        wide = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-3)
        return g.model(first, second), {"x": x}, [-wide * gain, np.abs(narrow * gain[:100] + bias)]


@dataclass(frozen=True)
class NarrowValuesCase:
    """A token's GroupQueryAttention over caches that the graph grows, whose values are padded to the keys' size."""

    dtype: type

    def build(self):
        random, pasts, (heads, kv_heads, size, value_size) = np.random.default_rng(0), (150, 7), (6, 3, 48, 32)
        shapes = {"q": (2, 1, heads * size), "k": (2, 1, kv_heads * size), "v": (2, 1, kv_heads * size)}
        shapes |= {"past_k": (2, kv_heads, 150, size), "past_v": (2, kv_heads, 150, value_size)}
        feeds = {name: random.standard_normal(shape, F32).astype(self.dtype) for name, shape in shapes.items()}
        feeds["past_k"][1, :, 7:] = feeds["past_v"][1, :, 7:] = np.nan
        g = Graph()
        for name, array in feeds.items():
            g.like(name, array, dynamic=0)
        padded = g.Pad("past_v", [0] * 7 + [size - value_size])
        inputs = ["q", "k", "v", "past_k", padded, np.int32(pasts), np.int32(151)]
        output = g.GroupQueryAttention(*inputs, outputs=3, domain="com.microsoft", num_heads=heads, kv_num_heads=3)[0]
        geometry = Geometry(ir.DataType.FLOAT, heads, kv_heads, size, size**-0.5)
        values = np.pad(feeds["past_v"], [(0, 0)] * 3 + [(0, size - value_size)])
        wanted = [
            attend(
                geometry, query=feeds["q"][row], key=feeds["k"][row], value=feeds["v"][row],
                past_key=feeds["past_k"][row, :, :length], past_value=values[row, :, :length],
            )[0]
            for row, length in enumerate(pasts)
        ]  # fmt: skip
        return g.model(output), feeds, [np.array(wanted)]
