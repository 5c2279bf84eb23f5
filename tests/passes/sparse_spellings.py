"""One layer that attends over selected keys, written in many ways. A `form` keeps its meaning; a `twist` changes it."""

import numpy as np

from tests.passes.spellings import HEADS, LOWEST, SIZE, WIDTH, Layer

PICKS = 5


class SparseLayer(Layer):
    def __init__(self, form, spelling, twist=None):
        self.form = form
        super().__init__(spelling, twist)
        if form == "attention op":
            self.model.opset_import[0].version = 23

    def project(self, x):
        self.hidden = x
        return super().project(x)

    def own_rows(self):
        g = self.g
        return g.Range(g.Squeeze(g.Sub(self.keys, self.tokens)), g.Squeeze(self.keys), 1)

    def indexer(self, k):
        """Sets `scores`, `seen`, and the `picks` with their `best` scores. Padding queries pick arbitrary keys."""
        g = self.g
        width = self.keys
        self.key = g.Range(0, g.Squeeze(self.keys), 1)
        self.query = g.Unsqueeze(self.own_rows(), [1])
        late = g.Greater(self.query, 1500) if self.twist == "future opens late" else self.twist == "selects ahead"
        self.in_row_6 = g.Equal(g.Reshape(g.Range(0, g.Squeeze(self.batch), 1), [-1, 1, 1]), 6)
        causal = g.Or(g.LessOrEqual(self.key, self.query), self.in_row_6 if self.twist == "row 6 sees ahead" else late)
        self.seen = g.And(causal, g.Unsqueeze(g.Cast("keep", to=9), [1]))
        probe = g.MatMul(self.hidden, self.normal(WIDTH, SIZE))
        self.scores = g.Where(self.seen, g.MatMul(probe, g.Transpose(g.Gather(k, 0, axis=1), perm=[0, 2, 1])), -np.inf)
        ranked = self.scores
        if self.form == "blocks":
            padded = g.Pad(ranked, self.shape(0, 0, 0, 0, 0, g.Mod(g.Neg(self.keys), [3])), -np.inf)
            ranked = g.ReduceMax(g.Reshape(padded, [0, 0, -1, 3]), [3], keepdims=0)
            width = g.Div(g.Add(width, 2), 3)
        self.width = width
        self.slots = g.Min(width, [PICKS])
        self.best, self.picks = g.TopK(ranked, self.slots, outputs=2, sorted=int(self.form != "unsorted"))
        if self.form == "repeats" or self.twist == "gathers twice":
            self.picks = g.Concat(self.picks, g.Slice(self.picks, [0], [2], [2]), axis=2)
            self.best = g.Concat(self.best, g.Slice(self.best, [0], [2], [2]), axis=2)
        if self.twist == "a third pick hides its key":
            best = g.Slice(self.picks, [0], [1], [2])
            self.picks = g.Concat(self.picks, best, best, axis=2)
        if self.twist == "row 6 gathers twice":
            self.picks = g.Where(self.in_row_6, g.Slice(self.picks, [0], [1], [2]), self.picks)
        if self.twist == "row 6 picks beyond int32":
            self.picks = g.Where(self.in_row_6, g.Add(self.picks, 1 << 32), self.picks)
        if self.form == "from the end":
            self.picks = g.Sub(self.picks, self.keys)

    def scattered(self, fill, mark, picks=None, onto=None, **attributes):
        g = self.g
        picks = picks or self.picks
        onto = onto or g.Expand(fill, self.shape(self.batch, self.tokens, self.width))
        return g.ScatterElements(onto, picks, g.Expand(mark, g.Shape(picks)), axis=-1, **attributes)

    def chosen(self):
        g = self.g
        form = self.form
        if form == "one-hot":
            return g.Greater(g.ReduceSum(g.OneHot(self.picks, self.keys, [0, 1]), [2], keepdims=0), 0)
        if form in ("comparison", "compared and zeroed"):
            hits = g.Cast(g.Equal(g.Unsqueeze(self.picks, [2]), g.Unsqueeze(self.key, [1])), to=6)
            return g.Cast(g.ReduceMax(hits, [-1], keepdims=0), to=9)
        if form == "threshold":
            return g.GreaterOrEqual(self.scores, g.ReduceMin(self.best, [-1]))
        if self.twist == "a third pick hides its key":
            counts = self.scattered(0.0, 1.0, reduction="add")
            return g.And(g.Greater(counts, 0.0), g.Less(counts, 3.0))
        if form == "counts":
            return g.Greater(self.scattered(0.0, 1.0, reduction="add"), 0.0)
        marked = self.scattered(False, True)
        if form == "blocks":
            tokens = g.Reshape(g.Tile(g.Unsqueeze(marked, [3]), [1, 1, 1, 3]), [0, 0, -1])
            return g.Slice(tokens, [0], self.keys, [2])
        if form == "two lists":
            return self.scattered(None, True, g.Div(self.picks, 2), marked)
        if form == "window":
            return g.Or(marked, g.Less(g.Sub(self.query, self.key), 6))
        if form == "first keys":
            return g.Or(marked, g.Less(self.key, 4))
        if self.twist in ("far keys are hidden", "a query may see no key"):
            near = g.And(marked, g.Less(g.Sub(self.query, self.key), 1500))
            return g.Or(near, g.Equal(self.query, self.key)) if self.twist == "far keys are hidden" else near
        if self.twist == "a late key is always seen":
            return g.Or(marked, g.Equal(self.key, 1500))
        if self.twist == "token 37 is always seen":
            ids = g.Pad("ids", self.shape(0, g.Sub(self.keys, self.tokens), 0, 0))
            return g.Or(marked, g.Unsqueeze(g.Equal(ids, 37), [1]))
        if self.twist == "key 700 is never seen":
            return g.And(marked, g.Not(g.Equal(self.key, 700)))
        if self.twist == "query 700 sees no key":
            return g.And(marked, g.Not(g.Equal(self.query, 700)))
        return marked

    def mask(self, scores):
        g = self.g
        if self.form == "additive":
            terms = (self.scattered(-np.inf, 0.0), g.Where(self.seen, 0.0, -1e9))
            return g.Add(g.Add(scores, g.Unsqueeze(terms[0], [1])), g.Unsqueeze(terms[1], [1]))
        if self.twist == "index scores are added":
            scores = g.Add(scores, g.Unsqueeze(g.Max(self.scores, -9.0), [1]))
        self.shown = g.Unsqueeze(g.And(self.chosen(), self.seen), [1])
        at_700 = g.Equal(self.key, 700)
        if self.twist == "key 700 has a bias":
            scores = g.Add(scores, g.Where(at_700, 2.0, 0.0))
        if self.twist == "one head also sees key 700":
            in_head = g.And(at_700, np.arange(HEADS)[:, None, None] == 3)
            self.shown = g.Or(self.shown, g.And(in_head, g.Unsqueeze(self.seen, [1])))
        masked = g.Where(self.shown, scores, -np.inf if self.form == "NaN is zeroed" else LOWEST)
        return g.Max(masked, -1e30) if self.form == "floor" else masked

    def softmax(self, scores):
        weights = super().softmax(scores)
        g = self.g
        if self.form == "NaN is zeroed":
            return g.Where(g.IsNaN(weights), 0.0, weights)
        if self.twist == "key 700 is zeroed":
            return g.Where(g.Equal(self.key, 700), 0.0, weights)
        return g.Where(self.shown, weights, 0.0) if self.form in ("zeroed", "compared and zeroed") else weights

    def gathered(self, x):
        """`[batch, kv_heads, queries, picks, size]`"""
        g = self.g
        heads = self.how.kv_heads
        if self.form == "gather by index":
            rows = g.Expand(g.Reshape(g.Range(0, g.Squeeze(self.batch), 1), [-1, 1, 1]), g.Shape(self.picks))
            pairs = g.Concat(g.Unsqueeze(rows, [3]), g.Unsqueeze(self.picks, [3]), axis=3)
            return g.Transpose(g.GatherND(g.Transpose(x, perm=[0, 2, 1, 3]), pairs), perm=[0, 3, 1, 2, 4])
        rows = g.Expand(g.Reshape(self.picks, [0, 1, -1, 1]), [1, heads, 1, SIZE])
        return g.Reshape(g.GatherElements(x, rows, axis=2), self.shape(self.batch, heads, self.tokens, -1, SIZE))

    def attend(self, q, k, v):
        g = self.g
        self.indexer(k)
        if self.form == "narrow values":
            q = g.Concat(q, q, axis=3)
            k = g.Concat(k, g.Neg(g.Abs(k)), axis=3)
            weights = g.Softmax(
                self.mask(g.Einsum(q, g.Gather(k, np.arange(HEADS) // 2, axis=1), equation="bhsd,bhtd->bhst"))
            )
            mixed = g.MatMul(weights, self.repeat(v))
        elif self.form == "attention op":
            mixed = g.Attention(q, k, v, g.Unsqueeze(g.And(self.chosen(), self.seen), [1]))
        elif self.form.startswith("gather"):
            q = g.Reshape(q, self.shape(self.batch, self.how.kv_heads, -1, self.tokens, SIZE))
            scores = g.Einsum(q, self.gathered(k), equation="bkgsd,bksmd->bkgsm")
            hidden = g.Unsqueeze(g.Where(g.IsInf(self.best), LOWEST, 0.0), [1, 2])
            weights = g.Softmax(g.Add(g.Mul(scores, 0.2), hidden))
            mixed = g.Einsum(weights, self.gathered(v), equation="bkgsm,bksmd->bkgsd")
            mixed = g.Reshape(mixed, self.shape(self.batch, HEADS, self.tokens, SIZE))
        else:
            return super().attend(q, k, v)
        return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


class ByHeadLayer(SparseLayer):
    """Each of `groups` runs of heads has index scores of its own."""

    def __init__(self, form, spelling, twist=None, groups=2):
        self.groups = groups
        super().__init__(form, spelling, twist)

    def by_head(self, x):
        """`[batch, groups, queries, n]` for each head."""
        g = self.g
        if self.twist == "groups are interleaved":
            return g.Tile(x, [1, HEADS // self.groups, 1, 1])
        spread = g.Expand(g.Unsqueeze(x, [2]), [1, 1, HEADS // self.groups, 1, 1])
        return g.Reshape(spread, self.shape(self.batch, HEADS, self.tokens, g.Shape(x, start=3)))

    def indexer(self, k):
        super().indexer(k)
        g = self.g
        probes = g.MatMul(g.Unsqueeze(self.hidden, [1]), self.normal(self.groups, WIDTH, SIZE))
        scores = g.MatMul(probes, g.Transpose(g.Slice(k, [0], [1], [1]), perm=[0, 1, 3, 2]))
        self.shared_picks = self.picks
        self.seen = g.Unsqueeze(self.seen, [1])
        if self.twist == "the last group selects ahead":
            self.seen = g.Or(self.seen, np.arange(self.groups)[:, None, None] == self.groups - 1)
        self.scores = g.Where(self.seen, scores, -np.inf)
        self.best, self.picks = g.TopK(self.scores, self.slots, outputs=2)

    def mask(self, scores):
        g = self.g
        if self.form == "threshold":
            chosen = self.chosen()
        else:
            nothing = g.Expand(False, self.shape(self.batch, self.groups, self.tokens, self.keys))
            chosen = self.scattered(None, True, onto=nothing)
        if self.form == "beside shared picks":
            chosen = g.Or(chosen, g.Unsqueeze(self.scattered(False, True, self.shared_picks), [1]))
        shown = self.by_head(g.And(chosen, self.seen))
        if self.twist == "one head also sees key 700":
            in_head = g.And(g.Equal(self.key, 700), np.arange(HEADS)[:, None, None] == 3)
            shown = g.Or(shown, g.And(in_head, self.seen))
        return g.Where(shown, scores, LOWEST)

    def softmax(self, scores):
        if self.twist != "sinks":
            return super().softmax(scores)
        g = self.g
        sinks = g.Expand(self.normal(1, HEADS, 1, 1), self.shape(self.batch, HEADS, self.tokens, 1))
        return g.Slice(g.Softmax(g.Concat(scores, sinks, axis=3)), [0], [-1], [3])

    def attend(self, q, k, v):
        if self.form != "gather":
            return super().attend(q, k, v)
        g = self.g
        self.indexer(k)
        picks = self.picks
        if self.twist == "the last group gathers twice":
            is_last = np.arange(self.groups)[:, None, None] == self.groups - 1
            picks = g.Where(is_last, g.Slice(picks, [0], [1], [3]), picks)
        rows = g.Expand(g.Reshape(picks, [0, 0, -1, 1]), [1, 1, 1, SIZE])
        by_group = self.shape(self.batch, self.groups, self.tokens, -1, SIZE)
        k, v = (g.Reshape(g.GatherElements(x, rows, axis=2), by_group) for x in (k, v))
        q = g.Reshape(q, self.shape(self.batch, self.groups, -1, self.tokens, SIZE))
        hidden = g.Unsqueeze(g.Where(g.IsInf(self.best), LOWEST, 0.0), [2])
        weights = g.Softmax(g.Add(g.Mul(g.Einsum(q, k, equation="bkgsd,bksmd->bkgsm"), 0.2), hidden))
        mixed = g.Einsum(weights, v, equation="bkgsm,bksmd->bkgsd")
        mixed = g.Reshape(mixed, self.shape(self.batch, HEADS, self.tokens, SIZE))
        return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


class StaticSparseLayer(SparseLayer):
    """Its caches have `ROWS` rows, and input `slots` says where the new tokens go."""

    ROWS = 40

    def append(self, x, name):
        g = self.g
        if name == "k":
            g.input("slots", np.int64, ["s"])
        past = g.Transpose(g.input(name, np.float32, ["b", self.how.kv_heads, self.ROWS, SIZE]), perm=[2, 0, 1, 3])
        written = g.ScatterND(past, g.Unsqueeze("slots", [1]), g.Transpose(x, perm=[2, 0, 1, 3]))
        self.outputs.append(g.Transpose(written, perm=[1, 2, 0, 3]))
        return self.outputs[-1]

    def own_rows(self):
        return "slots"

    def feeds(self, pads, tokens, past):
        feeds, real = super().feeds(pads, tokens, past)
        feeds["keep"] = np.pad(feeds["keep"], [(0, 0), (0, self.ROWS - past - tokens)])
        for name in "kv":
            feeds[name] = np.pad(feeds[name], [(0, 0), (0, 0), (0, self.ROWS - past), (0, 0)])
        return feeds | {"slots": past + np.arange(tokens)}, real
