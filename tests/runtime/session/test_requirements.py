"""What the compiler assumed of the inputs is checked when the model runs."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import compiler
import runtime
from runtime.errors import FeedError, ModelError
from runtime.graph.interface import KEY, Interface, step_feeds
from runtime.graph.loading import load
from runtime.graph.requirements import Requirement
from tests import support
from tests.support import LLAMA


def llama_feeds(model, batch=2, sequence=5, past=7):
    random = np.random.default_rng(0)
    interface = Interface.read(model)
    state = {name: random.standard_normal((batch, 2, past, 16), np.float32) for name in interface.state}
    tokens = random.integers(0, 128, (batch, sequence))
    return step_feeds(model, interface, tokens, np.ones((batch, past + sequence), bool), state)


def as_released(model):
    fields = json.loads(model.metadata_props[KEY])
    del fields["requires"], fields["independence"]
    model.metadata_props[KEY] = json.dumps(fields)
    return model


@pytest.fixture(params=["current", "released"])
def llama(request, exports):
    model = load(exports(LLAMA)[1])
    return model if request.param == "current" else as_released(model)


def test_positions_are_broadcast_as_in_the_original(llama, exports):
    feeds = llama_feeds(llama)
    feeds["position_ids"] = feeds["position_ids"][:1]
    found = runtime.InferenceSession(llama, "cpu").run(None, feeds)
    for ours, wanted in zip(found, support.on_onnxruntime(exports(LLAMA)[0], feeds), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-5)


def test_onnxruntime_refuses_shared_positions(exports):
    feeds = llama_feeds(load(exports(LLAMA)[1]))
    feeds["position_ids"] = feeds["position_ids"][:1]
    with pytest.raises(Exception, match=r"position_ids value .* is out of range"):
        support.on_onnxruntime(exports(LLAMA)[1], feeds)


def test_shared_positions_on_a_device(gpu, exports):
    feeds = llama_feeds(load(exports(LLAMA)[1]))
    feeds["position_ids"] = feeds["position_ids"][:1]
    (found,) = runtime.InferenceSession(exports(LLAMA)[1], gpu).run(["logits"], feeds)
    np.testing.assert_allclose(found, support.on_onnxruntime(exports(LLAMA)[0], feeds)[0], atol=5e-5)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("position_ids", (3, 5)), ("position_ids", (2, 6)), ("attention_mask", (2, 1)), ("attention_mask", (2, 11))],
)
def test_a_shape_that_breaks_an_assumption_is_named(llama, name, shape):
    feeds = llama_feeds(llama) | {name: np.ones(shape, np.int64)}
    with pytest.raises(FeedError, match=rf"'{name}' has shape \[{shape[0]}, {shape[1]}\]"):
        runtime.InferenceSession(llama, "cpu").run(None, feeds)


def test_a_longer_mask_is_taken(llama, exports):
    feeds = llama_feeds(llama) | {"attention_mask": np.ones((2, 20), np.int64)}
    (found,) = runtime.InferenceSession(llama, "cpu").run(["logits"], feeds)
    np.testing.assert_allclose(found, support.on_onnxruntime(exports(LLAMA)[0], feeds)[0], atol=2e-5)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"sequence": 0}], ids=str)
def test_an_empty_call_is_refused_as_empty(llama, sizes, backend):
    with pytest.raises(FeedError, match=r"'input_ids' has shape .* empty"):
        runtime.InferenceSession(llama, backend).run(None, llama_feeds(llama, **sizes))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"sequence": 0}], ids=str)
def test_an_empty_call_of_an_original(sizes, backend, exports):
    feeds = llama_feeds(load(exports(LLAMA)[1]), **sizes)
    try:
        found = runtime.InferenceSession(exports(LLAMA)[0], backend).run(None, feeds)
    except FeedError as error:
        assert "empty" in str(error)
    else:
        for ours, wanted in zip(found, support.on_onnxruntime(exports(LLAMA)[0], feeds), strict=True):
            np.testing.assert_array_equal(ours, wanted, strict=True)


def sum_of_two(g, x, y):
    return [g.Add(x, y)]


def sum_with_its_shape(g, x, y):
    return [g.Expand(g.Add(x, y), g.Shape(x))]


def apart(g, x, y):
    return [g.Neg(g.Expand(x, g.Shape(x))), g.Neg(y)]


def scaled_by_rows(g, x, y):
    rows = g.Cast(g.Shape(y, end=1), to=1)
    return [g.Add(g.Expand(x, g.Shape(x)), g.Mul(y, rows))]


def two_inputs(build, rows):
    g = support.Graph()
    model = g.model(*build(g, g.input("x", np.float32, ["n", 4]), g.input("y", np.float32, ["n", 4])))
    random = np.random.default_rng(0)
    return model, {name: random.standard_normal((count, 4), np.float32) for name, count in zip("xy", rows, strict=True)}


@pytest.mark.parametrize(
    ("build", "rows"), [(sum_of_two, (1, 3)), (sum_of_two, (0, 0)), (sum_with_its_shape, (3, 1)), (apart, (3, 2))]
)
def test_equal_names_do_not_bind_feeds(build, rows, backend):
    model, feeds = two_inputs(build, rows)
    for source in (model, compiler.optimize(model).model):
        found = runtime.InferenceSession(source, backend).run(None, feeds)
        for ours, wanted in zip(found, support.on_onnxruntime(model, feeds), strict=True):
            np.testing.assert_array_equal(ours, wanted, strict=True)


def test_a_size_that_was_taken_from_another_input_must_be_equal(backend):
    model, feeds = two_inputs(scaled_by_rows, (3, 1))
    (found,) = runtime.InferenceSession(model, backend).run(None, feeds)
    np.testing.assert_allclose(found, support.on_onnxruntime(model, feeds)[0], rtol=1e-6)
    with pytest.raises(FeedError, match=r"'y' has shape \[1, 4\]"):
        runtime.InferenceSession(compiler.optimize(model).model, backend).run(None, feeds)


@pytest.mark.parametrize(
    ("requirement", "good", "bad", "message"),
    [
        (Requirement("binary", "x"), [0, 1, 1], [0, 2, 1], r"'x' holds 2 at \[0, 1\]"),
        (Requirement("count", "x"), [0, 9, 1], [0, 9, -1], r"'x' holds -1 at \[0, 2\]"),
        (Requirement("consecutive", "x"), [4, 5, 6], [4, 5, 7], r"'x' holds 7 at \[0, 2\]"),
        (Requirement("max_length", length=3), [1, 1, 1], [1, 1, 1, 1], r"'x' has shape \[1, 4\]"),
    ],
)
def test_a_premise_is_checked_after_a_second_optimize(requirement, good, bad, message, backend):
    g = support.Graph()
    model = compiler.optimize(g.model(g.Neg(g.input("x", np.int64, [1, "n"])))).model
    replace(Interface.read(model), requires=(requirement,)).store(model)
    model = compiler.optimize(model).model
    assert Interface.read(model).max_context == requirement.length
    session = runtime.InferenceSession(model, backend)
    assert session.run(None, {"x": [good]})[0].tolist() == [[-number for number in good]]
    with pytest.raises(FeedError, match=message):
        session.run(None, {"x": [bad]})


def test_the_premises_of_the_log_are_stored(exports):
    path = exports("llama-dynamo-sdpa-op18-static")[1]
    log = map(json.loads, path.with_suffix(".rewrites.jsonl").read_text().splitlines())
    premises = {Requirement.from_json(each) for entry in log for each in entry.get("requires", ())}
    assert Requirement("count", "past_length") in premises
    assert premises <= set(Interface.read(load(path)).requires)


@pytest.mark.parametrize(
    "damaged",
    [
        {"kind": "odd", "input": "input_ids"},
        {"kind": "binary", "input": "absent"},
        {"kind": "max_length", "length": "3"},
        {"kind": "equal", "size": ["input_ids", 2], "other": 1},
        {"kind": "equal", "size": ["pow", 1, 2], "other": 1},
        {"kind": "broadcast", "size": 1, "other": 1},
        7,
    ],
    ids=str,
)
def test_a_damaged_requirement_is_refused(damaged, exports):
    model = load(exports(LLAMA)[1])
    model.metadata_props[KEY] = json.dumps(json.loads(model.metadata_props[KEY]) | {"requires": [damaged]})
    with pytest.raises(ModelError, match=KEY):
        Interface.read(model)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.bool_])
def test_a_cache_that_holds_no_floats_may_start_empty(dtype):
    g = support.Graph()
    new = g.Cast(g.input("ids", np.int64, ["b", "s"]), to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    present = g.Concat(g.input("past", dtype, ["b", "p"]), new, axis=1)
    model = compiler.optimize(g.model(g.Shape(present), present)).model
    feeds = {"ids": np.ones((1, 3), np.int64), "past": np.ones((1, 0), dtype)}
    assert runtime.InferenceSession(model, "cpu").run(None, feeds)[0].tolist() == [1, 3]


def test_a_broadcast_that_holds_only_in_a_first_call_ties_no_lengths():
    """`past + 1` meets the new tokens, which it need not equal while the cache is empty."""
    g = support.Graph()
    tokens = g.Cast(g.input("ids", np.int64, ["b", "s"]), to=1)
    past = g.input("past", np.float32, ["b", "p"])
    summed = g.Add(tokens, g.Pad(past, [0, 0, 0, 1]))
    model = compiler.optimize(g.model(summed, g.Expand(1.0, g.Shape(past)))).model
    feeds = {"ids": np.array([[1, 2, 3]]), "past": np.ones((1, 0), np.float32)}
    results = runtime.InferenceSession(model, "cpu").run(None, feeds)
    assert [each.tolist() for each in results] == [[[1, 2, 3]], [[]]]
