"""Ways in which the rows of padding tokens reach real tokens after an attention, and ways in which they cannot."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import passes
import runtime
from passes.padding.stage import ContainPadding
from runtime.graph.interface import Interface
from runtime.ops.accuracy import relative_error
from tests import support
from tests.support import Graph, on_onnxruntime

HEADS = 2
SIZE = 8
WIDTH = HEADS * SIZE
LOWEST = float(np.finfo(np.float32).min)
END = 2**62
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE
BOOL = ir.DataType.BOOL
MARKS = np.array([[1] * 9, [0] * 3 + [1] * 6, [1, 1, 0, 0, 1, 1, 1, 0, 1]])  # none, on the left, and holes


class Net:
    """`body` turns the embeddings into the hidden states from which the logits are made."""

    def __init__(self, body, *, cached=False):
        g = self.g = Graph()
        self.cached = cached
        self.random = np.random.default_rng(0)
        self.presents = []
        g.input("input_ids", np.int64, ["b", "s"])
        g.input("attention_mask", np.int64, ["b", "t" if cached else "s"])
        self.tokens = g.Shape("input_ids", start=1)
        hidden = body(self, g, g.Gather(self.normal(50, WIDTH), "input_ids"))
        self.model = g.model(g.MatMul(hidden, self.normal(WIDTH, 50)), *self.presents)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32) / 2

    def heads(self, x):
        return self.g.Reshape(self.g.MatMul(x, self.normal(WIDTH, WIDTH)), [0, 0, HEADS, SIZE])

    def marks(self, dtype=FLOAT):
        """Those of the new tokens, as `[batch, sequence, 1]`."""
        g = self.g
        latest = g.Slice("attention_mask", g.Neg(self.tokens), [END], [1]) if self.cached else "attention_mask"
        return g.Unsqueeze(g.Cast(latest, to=dtype), [2])

    def stored(self, x):
        if not self.cached:
            return x
        past = self.g.input(f"past.{len(self.presents)}", np.float32, ["b", HEADS, "p", SIZE])
        self.presents.append(self.g.Concat(past, x, axis=2))
        return self.presents[-1]

    def attend(self, x, *, padding=True, causal=True, own_key=False, slope=0.0, fuses=True):
        """With `own_key`, a query that is padding sees itself. Keys in float64 keep the layer from fusing."""
        g = self.g
        q, k, v = (g.Transpose(self.heads(x), perm=[0, 2, 1, 3]) for _ in range(3))
        k = self.stored(k)
        v = self.stored(v)
        if not fuses:
            q = g.Cast(q, to=DOUBLE)
            k = g.Mul(g.Cast(k, to=DOUBLE), np.linspace(1, 2, SIZE))
        keys = g.Squeeze(g.Shape(k, start=2, end=3), [0])
        key = g.Range(0, keys, 1)
        query = g.Unsqueeze(g.Range(g.Sub(keys, g.Squeeze(self.tokens, [0])), keys, 1), [1])
        seen = g.LessOrEqual(key, query if causal else keys)
        if padding:
            seen = g.And(seen, g.Unsqueeze(g.Cast("attention_mask", to=BOOL), [1, 2]))
        if own_key:
            seen = g.Or(seen, g.Equal(key, query))
        shown = g.Mul(g.Cast(g.Min(g.Abs(g.Sub(key, query)), 4), to=FLOAT), slope) if slope else 0.0
        products = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        scores = g.Add(g.Mul(g.Cast(products, to=FLOAT), 0.1), g.Where(seen, shown, LOWEST))
        mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
        return g.Add(x, g.MatMul(g.Reshape(mixed, [0, 0, -1]), self.normal(WIDTH, WIDTH) / 2))

    def optimize(self, **options):
        self.result = compiler.optimize(self.model, **options)
        self.fused = ir.to_proto(self.result.model)
        return [entry for entry in self.result.log if entry["pass"] == "attention"]

    def logits(self, model, marks=MARKS):
        """Those of the real tokens. A model with a cache takes them in two calls."""
        tokens = np.random.default_rng(1).integers(0, 50, marks.shape)
        names = [each.name for each in model.graph.input if each.name.startswith("past.")]
        state = [np.zeros((len(marks), HEADS, 0, SIZE), np.float32)] * len(names)
        found = []
        for start, end in ((0, 6), (6, 9)) if self.cached else ((0, 9),):
            feeds = {"input_ids": tokens[:, start:end], "attention_mask": marks[:, :end]}
            logits, *state = on_onnxruntime(model, feeds | dict(zip(names, state, strict=True)))
            found.append(logits)
        logits = np.concatenate(found, 1)
        return logits[marks == 1] if logits.shape[:2] == marks.shape else logits

    def assert_same(self, marks=MARKS):
        assert relative_error(self.logits(self.fused, marks), self.logits(self.model, marks)) < 1e-5


def convolved(net, g, x):
    columns = g.Conv(g.Transpose(x, perm=[0, 2, 1]), net.normal(WIDTH, WIDTH, 3), pads=[2, 0])
    return g.Transpose(columns, perm=[0, 2, 1])


def shifted(g, x):
    return g.Pad(g.Slice(x, [0], [-1], [1]), [0, 1, 0, 0, 0, 0])


def recurrent(net, g, x):
    """Linear attention, as an exporter writes it that knows the op."""
    q, k, v = (g.MatMul(x, net.normal(WIDTH, WIDTH) / 4) for _ in range(3))
    attributes = {"q_num_heads": HEADS, "kv_num_heads": HEADS, "update_rule": "linear", "domain": "com.microsoft"}
    return g.LinearAttention(q, k, v, outputs=2, **attributes)[0]


# For each: what follows the attention, and what the miss names.
LEAKS = {
    "a mean over tokens": (lambda net, g, x: g.Add(x, g.ReduceMean(x, [1])), "ReduceMean"),
    "a mean over requests": (lambda net, g, x: g.Add(x, g.ReduceMean(x, [0])), "ReduceMean"),
    "a running sum": (lambda net, g, x: g.CumSum(x, 1), "CumSum"),
    "a convolution along tokens": (convolved, "Conv"),
    "the token before": (lambda net, g, x: g.Add(x, shifted(g, x)), "MatMul"),
    "the token before, alone": (lambda net, g, x: shifted(g, x), "MatMul"),
    "the first token": (lambda net, g, x: g.Slice(x, [0], [1], [1]), "MatMul"),
    "the tokens in reverse": (lambda net, g, x: g.Slice(x, [-1], [-END], [1], [-1]), "MatMul"),
    "an attention without a padding mask": (lambda net, g, x: net.attend(x, padding=False), "the attention"),
    "one that stays unfused": (lambda net, g, x: net.attend(x, padding=False, fuses=False), "Softmax"),
    "an attention to the token before": (lambda net, g, x: net.attend(shifted(g, x)), "the attention"),
    "a factor that only shrinks padding": (
        lambda net, g, x: convolved(net, g, g.Mul(x, g.Max(net.marks(), 0.5))),
        "Conv",
    ),
    "a choice that keeps padding": (
        lambda net, g, x: convolved(net, g, g.Where(net.marks(BOOL), 0.0, x)),
        "Conv",
    ),
    "the mark of the next token": (
        lambda net, g, x: convolved(net, g, g.Mul(x, g.Pad(g.Slice(net.marks(), [1], [END], [1]), [0, 0, 0, 0, 1, 0]))),
        "Conv",
    ),
}
CONTAINED = {
    "nothing": lambda net, g, x: x,
    "a second attention": lambda net, g, x: net.attend(x),
    "one with a bias": lambda net, g, x: net.attend(x, slope=-0.5),
    "one that stays unfused": lambda net, g, x: net.attend(x, fuses=False),
    "a mean over channels": lambda net, g, x: g.Sub(x, g.ReduceMean(x, [2])),
    "the last token": lambda net, g, x: g.Slice(x, [-1], [END], [1]),
    "a mean over real tokens": lambda net, g, x: g.Add(x, g.ReduceMean(g.Mul(x, net.marks()), [1])),
    "a convolution of real tokens": lambda net, g, x: convolved(net, g, g.Where(net.marks(BOOL), x, 0.0)),
    "a recurrence over real tokens": lambda net, g, x: g.Add(x, recurrent(net, g, g.Mul(x, net.marks()))),
}


def after_attention(rest, *, cached=False, **how):
    return Net(lambda net, g, x: rest(net, g, net.attend(x, **how)), cached=cached)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", LEAKS)
def test_an_attention_whose_padding_rows_leak_stays(name, cached):
    rest, op = LEAKS[name]
    net = after_attention(rest, cached=cached)
    first = net.optimize()[0]
    assert first["status"] == "missed"
    assert first["reason"].startswith(op)
    assert "--assume-unpadded" in first["hint"]
    net.assert_same()


@pytest.mark.parametrize("name", LEAKS)
def test_each_leak_is_real(name, monkeypatch):
    monkeypatch.setattr(ContainPadding, "run", lambda self: ())
    net = after_attention(LEAKS[name][0])
    net.optimize()
    assert relative_error(net.logits(net.fused), net.logits(net.model)) > 1e-3


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", CONTAINED)
def test_an_attention_whose_padding_rows_are_contained_is_plain(name, cached):
    net = after_attention(CONTAINED[name], cached=cached)
    first = net.optimize()[0]
    assert (first["status"], first["facts"]["bias"]) == ("fused", "key padding")
    assert "reach no real token" in first["proved"][-1]
    assert "unpadded" not in {each["kind"] for each in first["requires"]}
    net.assert_same()


@pytest.mark.parametrize("cached", [False, True])
def test_a_whole_bias_keeps_the_rows_of_padding_that_sees_itself(cached):
    net = after_attention(convolved, cached=cached, own_key=True)
    (entry,) = net.optimize()
    assert (entry["status"], entry["facts"]["bias"]) == ("fused", "general")
    assert "real tokens may read the rows of padding" in entry["facts"]["bias_because"]
    net.assert_same()


@pytest.mark.parametrize("slope", [0.0, -0.5])
def test_an_encoder_keeps_the_rows_of_padding(slope):
    net = after_attention(convolved, causal=False, slope=slope)
    (entry,) = net.optimize()
    assert (entry["status"], entry["facts"]["bias"]) == ("fused", "general" if slope else "key padding")
    net.assert_same()


def test_only_the_attentions_before_a_leak_stay():
    net = after_attention(lambda net, g, x: net.attend(convolved(net, g, net.attend(x))))
    assert [entry["status"] for entry in net.optimize()] == ["missed", "missed", "fused"]
    net.assert_same()


def test_a_leak_does_not_matter_to_inputs_that_are_never_padded():
    net = after_attention(convolved)
    assert net.optimize(assume_unpadded=True)[0]["status"] == "fused"
    net.assert_same(np.ones_like(MARKS))


def test_a_single_pass_finds_a_leak_too():
    net = after_attention(convolved)
    fuse = passes.FuseAttention()
    assert not fuse(ir.from_proto(net.model)).modified
    assert fuse.log[0]["reason"].startswith("Conv node")


def test_a_recurrence_that_reads_padding_makes_the_model_refuse_it():
    net = after_attention(lambda net, g, x: g.Add(x, recurrent(net, g, x)))
    (entry,) = net.optimize()
    assert entry["facts"]["bias"] == "key padding"
    assert {"kind": "unpadded", "input": "attention_mask"} in entry["requires"]
    (note,) = (entry for entry in net.result.log if entry["pass"] == "padding")
    assert "'attention_mask' must hold only 1" in note["reason"]
    net.assert_same(np.ones_like(MARKS))
    session = runtime.InferenceSession(net.fused.SerializeToString(), "cpu")
    session.run(None, {"input_ids": MARKS, "attention_mask": np.ones_like(MARKS)})
    with pytest.raises(runtime.FeedError, match=r"'attention_mask' holds 0 at \[1, 0\], and must hold only 1"):
        session.run(None, {"input_ids": MARKS, "attention_mask": MARKS})


@pytest.mark.parametrize(("name", "changes"), [("dsa-deepseek-v32-mask", True), ("dsa-deepseek-v4-csa", False)])
def test_a_sparse_export_takes_padding(name, changes):
    """The first hides padding by a search in the mask's running sum. The second compresses it into what all see."""
    result = compiler.optimize(support.export(name))
    entries = [entry for entry in result.log if entry["pass"] == "sparse"]
    assert [entry["status"] for entry in entries] == ["fused", "fused"]
    assert all(("reach no real token" in entry["proved"][-1]) == changes for entry in entries)
    assert "unpadded" not in {each.kind for each in Interface.read(result.model).requires}
