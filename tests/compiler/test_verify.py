"""`verify` finds differences that only some inputs show, such as the release without proofs made."""

import numpy as np
import onnx
import pytest
from onnx import helper

import compiler
import runtime
from compiler.verify import compare
from compiler.verify.routing import excuses
from tests.passes import expert_spellings as experts
from tests.support import LLAMA, Graph

SIZE, VOCABULARY = 8, 200


def attention(condition=None):
    """Causal attention without a cache. `condition` turns the mask into another."""
    g = Graph()
    random = np.random.default_rng(0)
    g.input("ids", np.int64, ["b", "s"])
    g.input("prefix_len", np.int64, [1])
    x = g.Gather(random.standard_normal((VOCABULARY, SIZE), np.float32), "ids")
    q, k, v = (g.Unsqueeze(g.MatMul(x, random.standard_normal((SIZE, SIZE), np.float32) / 3), [1]) for _ in range(3))
    key = g.Range(0, g.Gather(g.Shape("ids"), 1), 1)
    query = g.Unsqueeze(key, [1])
    seen = g.LessOrEqual(key, query)
    if condition:
        seen = condition(g, seen, query, key)
    scores = g.Where(seen, g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), -np.inf)
    mixed = g.Squeeze(g.MatMul(g.Softmax(scores, axis=-1), v), [1])
    return named(g, g.MatMul(mixed, random.standard_normal((SIZE, VOCABULARY), np.float32)))


def named(g, *outputs):
    """The model, with outputs whose names do not depend on the number of nodes."""
    for index, output in enumerate(outputs):
        g.nodes.append(helper.make_node("Identity", [output], [f"out{index}"]))
    model = g.model(*(f"out{index}" for index in range(len(outputs))))
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def prefix(g, seen, _query, key):
    return g.Or(seen, g.Less(key, "prefix_len"))


def chunks(g, seen, query, key):
    return g.And(seen, g.Less(g.Sub(g.Div(query, 64), g.Div(key, 64)), 4))


def one_value(g, seen, _query, _key):
    return g.Or(seen, g.Equal("prefix_len", 70_000))


def one_token(g, seen, _query, _key):
    return g.Or(seen, g.Unsqueeze(g.Equal("ids", 123), [1, 2]))


def late_row(g, seen, _query, _key):
    row = g.Range(0, g.Gather(g.Shape("ids"), 0), 1)
    return g.Or(seen, g.Unsqueeze(g.Equal(row, 6), [1, 2, 3]))


def recurrence(clip=None):
    """A delta rule in a Scan, whose state may be clipped."""
    g = Graph()
    g.input("k", np.float32, ["b", "s", 2, SIZE])
    g.input("q", np.float32, ["b", "s", 2, SIZE])
    g.input("v", np.float32, ["b", "s", 2, SIZE])
    g.input("beta", np.float32, ["b", "s", 2])
    g.input("state", np.float32, ["b", 2, SIZE, SIZE])
    key = g.Unsqueeze("k1", [3])
    delta = g.Mul(g.Sub("v1", g.ReduceSum(g.Mul("s1", key), [2], keepdims=0)), g.Unsqueeze("b1", [2]))
    state = g.Add("s1", g.Mul(key, g.Unsqueeze(delta, [2])))
    output = g.ReduceSum(g.Mul(state, g.Unsqueeze("q1", [3])), [2], keepdims=0)
    state = g.Clip(state, -clip, clip) if clip else g.Identity(state)
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("s1", "k1", "q1", "v1", "b1")
    ]
    body = helper.make_graph(g.nodes, "body", inputs, list(map(helper.make_empty_tensor_value_info, (state, output))))
    g.nodes = [helper.make_node("Identity", ["state"], [f"copy{index}"]) for index in range(len(g.nodes))]
    axes = {"scan_input_axes": [1, 1, 1, 1], "scan_output_axes": [1]}
    return named(g, *g.Scan("state", "k", "q", "v", "beta", outputs=2, body=body, num_scan_inputs=4, **axes))


def verified(original, source_of_optimized, folder):
    onnx.save(original, folder / "a.onnx")
    compiler.optimize(source_of_optimized).save(folder / "a.opt.onnx")
    return compare(folder / "a.onnx", folder / "a.opt.onnx", backend="cpu", inputs=None, tolerance=None)


def failed_steps(outcome):
    return {title for title, errors in outcome.errors.items() if max(errors.values()) > outcome.tolerance}


@pytest.mark.parametrize(
    ("condition", "step"),
    [(prefix, "integers"), (one_value, "integers"), (chunks, "long"), (one_token, "token ids"), (late_row, "batch")],
)
def test_a_mask_that_was_taken_for_causal(condition, step, tmp_path):
    assert step in failed_steps(verified(attention(condition), attention(), tmp_path))
    assert verified(attention(condition), attention(condition), tmp_path).passed


@pytest.mark.parametrize("clip", [20.0, 3000.0])
def test_a_clip_that_was_dropped(clip, tmp_path):
    assert "large values" in failed_steps(verified(recurrence(clip), recurrence(), tmp_path))


@pytest.mark.parametrize("clip", [None, 20.0])
def test_a_right_recurrence_passes(clip, tmp_path):
    outcome = verified(recurrence(clip), recurrence(clip), tmp_path)
    assert outcome.passed and {"decode", "batch", "large values", "long"} <= outcome.errors.keys()


def test_a_length_out_of_reach_is_named(tmp_path):
    model = attention(lambda g, seen, query, key: g.And(seen, g.Less(g.Sub(query, key), 99_999)))
    outcome = verified(model, model, tmp_path)
    assert outcome.passed and any("may change at" in note for note in outcome.notes)


def test_wrong_tokens_from_the_generator(exports, monkeypatch):
    options = {"backend": "cpu", "inputs": None, "tolerance": None}
    assert compare(*exports(LLAMA), **options).errors["generate"] == {"the choice of tokens": 0}
    generate = runtime.Generator.generate

    def forgetful(self, prompt, *arguments, **keywords):
        return generate(self, prompt[-5:], *arguments, **keywords)

    monkeypatch.setattr(runtime.Generator, "generate", forgetful)
    assert failed_steps(compare(*exports(LLAMA), **options)) == {"generate"}


def close_calls(b, g, x):
    """Experts 0 and 1 score alike but for a part in 10^5."""
    weight = b.normal(b.hidden, b.experts)
    weight[:, 1] = weight[:, 0] * b.nudge
    return experts.top(b, g, g.Softmax(g.MatMul(x, weight)))


@pytest.mark.parametrize(("nudge", "passes"), [(1 - 1e-5, True), (0.5, False)])
def test_only_a_close_call_excuses_another_expert(nudge, passes, tmp_path):
    models = []
    for each in (1 + 1e-5, nudge):
        block = experts.Block(experts.gathered, close_calls, experts.swiglu)
        block.nudge = each
        models.append(named(block.g, block.model().graph.output[0].name))
    onnx.save(models[0], tmp_path / "a.onnx")
    compiler.optimize(models[1]).save(tmp_path / "b.onnx")
    outcome = compare(tmp_path / "a.onnx", tmp_path / "b.onnx", backend="cpu", inputs=None, tolerance=None, quick=True)
    assert outcome.passed == passes
    if passes:
        assert 0 < outcome.left_out < outcome.tokens / 2
        assert any(
            f"{outcome.left_out} of {outcome.tokens} tokens are not compared" in line for line in outcome.lines()
        )


def test_close_calls_do_not_excuse_an_error_in_most_tokens():
    wanted = {"y": np.ones((2, 10, 4))}
    close = {20: np.ones(20, bool)}
    few = wanted["y"].copy()
    few[0, 7] = 2
    assert [each.tokens for each in excuses({"y": few}, wanted, close, 0.1, is_causal=True)] == [1, 3]
    assert not list(excuses({"y": 2 * wanted["y"]}, wanted, close, 0.1, is_causal=True))
