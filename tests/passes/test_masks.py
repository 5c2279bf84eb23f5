"""Masks that differ from the plain forms only where no probe looks, and idioms that keep their meaning."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.ops.accuracy import relative_error
from tests.support import Graph, on_onnxruntime

HEADS = 4
SIZE = 8
LOWEST = float(np.finfo(np.float32).min)
END = 2**62
FLOAT = ir.DataType.FLOAT
HALF = ir.DataType.FLOAT16
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL


class Layer:
    """One attention layer. `mask` turns its scores into the Softmax's input, and `after` changes the probabilities."""

    def __init__(self, mask, cache=None, after=None, dtype=np.float32):
        g = self.g = Graph()
        self.cache = cache
        self.dtype = dtype
        self.fed = {}
        self.outputs = []
        self.batch = g.Shape(g.input("input_ids", np.int64, ["b", "s"]), end=1)
        self.tokens = g.Shape("input_ids", start=1)
        tables = np.random.default_rng(0).standard_normal((3, 50, HEADS * SIZE)).astype(dtype)
        q, k, v = (self.heads(g.MatMul(g.Gather(np.eye(50, dtype=dtype), "input_ids"), table)) for table in tables)
        if cache == "static":
            self.slots = g.input("cache_position", np.int64, ["s"])
        k = self.stored(k, "past_key")
        v = self.stored(v, "past_value")
        self.keys = g.Shape(k, start=2, end=3)
        self.past = g.Squeeze(g.Sub(self.keys, self.tokens), [0])
        self.key = g.Range(0, g.Squeeze(self.keys, [0]), 1)
        positions = self.slots if cache == "static" else g.Range(self.past, g.Squeeze(self.keys, [0]), 1)
        self.query = g.Unsqueeze(positions, [1])
        self.causal = g.LessOrEqual(self.key, self.query)
        scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), dtype(0.3))
        weights = g.Softmax(mask(self, g, scores), axis=-1)
        mixed = g.MatMul(after(self, g, weights) if after else weights, v)
        self.model = g.model(g.Transpose(mixed, perm=[0, 2, 1, 3]), *self.outputs)

    def heads(self, x):
        return self.g.Transpose(self.g.Reshape(x, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])

    def stored(self, x, name):
        g = self.g
        if self.cache is None:
            return x
        past = g.input(name, self.dtype, ["b", HEADS, 32 if self.cache == "static" else "p", SIZE])
        if self.cache == "static":
            slots = g.Expand(g.Unsqueeze(self.slots, [1]), g.Shape(x))
            self.outputs.append(g.ScatterElements(past, slots, x, axis=2))
        else:
            self.outputs.append(g.Concat(past, x, axis=2))
        return self.outputs[-1]

    def input(self, name, dtype, shape):
        if name not in self.fed:
            self.fed[name] = self.g.input(name, dtype, shape)
        return name

    def marks(self, rows="b"):
        """The padding mask, as `[batch, 1, 1, length]`."""
        return self.g.Unsqueeze(self.input("attention_mask", np.int64, [rows, "t"]), [1, 2])

    def real(self, rows="b"):
        return self.g.Cast(self.marks(rows), to=BOOL)

    def full(self, number):
        return self.g.Expand(number, self.g.Concat(self.tokens, self.keys, axis=0))

    def optimized(self):
        result = compiler.optimize(self.model)
        self.fused = ir.to_proto(result.model)
        (entry,) = (entry for entry in result.log if entry["pass"] == "attention")
        return entry

    def feeds(self, pads=(0, 3), tokens=9, past=4, **given):
        random = np.random.default_rng(0)
        past = past if self.cache else 0
        feeds = {
            "input_ids": random.integers(30, 40, (len(pads), tokens)),
            "attention_mask": (np.arange(past + tokens) >= np.array(pads)[:, None]).astype(np.int64),
            "cache_position": np.arange(past, past + tokens),
        }
        shape = (len(pads), HEADS, 32 if self.cache == "static" else past, SIZE)
        feeds |= {name: random.standard_normal(shape).astype(self.dtype) for name in ("past_key", "past_value")}
        return {each.name: (feeds | given)[each.name] for each in self.model.graph.input}

    def assert_same(self, tolerance=1e-5, rows=None, **sizes):
        feeds = self.feeds(**sizes)
        actual, wanted = (on_onnxruntime(model, feeds)[0] for model in (self.fused, self.model))
        if rows is None:
            marks = feeds.get("attention_mask", feeds["input_ids"])[:, -wanted.shape[1] :]
            rows = np.broadcast_to(marks != 0, wanted.shape[:2])
        assert relative_error(actual[rows], wanted[rows]) < tolerance
        return actual


def hiding(seen, fill=LOWEST):
    return lambda x, g, scores: g.Add(scores, g.Where(seen(x, g), 0.0, fill))


def prefix(x, g):
    return g.Or(x.causal, g.Less(x.key, x.input("prefix_len", np.int64, [1])))


def test_a_prefix_language_model_keeps_its_prefix():
    layer = Layer(hiding(prefix))
    facts = layer.optimized()["facts"]
    assert (facts["mask"], facts["bias"]) == ("bidirectional", "general")
    layer.assert_same(tokens=30, prefix_len=np.array([10]))


def test_a_prefix_with_a_cache_is_missed_with_a_counterexample():
    layer = Layer(hiding(prefix), "growing")
    entry = layer.optimized()
    assert entry["status"] == "missed"
    assert entry["reason"].endswith(
        "new tokens = 2, keys = 2, row = 0, head = 0, query = 0, key = 1, prefix_len[0] = 2"
    )
    layer.assert_same(tokens=30, prefix_len=np.array([10]))


def but(hidden):
    """Causal, but for the earlier keys that `hidden` marks."""
    return hiding(lambda x, g: g.And(x.causal, g.Not(g.And(g.Less(x.key, x.query), hidden(x, g)))))


def row_number(x, g):
    return g.Reshape(g.Range(0, g.Squeeze(x.batch, [0]), 1), [-1, 1, 1, 1])


# For each: the mask, a part of the counterexample to plain causal attention, and sizes that show the difference.
RARE = {
    "blocks of 64": (
        but(lambda x, g: g.GreaterOrEqual(g.Sub(g.Div(x.query, 64), g.Div(x.key, 64)), 4)),
        "query = 256, key = 0",
        {"tokens": 700, "pads": (0,)},
    ),
    "row 6": (but(lambda x, g: g.Equal(row_number(x, g), 6)), "row = 6", {"pads": (0,) * 8}),
    "one token id": (but(lambda _, g: g.Unsqueeze(g.Equal("input_ids", 37), [1, 2])), "input_ids[0, 0] = 37", {}),
    "head 3": (but(lambda *_: np.arange(HEADS).reshape(-1, 1, 1) == 3), "head = 3", {}),
    "the end of a table": (
        but(lambda x, g: g.Gather(np.arange(400) >= 399, g.Min(x.query, 399))),
        "query = 399",
        {"tokens": 410, "pads": (0,)},
    ),
    "one length": (
        but(lambda x, g: g.Not(g.Cast(g.Sub(x.keys, 333), to=BOOL))),
        "keys = 333",
        {"tokens": 333, "pads": (0,)},
    ),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_difference_is_kept(name):
    mask, example, sizes = RARE[name]
    layer = Layer(mask)
    facts = layer.optimized()["facts"]
    assert (facts["mask"], facts["window"], facts["bias"]) == ("causal", None, "general")
    assert example in facts["bias_because"]
    layer.assert_same(**sizes)


def test_a_query_that_sees_no_key_is_missed():
    entry = Layer(hiding(lambda x, g: g.And(x.causal, g.Not(g.Equal(x.query, 500))))).optimized()
    assert entry["status"] == "missed"
    assert "may see no key" in entry["reason"]
    assert "query = 500" in entry["reason"]


def test_padding_that_real_tokens_see_is_kept():
    """The next layer would read the padding rows, so they are not unspecified."""
    layer = Layer(but(lambda x, g: g.Transpose(g.Not(x.real()), perm=[0, 1, 3, 2])))
    assert layer.optimized()["facts"]["bias"] == "general"
    layer.assert_same(rows=np.ones((2, 9), bool))


def test_a_node_that_is_not_read_is_named():
    entry = Layer(hiding(lambda x, g: g.LessOrEqual(g.BitwiseAnd(x.key, 1023), x.query)), "growing").optimized()
    assert entry["status"] == "missed"
    assert "cannot read BitwiseAnd node" in entry["reason"]


def inverted(x, g):
    return g.Mul(g.Sub(1.0, g.Cast(x.marks(), to=FLOAT)), LOWEST)


def triangle(x, g):
    return g.Trilu(x.full(LOWEST), g.Add(x.past, 1))


def filled(x, g):
    """As transformers 4.44 writes it."""
    causal = g.Mul(g.Trilu(x.full(LOWEST), 1), g.Cast(g.Greater(x.key, x.query), to=FLOAT))
    return g.Where(g.Equal(g.Add(causal, g.Cast(x.marks(), to=FLOAT)), 0.0), LOWEST, causal)


def unmasked(x, g, reduce):
    """`_unmask_unattended`: a row that hides all keys shows them all."""
    bias = filled(x, g)
    shown = g.Cast(g.Not(g.Equal(bias, LOWEST)), to=INT64)
    return g.Mul(bias, g.Cast(g.Greater(reduce(shown, [-1]), 0), to=FLOAT))


def buffer(x, g):
    rows = g.Slice(np.tril(np.ones((150, 150), bool)), g.Unsqueeze(x.past, [0]), x.keys, [0])
    return g.Slice(rows, [0], x.keys, [1])


def float_window(x, g):
    distance = g.Sub(g.Cast(x.query, to=FLOAT), g.Cast(x.key, to=FLOAT))
    return g.And(g.GreaterOrEqual(distance, 0.0), g.Less(distance, 4.5))


def counted(x, g):
    positions = g.CumSum(x.marks(), -1)
    own = g.Transpose(g.Slice(positions, g.Unsqueeze(x.past, [0]), [END], [3]), perm=[0, 1, 3, 2])
    return g.And(g.LessOrEqual(positions, own), x.real())


def looked_up(x, g):
    """As transformers 5 writes it: the mask may be longer than the keys."""
    return g.And(x.causal, g.Gather(x.real(), x.key, axis=3))


def adding(bias):
    return lambda x, g, scores: g.Add(scores, bias(x, g))


# For each: the mask, its window, its bias, and the premises that it needs.
IDIOMS = {
    "(1 - mask) * min": (adding(lambda x, g: g.Add(triangle(x, g), inverted(x, g))), None, "key padding", ["binary"]),
    "masked_fill": (adding(filled), None, "key padding", []),
    "unmasked by a maximum": (adding(lambda x, g: unmasked(x, g, g.ReduceMax)), None, "key padding", []),
    "unmasked by a sum": (adding(lambda x, g: unmasked(x, g, g.ReduceSum)), None, "key padding", []),
    "a constant triangle": (lambda x, g, scores: g.Where(buffer(x, g), scores, -np.inf), None, None, []),
    "float positions": (hiding(float_window, -1e9), 5, None, ["max_length"]),
    "a clamped distance": (
        adding(lambda x, g: g.Mul(g.Clip(g.Cast(g.Sub(x.key, x.query), to=FLOAT), 0.0, 1.0), -1e9)),
        None,
        None,
        [],
    ),
    "the logarithm of the mask": (
        adding(lambda x, g: g.Log(g.Cast(g.And(x.causal, x.real()), to=FLOAT))),
        None,
        "key padding",
        [],
    ),
    "cumsum positions": (hiding(counted), None, "key padding", ["binary"]),
    "a lookup": (hiding(looked_up), None, "key padding", []),
    "one row for all": (hiding(lambda x, g: g.And(x.causal, x.real(rows=1))), None, "key padding", []),
    "a window of 5000": (hiding(lambda x, g: g.And(x.causal, g.Less(g.Sub(x.query, x.key), 5000))), 5000, None, []),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_reaches_a_plain_form(name):
    mask, window, bias, premises = IDIOMS[name]
    layer = Layer(mask, "growing")
    entry = layer.optimized()
    assert entry["status"] == "fused", entry["reason"]
    assert (entry["facts"]["window"], entry["facts"]["bias"]) == (window, bias), entry["facts"]["bias_because"]
    assert [each["kind"] for each in entry["requires"]] == premises
    layer.assert_same(pads=(6,) if name == "one row for all" else (0, 6))


@pytest.mark.parametrize("shows", [lambda x, g: x.real(), lambda x, g: g.Equal(x.marks(), 1)])
def test_a_mask_may_hold_other_numbers(shows):
    layer = Layer(hiding(lambda x, g: g.And(x.causal, shows(x, g))))
    assert layer.optimized()["requires"] == []
    marks = np.array([[1, 2, 1, -1, 0, 1, 7, 1, 1]] * 2)
    layer.assert_same(attention_mask=marks, rows=marks == 1)


def test_other_numbers_are_refused_where_they_would_be_a_bias():
    layer = Layer(IDIOMS["(1 - mask) * min"][0])
    assert layer.optimized()["requires"] == [{"kind": "binary", "input": "attention_mask"}]
    with pytest.raises(Exception, match="out of data bounds"):
        on_onnxruntime(layer.fused, layer.feeds(attention_mask=np.full((2, 9), 2)))


@pytest.mark.parametrize("beyond", [True, False])
def test_a_static_cache_takes_a_mask_that_is_shorter(beyond):
    def seen(x, g):
        return g.And(
            x.causal,
            g.Slice(
                g.Concat(x.real(), g.Expand(beyond, g.Concat(x.batch, [1, 1, 32], axis=0)), axis=3), [0], [32], [3]
            ),
        )

    layer = Layer(hiding(seen), "static")
    entry = layer.optimized()
    assert (entry["facts"]["cache"], entry["facts"]["bias"]) == ("static", "key padding")
    assert entry["requires"] == [{"kind": "consecutive", "input": "cache_position"}]
    (actual, *_) = runtime.InferenceSession(layer.fused, backend="cpu").run(None, layer.feeds())
    assert relative_error(actual, layer.assert_same()) < 1e-5
    layer.assert_same(
        attention_mask=np.array([[1, 0] + [1] * 8] * 2), rows=np.tile(beyond | (np.arange(9) < 6), (2, 1))
    )


def alibi(x, g):
    return g.Mul(g.Cast(g.Sub(x.key, x.keys), to=FLOAT), np.float32([0.7, 0.3, 0.1, 0.05]).reshape(-1, 1, 1))


def test_a_padding_row_under_a_whole_bias_stays_finite():
    def guard(_, g, weights):
        return g.Where(g.IsNaN(weights), 0.0, weights)

    layer = Layer(adding(lambda x, g: g.Where(g.And(x.causal, x.real()), alibi(x, g), -np.inf)), after=guard)
    assert layer.optimized()["facts"]["bias"] == "general"
    assert np.isfinite(layer.assert_same()).all()


def test_a_bias_that_falls_below_the_mask_is_missed():
    """In a long prompt the first query's own key would weigh less than the later ones."""
    entry = Layer(adding(lambda x, g: g.Add(alibi(x, g), g.Where(x.causal, 0.0, -1e4))), "growing").optimized()
    assert entry["status"] == "missed"


def test_a_float32_bias_is_not_rounded_to_float16():
    def mask(x, g, scores):
        bias = g.Mul(g.Cast(g.Min(x.key, 1000), to=FLOAT), 0.7)
        return g.Add(g.Cast(scores, to=FLOAT), g.Where(x.causal, bias, LOWEST))

    layer = Layer(mask, "growing", lambda _, g, weights: g.Cast(weights, to=HALF), np.float16)
    assert layer.optimized()["facts"]["cache"] == "outside"
    layer.assert_same(tolerance=2e-3, past=900)


def capped_after_a_shift(x, g, scores):
    shifted = g.Sub(scores, g.ReduceMax(scores, [-1]))
    return g.Where(x.causal, g.Mul(g.Tanh(g.Div(shifted, 1e4)), 1e4), LOWEST)


CAUSAL = hiding(lambda x, _: x.causal)
NOT_STEPPED_OVER = {
    "scores rounded to float16": (lambda x, g, scores: CAUSAL(x, g, g.Cast(g.Cast(scores, to=HALF), to=FLOAT)), None),
    "probabilities rounded to float16": (CAUSAL, lambda _, g, weights: g.Cast(g.Cast(weights, to=HALF), to=FLOAT)),
    "a shift inside a softcap": (capped_after_a_shift, None),
    "a guard on a large activation": (
        CAUSAL,
        lambda x, g, weights: g.Where(g.Greater(g.ReduceL2(x.outputs[0]), 3000.0), 0.0, weights),
    ),
}


@pytest.mark.parametrize("name", NOT_STEPPED_OVER)
def test_a_step_that_changes_the_result_is_a_miss(name):
    mask, after = NOT_STEPPED_OVER[name]
    assert Layer(mask, "growing", after).optimized()["status"] == "missed"


def test_tokens_that_share_a_slot_are_not_a_static_cache():
    class OneSlot(Layer):
        def stored(self, x, name):
            past = self.g.input(name, np.float32, ["b", HEADS, 32, SIZE])
            slots = self.g.Expand(self.input("start", np.int64, [1]), self.g.Shape(x))
            self.outputs.append(self.g.ScatterElements(past, slots, x, axis=2))
            return self.outputs[-1]

    entry = OneSlot(CAUSAL, "static").optimized()
    assert entry["status"] == "missed"
    assert "writes the keys to a static cache in a way that the op cannot" in entry["reason"]


@pytest.mark.parametrize(("edited", "stream"), [("past_key", "keys"), ("past_value", "values")])
def test_an_edit_after_a_static_cache_is_named(edited, stream):
    class Edited(Layer):
        def stored(self, x, name):
            cache = super().stored(x, name)
            return self.g.Tanh(cache) if name == edited else cache

    entry = Edited(CAUSAL, "static").optimized()
    assert entry["status"] == "missed"
    assert entry["reason"].startswith(f"the {stream} pass through Tanh node")
    assert entry["reason"].endswith("writes them to a static cache")


def test_float32_queries_are_not_rounded_to_the_type_of_the_cache():
    class HalfCache(Layer):
        def stored(self, x, name):
            past = self.g.input(name, np.float16, ["b", HEADS, "p", SIZE])
            self.outputs.append(self.g.Concat(past, self.g.Cast(x, to=HALF), axis=2))
            return self.g.Cast(self.outputs[-1], to=FLOAT)

    layer = HalfCache(CAUSAL, "growing")
    assert layer.optimized()["facts"]["cache"] == "outside"
    layer.dtype = np.float16
    layer.assert_same()
