"""`Generator` cuts a prompt, batches requests and pads rows only where that is proved to change nothing."""

import json

import numpy as np
import pytest

import compiler
import runtime
from runtime.generation.engine.limits import CHUNKS
from runtime.graph.interface import KEY, Interface, step_feeds
from runtime.graph.loading import load
from runtime.ops.independence import with_independence
from tests import support

SWITCH = 20
WIDTH = 16
VOCABULARY = 32


def length_of(g, value, axis):
    return g.Squeeze(g.Shape(value, start=axis, end=axis + 1))


def as_float(g, value):
    return g.Cast(value, to=1)


def decoder(edit=lambda g, x: x, stretch=lambda g: 1.0, causal=1):
    """One attention layer. `edit` changes the embeddings, and `stretch` gives a divisor of the rotary angles."""
    random = np.random.default_rng(0)
    g = support.Graph()

    def weight(*shape):
        return random.standard_normal(shape, np.float32) * 0.5

    g.input("ids", np.int64, ["batch", "sequence"])
    g.input("mask", np.int64, ["batch", "total"])
    g.input("positions", np.int64, ["batch", "sequence"])
    pasts = [g.input(name, np.float32, ["batch", 1, "past", WIDTH]) for name in ("past_key", "past_value")]
    x = edit(g, g.Gather(weight(VOCABULARY, WIDTH), "ids"))
    angles = g.Mul(g.Unsqueeze(as_float(g, "positions"), [2]), np.geomspace(1, 0.01, WIDTH, dtype=np.float32))
    turn = g.Cos(g.Div(angles, stretch(g)))
    query = g.Mul(g.MatMul(x, weight(WIDTH, WIDTH)), turn)
    key = g.Mul(g.MatMul(x, weight(WIDTH, WIDTH)), turn)
    total = g.Cast(length_of(g, "mask", 1), to=6)
    last = g.Expand(g.Sub(total, np.int32(1)), g.Shape("ids", end=1))
    new = g.Expand(g.Cast(length_of(g, "ids", 1), to=6), g.Shape("ids", end=1))
    attributes = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1, "causal": causal}
    mixed, *presents = g.GroupQueryAttention(
        query, key, x, *pasts, last, total, *[None] * 9, new, outputs=3, **attributes
    )
    return compiler.optimize(g.model(g.MatMul(g.Add(mixed, x), weight(WIDTH, VOCABULARY)), *presents)).model


def greatest_position(g):
    return g.Add(g.ReduceMax("positions", keepdims=0), 1)


def longrope(g):
    return g.Where(g.Greater(greatest_position(g), SWITCH), 4.0, 1.0)


def longrope_by_total(g):
    return g.Where(g.Less(as_float(g, length_of(g, "mask", 1)), float(SWITCH + 1)), 1.0, 4.0)


def dynamic_ntk(g):
    return g.Div(as_float(g, g.Max(greatest_position(g), SWITCH)), float(SWITCH))


def plus(term):
    return lambda g, x: g.Add(x, term(g, x))


def index_along(g, axis):
    return as_float(g, g.Range(0, length_of(g, "ids", axis), 1))


def slots(g, x):
    return g.Unsqueeze(as_float(g, g.Range(length_of(g, "past_key", 2), length_of(g, "mask", 1), 1)), [1])


def folded_and_back(g, x):
    return g.Reshape(g.Softmax(g.Reshape(x, [-1, 4])), g.Shape(x))


def flipped(axis):
    return lambda g, x: g.Slice(x, [-1], [-(2**62)], [axis], [-1])


def regrouped(g, x):
    """The batch and the tokens change places in memory."""
    return g.Reshape(g.Transpose(x, perm=[1, 0, 2]), g.Shape(x))


# Each edit, and the claims that still hold: chunks, batch, row lengths.
EDITS = {
    "none": (lambda g, x: x, "cbr"),
    "channel mean": (plus(lambda g, x: g.ReduceMean(x, [2])), "cbr"),
    "folded": (folded_and_back, "cbr"),
    "slot": (plus(slots), "cb"),
    "token mean": (plus(lambda g, x: g.ReduceMean(x, [1])), "b"),
    "token softmax": (lambda g, x: g.Softmax(x, axis=1), "b"),
    "token sum so far": (lambda g, x: g.CumSum(x, 1), "b"),
    "token index": (plus(lambda g, x: g.Unsqueeze(index_along(g, 1), [1])), "b"),
    "token count": (plus(lambda g, x: as_float(g, length_of(g, "ids", 1))), "b"),
    "past length": (plus(lambda g, x: as_float(g, length_of(g, "past_key", 2))), "b"),
    "first token": (plus(lambda g, x: g.Slice(x, [0], [1], [1])), "b"),
    "previous token": (lambda g, x: g.Slice(g.Pad(x, [0, 1, 0, 0, 0, 0]), [0], [-1], [1]), "b"),
    "tokens flipped": (flipped(1), "b"),
    "cache sum": (plus(lambda g, x: g.ReduceSum("past_key", [2], keepdims=0)), "b"),
    "batch mean": (plus(lambda g, x: g.ReduceMean(x, [0])), "c"),
    "batch size": (plus(lambda g, x: as_float(g, length_of(g, "ids", 0))), "c"),
    "row index": (plus(lambda g, x: g.Unsqueeze(index_along(g, 0), [1, 2])), "c"),
    "first row": (plus(lambda g, x: g.Gather(x, 0)), "c"),
    "rows flipped": (flipped(0), "c"),
    "greatest of all": (plus(lambda g, x: g.ReduceMax(x)), ""),
    "regrouped": (regrouped, ""),
    "dynamic quantization": (lambda g, x: as_float(g, g.DynamicQuantizeLinear(x, outputs=3)[0]), ""),
}


def claims(model):
    independence = Interface.read(model).independence
    verdicts = {"c": independence.chunks, "b": independence.batch, "r": independence.row_lengths}
    assert all(verdict.holds == (verdict.reason is None) for verdict in verdicts.values())
    return "".join(letter for letter, verdict in verdicts.items() if verdict.holds)


def reference(model, prompt, count, refill_beyond=None):
    """Greedy tokens and the last logits, with the prompt alone and in one call."""
    interface = Interface.read(model)
    session = runtime.InferenceSession(model, "cpu")
    tokens = list(prompt)
    state = {}
    for _ in range(count):
        if len(tokens) - 1 == refill_beyond:
            state = {}
        new = np.array([tokens[-1:] if state else tokens])
        feeds = step_feeds(model, interface, new, np.ones((1, len(tokens)), bool), state)
        logits, *presents = session.run([interface.logits, *interface.state.values()], feeds)
        state = dict(zip(interface.state, presents, strict=True))
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :], logits[0, -1]


def prompts_of(*lengths):
    random = np.random.default_rng(1)
    return [random.integers(0, VOCABULARY, length).tolist() for length in lengths]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name in CHUNKS:
        monkeypatch.setitem(CHUNKS, name, 16)


@pytest.mark.parametrize("name", EDITS)
def test_each_request_gives_what_it_gives_alone_in_one_call(name):
    edit, holding = EDITS[name]
    model = decoder(edit)
    assert claims(model) == holding
    prompts = prompts_of(5, 37, 37)
    wanted = [reference(model, prompt, 4) for prompt in prompts]
    generator = runtime.Generator(model, "cpu", 64)
    assert generator.generate_batch(prompts, 4) == [tokens for tokens, _ in wanted]
    np.testing.assert_allclose(generator.driver.last_logits()[-1], wanted[-1][1], rtol=1e-4, atol=1e-4)
    report = generator.report()
    assert (report["not_chunked"] is None, report["not_batched"] is None) == ("c" in holding, "b" in holding)


def convolution(pads, start, *, casts=False):
    """A model whose only state is the last two inputs of a Conv."""
    random = np.random.default_rng(0)
    g = support.Graph()
    table = random.standard_normal((VOCABULARY, WIDTH), np.float32)
    dtype = np.float16 if casts else np.float32
    x = g.Transpose(g.Gather(table.astype(dtype), g.input("ids", np.int64, ["batch", "sequence"])), perm=[0, 2, 1])
    window = g.Concat(g.input("past", dtype, ["batch", WIDTH, 2]), x, axis=2)
    widened = g.Cast(window, to=1) if casts else window
    mixed = g.Conv(widened, random.standard_normal((WIDTH, WIDTH, 3), np.float32), pads=pads)
    mixed = g.Slice(mixed, [start], g.Add(g.Shape("ids", start=1), start), [2])
    logits = g.MatMul(g.Transpose(mixed, perm=[0, 2, 1]), table.T)
    return compiler.optimize(g.model(logits, g.Slice(window, [-2], [2**62], [2]))).model


@pytest.mark.parametrize(
    ("pads", "start", "holding"), [([0, 0], 0, "cb"), ([2, 2], 2, "cb"), ([2, 2], 3, "b"), ([2, 2], 1, "b")]
)
def test_only_a_causal_convolution_is_cut(pads, start, holding):
    model = convolution(pads, start)
    assert claims(model).removesuffix("r") == holding
    (prompt,) = prompts_of(33)
    generator = runtime.Generator(model, "cpu", 64)
    tokens, logits = reference(model, prompt, 1)
    assert list(generator.generate(prompt, 1)) == tokens
    np.testing.assert_allclose(generator.driver.last_logits()[0], logits, rtol=1e-4, atol=1e-4)


def test_a_convolution_in_a_wider_type_than_its_state_is_cut():
    assert claims(convolution([0, 0], 0, casts=True)).startswith("cb")


def test_the_report_names_the_node():
    report = runtime.Generator(decoder(EDITS["batch mean"][0]), "cpu").report()
    assert "ReduceMean node 'ReduceMean1'" in report["not_batched"]


def test_attention_that_is_not_causal_is_not_cut():
    assert "not causal" in Interface.read(decoder(causal=0)).independence.chunks.reason


@pytest.mark.parametrize(
    ("stretch", "refill_beyond"), [(longrope, SWITCH), (longrope_by_total, SWITCH), (dynamic_ntk, None)]
)
def test_a_rotary_table_that_changes_with_the_length(stretch, refill_beyond, backend):
    model = decoder(stretch=stretch)
    assert Interface.read(model).independence.switches == ((SWITCH,) if refill_beyond else ())
    generator = runtime.Generator(model, backend, 64)
    for prompts in (prompts_of(17, 17), prompts_of(SWITCH), prompts_of(SWITCH + 1), prompts_of(3, 50)):
        wanted = [reference(model, prompt, 7, refill_beyond) for prompt in prompts]
        assert generator.generate_batch(prompts, 7) == [tokens for tokens, _ in wanted]
        np.testing.assert_allclose(generator.driver.last_logits()[-1], wanted[-1][1], rtol=1e-4, atol=1e-4)
    assert generator.report()["replay"] == (backend != "cpu")
    assert generator.report()["not_chunked"]


def test_a_refill_does_not_change_what_is_sampled():
    plain = runtime.Generator(decoder(), "cpu", 64)
    idle_switch = runtime.Generator(decoder(stretch=lambda g: g.Max(g.Neg(longrope(g)), 1.0)), "cpu", 64)
    prompts = prompts_of(15, 15)
    assert idle_switch.generate_batch(prompts, 12, 1.0, seed=3) == plain.generate_batch(prompts, 12, 1.0, seed=3)


def test_the_facts_are_derived_for_a_file_that_lacks_them():
    model = decoder(stretch=longrope)
    stored = Interface.read(model).independence
    fields = json.loads(model.metadata_props[KEY]) | {"honours_padding": True}
    del fields["independence"], fields["requires"]
    model.metadata_props[KEY] = json.dumps(fields)
    derived = with_independence(model, Interface.read(model))
    assert (derived.independence, derived.honours_padding) == (stored, False)
    (prompt,) = prompts_of(17)
    assert list(runtime.Generator(model, "cpu", 64).generate(prompt, 8)) == reference(model, prompt, 8, SWITCH)[0]


@pytest.mark.parametrize(
    ("name", "holding"),
    [
        (support.LLAMA, "cbr"),
        ("phi3-hf-sdpa", "cbr"),
        ("qwen2-genai-fp32", "cbr"),
        ("gptoss-dynamo-eager-op18", "cbr"),
        ("gdn-qwen35-scan", "cbr"),
        ("dsa-deepseek-v32-mask", "cb"),
        ("trap-prefixlm-dynamo-sdpa-op18", "b"),
    ],
)
def test_what_is_proved_of_an_export(name, holding, exports):
    assert claims(load(exports(name)[1])) == holding


def test_a_causal_attention_may_be_cut_without_being_fused(exports):
    assert claims(compiler.optimize(exports(support.LLAMA)[0], skip=["gqa"]).model) == "cb"
