"""An indexer alone, in the spellings of the families that have one, with its scores in float64."""

from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir

from passes.builder import Builder
from passes.probing import Lengths
from passes.sparse.listing import Lister
from runtime.ops.shape_rules import analyse
from tests.support import BFLOAT16, Graph

F16, F32 = np.float16, np.float32
LOWEST = float(np.finfo(F32).min)


@dataclass(frozen=True)
class IndexerCase:
    """Operands are small integers, so every sum is exact and ties abound, unless they are `normal`."""

    dtype: type
    queries: int
    keys: int
    k: int
    heads: int = 3
    size: int = 16
    batch: int = 1
    form: str = "v3.2"  # or "v4", "qwen4" or "keys first"
    mask: str = "causal"  # or "none", "padded", "added", "lowest", "counted" or "blocks"
    ending: str = "list"  # or "unsorted" or "sorted", which give the TopK's own results
    data: str = "integers"  # or "normal", "equal" or "narrow"

    def __str__(self):
        given = [f"{f.name}={getattr(self, f.name)}" for f in fields(self)[4:] if getattr(self, f.name) != f.default]
        return "-".join([np.dtype(self.dtype).name, f"{self.queries}x{self.keys}", f"k={self.k}", *given])

    def feeds(self):
        random = np.random.default_rng(0)
        shapes = {
            "q": (self.batch, self.queries, self.heads, self.size),
            "k": (self.batch, self.keys, self.size),
            "w": (self.batch, self.queries, self.heads),
        }
        draw = random.standard_normal if self.data == "normal" else lambda shape: random.integers(-3, 4, shape)
        given = {name: draw(shape).astype(F32) for name, shape in shapes.items()}
        if self.data == "equal":
            given["k"][:] = given["k"][:, :1]
        if self.data == "narrow":  # scores of 2^22 and up to 63 more, which differ only in their last byte
            given = {name: np.zeros(shape, F32) for name, shape in shapes.items()}
            given["q"][..., 0, :2] = 2048, 1
            given["k"][..., 0] = 2048
            given["k"][..., 1] = random.integers(0, 64, shapes["k"][:2])
            given["w"][:] = 1
        given["keep"] = random.random((self.batch, self.keys)) < (0.8 if self.mask == "padded" else 2)
        given["count"] = random.integers(-1, self.keys + 2, (self.batch, self.queries, 1))
        return given | {name: given[name].astype(self.dtype) for name in "qk"}

    def _scores(self, g):
        q = g.Cast(g.input("q", self.dtype, ["b", "s", self.heads, self.size]), to=1)
        k = g.Cast(g.Unsqueeze(g.input("k", self.dtype, ["b", "t", self.size]), [1]), to=1)
        w = g.input("w", F32, ["b", "s", self.heads])
        if self.form == "keys first":
            products = g.Max(g.MatMul(k, g.Transpose(q, perm=[0, 1, 3, 2])), 0.0)
            return g.Mul(0.25, g.Squeeze(g.MatMul(products, g.Unsqueeze(w, [3])), [3])), products
        products = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        if self.form == "qwen4":
            return g.Div(g.ReduceSum(g.Relu(products), [-2], keepdims=0), 4.0), products
        if self.form == "v4":
            return g.ReduceSum(g.Mul(g.Mul(g.Relu(products), 0.25), g.Unsqueeze(w, [3])), [2], keepdims=0), products
        return g.Squeeze(g.MatMul(g.Unsqueeze(w, [2]), g.Relu(g.Mul(products, 0.25))), [2]), products

    def _masked(self, g, scores, keys):
        keep = g.Unsqueeze(g.input("keep", bool, ["b", "t"]), [1])
        count = g.input("count", np.int64, ["b", "s", 1])
        key = g.Range(0, keys, 1)
        query = g.Unsqueeze(g.Range(g.Sub(keys, g.Gather(g.Shape("q"), 1)), keys, 1), [1])
        if self.mask == "none":
            return scores
        if self.mask == "counted":
            return g.Where(g.GreaterOrEqual(key, count), -np.inf, scores)
        seen = g.Less(g.Mul(key, 3), query) if self.mask == "blocks" else g.And(g.LessOrEqual(key, query), keep)
        if self.mask == "added":
            return g.Add(scores, g.Where(seen, 0.0, -np.inf))
        return g.Where(seen, scores, LOWEST if self.mask == "lowest" else -np.inf)

    def model(self, *, shows_heads=False):
        g = Graph(21)
        scores, products = self._scores(g)
        keys = g.Gather(g.Shape("k"), 1)
        k = g.Min(g.Unsqueeze(keys, [0]), [self.k])
        best, picks = g.TopK(self._masked(g, scores, keys), k, outputs=2, sorted=int(self.ending == "sorted"))
        if self.ending != "list":
            return g.model(best, picks, *([products] if shows_heads else []))
        model = ir.from_proto(g.model(g.Cast(g.Where(g.Greater(best, LOWEST), picks, -1), to=6)))
        build = Builder(analyse(model))
        listed = model.graph.outputs.pop()
        batch, sequence, _ = build.analysis.shape(listed)
        lister = Lister(build, Lengths(batch=batch, sequence=sequence))
        model.graph.outputs.extend(lister.compacted(lister.joined([listed])))
        return ir.to_proto(model)

    def exact(self, feeds):
        """The masked scores."""
        q, k, w = (feeds[name].astype(np.float64) for name in "qkw")
        w = np.ones_like(w) if self.form == "qwen4" else w
        rows = [(w[:, s, None] @ np.maximum(q[:, s] @ k.swapaxes(1, 2), 0))[:, 0] / 4 for s in range(self.queries)]
        key = np.arange(self.keys)
        query = np.arange(self.keys - self.queries, self.keys)[:, None]
        others = {"none": True, "counted": key < feeds["count"], "blocks": 3 * key < query}
        seen = others.get(self.mask, (key <= query) & feeds["keep"][:, None])
        return np.where(seen, np.stack(rows, 1), LOWEST if self.mask == "lowest" else -np.inf)


INDEXERS = [
    IndexerCase(F32, 1, 700, 33),
    IndexerCase(F32, 21, 150, 40, batch=2, form="v4", mask="padded", size=20),
    IndexerCase(F16, 70, 70, 9, form="qwen4", heads=4, mask="blocks", batch=2),
    IndexerCase(F16, 3, 300, 17, form="keys first", heads=70, mask="counted", ending="unsorted", batch=3),
    IndexerCase(F32, 9, 200, 196, mask="added", ending="sorted"),
    IndexerCase(F32, 5, 12, 20, mask="lowest"),
    IndexerCase(F16, 1, 131072, 2048, heads=1, size=8, data="equal"),
    IndexerCase(F16, 2, 131072, 2048, heads=1, size=8, data="narrow", mask="padded"),
    IndexerCase(F16, 6, 2500, 1100, data="normal", heads=12, size=40),
]
# Sizes at which the CUDA kernels have several tiles, bands, rounds and blocks.
LARGE_INDEXERS = [
    IndexerCase(F16, 1, 32771, 2048, heads=64, size=128),
    IndexerCase(BFLOAT16, 1, 9000, 2048, heads=64, size=128, batch=40, data="normal", mask="counted"),
    IndexerCase(F16, 4, 5000, 300, heads=5, size=200, batch=2, ending="sorted"),
    IndexerCase(F16, 77, 6001, 2048, heads=64, size=128, data="normal"),
    IndexerCase(F16, 1500, 1500, 512, heads=64, size=128),
    IndexerCase(BFLOAT16, 203, 3000, 100, heads=32, size=128, batch=2, mask="counted", ending="unsorted"),
    IndexerCase(BFLOAT16, 131, 1000, 64, heads=4, size=128, form="qwen4", mask="blocks"),
    IndexerCase(F16, 19, 900, 64, heads=100, size=72, form="v4", mask="none", ending="sorted"),
    IndexerCase(F16, 300, 70000, 2048, heads=2, size=8, data="narrow"),
    IndexerCase(F16, 1, 400000, 5000, heads=2, size=8, mask="padded", ending="unsorted"),
    IndexerCase(F16, 9, 131072, 2048, heads=2, size=8, mask="counted", data="equal", ending="unsorted"),
]
