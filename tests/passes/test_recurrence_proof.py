"""Regions that agree with a delta rule wherever a probe looks: which stay, and which are proved to be one."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import compiler
import runtime
from passes.recurrence import residues
from runtime.ops.accuracy import relative_error
from tests.passes.test_recurrence_fusion import HEADS, SIZE, body_of, step
from tests.support import Graph, on_onnxruntime

NAMES = ("q", "k", "v", "decay", "beta")
LIST = helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))


def with_inputs(state_batch="b"):
    g = Graph()
    for name in NAMES:
        g.input(name, np.float32, ["b", "s", HEADS, SIZE] if name in "qkv" else ["b", "s", HEADS])
    g.input("state", np.float32, [state_batch, HEADS, SIZE, SIZE])
    return g


def size(g, axis):
    return g.Gather(g.Shape("q"), axis)


def loop(g, edit=lambda g, state, t: state, *, count=None, go=None, at=None, extra=False):
    """The last state and the list of outputs. `edit` changes each step's state; `extra` is a clock in floats."""

    def turn(t, going, state, found, clock=None):
        state, output = step(g, state, *(g.Gather(name, at(g, t) if at else t, axis=1) for name in NAMES))
        results = [go(g, t) if go else g.Identity(going), g.Identity(edit(g, state, clock or t))]
        return *results, g.SequenceInsert(found, output), *([g.Add(clock, 1.0)] if extra else [])

    inputs = {"t": 7, "go": 9, "carried": 1, "found": LIST} | ({"clock": 1} if extra else {})
    body = body_of(g, "loop", inputs, turn)
    initial = ["state", g.SequenceEmpty(), *([0.0] if extra else [])]
    return g.Loop(count(g) if count else size(g, 1), np.True_, *initial, outputs=len(initial), body=body)[:2]


def stack(g, state, found):
    return state, g.ConcatFromSequence(found, axis=1, new_axis=1)


def looped(*args, **options):
    g = with_inputs()
    return g.model(*stack(g, *loop(g, *args, **options)))


def scanned(edit):
    g = with_inputs()

    def turn(*inputs):
        state, output = step(g, *inputs)
        return edit(g, state), output

    body = body_of(g, "scan", {f"one_{name}": 1 for name in ("state", *NAMES)}, turn)
    axes = {"scan_input_axes": [1] * 5, "scan_output_axes": [1]}
    return g.model(*g.Scan("state", *NAMES, outputs=2, body=body, num_scan_inputs=5, **axes))


def feeds_for(model, batch=2, length=5):
    random = np.random.default_rng(0)
    feeds = {}
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        shape = [dim.dim_value or (length if dim.dim_param == "s" else batch) for dim in dims]
        feeds[value.name] = random.uniform(-0.5, 0 if value.name == "decay" else 0.5, shape).astype(np.float32)
    return feeds


def optimize(model, feeds=None, stage="recurrence"):
    """The stage's record, once the results are seen to be the original's."""
    result = compiler.optimize(model)
    feeds = feeds or feeds_for(model)
    pairs = zip(on_onnxruntime(ir.to_proto(result.model), feeds), on_onnxruntime(model, feeds), strict=True)
    assert max(relative_error(actual, wanted) for actual, wanted in pairs) < 1e-5
    (entry,) = (entry for entry in result.log if entry["pass"] == stage)
    return entry


def assert_missed(entry, words):
    assert entry["status"] == "missed"
    assert words in entry["reason"]


def test_a_clipped_state_stays_clipped():
    model = scanned(lambda g, state: g.Clip(state, -20.0, 20.0))
    feeds = feeds_for(model)
    feeds["v"][:, 2] *= 3000
    assert_missed(optimize(model, feeds), "Clip node")


def halved_if(g, condition, state):
    return g.Where(condition, g.Mul(state, 0.5), state)


IMPOSTORS = {
    "soft clip": (lambda g, s: g.Mul(g.Tanh(g.Div(s, 2000.0)), 2000.0), "Tanh node"),
    "floor": (lambda g, s: g.Max(s, -1e4), "Max node"),
    "visible clip": (lambda g, s: g.Clip(s, -0.1, 0.1), "Clip node"),
    "choice on data": (lambda g, s: halved_if(g, g.Greater(s, 50.0), s), "Greater node"),
    "rounding": (lambda g, s: g.Cast(g.Cast(s, to=10), to=1), "rounds to float16"),
    "cube": (lambda g, s: g.Add(s, g.Mul(g.Mul(g.Mul(s, s), s), 1e-12)), "is not the rule's"),
    "bias": (lambda g, s: g.Add(s, 1e-9), "is not the rule's"),
    "leak": (lambda g, s: g.Mul(s, 1 - 2.0**-23), "is not the rule's"),
    "large batches": (lambda g, s: halved_if(g, g.Greater(size(g, 0), 5), s), "Greater node"),
    "long inputs": (lambda g, s: g.Mul(s, g.Cast(g.Add(g.Div(size(g, 1), 900), 1), to=1)), "Cast node"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_an_impostor_stays(name):
    edit, words = IMPOSTORS[name]
    assert_missed(optimize(scanned(edit)), words)


TABLE = np.where(np.arange(1000) == 700, 0.5, 1).astype(np.float32)
LATE = {
    "step 700": ({"edit": lambda g, s, t: halved_if(g, g.Equal(t, 700), s)}, "Equal node"),
    "table": ({"edit": lambda g, s, t: g.Mul(s, g.Gather(TABLE, t))}, "Gather node"),
    "stuck": ({"at": lambda g, t: g.Min(t, 600)}, "Gather node"),
    "capped": ({"count": lambda g: g.Min(size(g, 1), 500)}, "Loop node"),
    "stops early": ({"go": lambda g, t: g.Less(t, 500)}, "Loop node"),
    "clock": ({"edit": lambda g, s, t: halved_if(g, g.Equal(t, 700.0), s), "extra": True}, "besides the state"),
}


@pytest.mark.parametrize("name", LATE)
def test_a_loop_that_differs_late_stays(name):
    options, words = LATE[name]
    model = looped(**options)
    assert_missed(optimize(model, feeds_for(model, length=702)), words)


IDLE = {
    "endless clip": lambda g, s, t: g.Clip(s, -np.inf, np.inf),
    "no step is negative": lambda g, s, t: halved_if(g, g.Less(t, 0), s),
    "widening": lambda g, s, t: g.Cast(g.Cast(s, to=11), to=1),
    "there and back": lambda g, s, t: g.Div(g.Neg(g.Mul(s, -3.0)), 3.0),
}


@pytest.mark.parametrize("name", IDLE)
def test_an_idle_op_is_no_obstacle(name):
    entry = optimize(looped(IDLE[name]))
    assert entry["status"] == "fused", entry["reason"]
    assert "every length" in entry["proved"][2]


def branched(condition, *, one_if=True, edit=lambda g, state: state, joined_outside=False, state_batch="b"):
    """One step in one branch, and a loop in the other."""
    g = with_inputs(state_batch)

    def single():
        state, output = step(g, "state", *(g.Squeeze(name, [1]) for name in NAMES))
        return edit(g, state), g.SequenceConstruct(output) if joined_outside else g.Unsqueeze(output, [1])

    one = body_of(g, "a", {}, single)
    many = body_of(g, "bb", {}, lambda: loop(g) if joined_outside else stack(g, *loop(g)))
    branches = {"then_branch": one, "else_branch": many} if one_if else {"then_branch": many, "else_branch": one}
    results = g.If(condition(g, size(g, 1)), outputs=2, **branches)
    return g, stack(g, *results) if joined_outside else results


BRANCHED = {
    "not one": {"condition": lambda g, s: g.Not(g.Equal(1, s)), "one_if": False},
    "below two": {"condition": lambda g, s: g.Less(s, 2), "joined_outside": True},
    "another batch name": {"condition": lambda g, s: g.Greater(s, 1), "one_if": False, "state_batch": "rows"},
}


@pytest.mark.parametrize("name", BRANCHED)
def test_an_if_on_the_length_and_the_attention_after_it_fuse(name):
    g, (state, output) = branched(**BRANCHED[name])
    x = g.Transpose(output, perm=[0, 2, 1, 3])
    scores = g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2]))
    positions = g.Range(0, g.Gather(g.Shape(x), 2), 1)
    hidden = g.Greater(g.Unsqueeze(positions, [0]), g.Unsqueeze(positions, [1]))
    model = g.model(state, g.MatMul(g.Softmax(g.Where(hidden, -np.inf, scores)), x))
    entry = optimize(model, feeds_for(model, length=1))
    assert entry["status"] == "fused", entry["reason"]
    assert "both branches" in entry["proved"][-1]
    assert optimize(model, stage="attention")["status"] == "fused"


def test_both_branches_are_proved():
    g, results = branched(lambda g, s: g.Equal(s, 1), edit=lambda g, state: g.Min(state, 20.0))
    assert_missed(optimize(g.model(*results)), "Min node")


def test_a_branch_for_long_inputs_is_proved_too():
    g = with_inputs()

    def leaking():
        state, output = stack(g, *loop(g))
        return g.Mul(state, 0.5), output

    branches = {
        "then_branch": body_of(g, "a", {}, leaking),
        "else_branch": body_of(g, "bb", {}, lambda: stack(g, *loop(g))),
    }
    model = g.model(*g.If(g.Greater(size(g, 1), 900), outputs=2, **branches))
    assert_missed(optimize(model), "on the then branch")


def test_a_while_loop_fuses():
    g = with_inputs()
    length = size(g, 1)

    def turn(_t, _go, state, index):
        state, output = step(g, state, *(g.Gather(name, index, axis=1) for name in NAMES))
        following = g.Add(index, 1)
        return g.Less(following, length), state, following, output

    body = body_of(g, "loop", {"t": 7, "go": 9, "carried": 1, "index": 7}, turn)
    state, _, outputs = g.Loop(None, g.Less(0, length), "state", 0, outputs=3, body=body)
    assert optimize(g.model(state, outputs))["status"] == "fused"


def test_a_scripted_range_that_concatenates_its_outputs_fuses():
    g = with_inputs()

    def turn(t, go, state, found):
        state, output = step(g, state, *(g.Gather(name, t, axis=1) for name in NAMES))
        return g.Identity(go), state, g.Concat(found, g.Unsqueeze(output, [1]), axis=1)

    body = body_of(g, "loop", {"t": 7, "go": 9, "carried": 1, "found": 1}, turn)
    count = g.Cast(g.Ceil(g.Div(g.Cast(size(g, 1), to=1), 1.0)), to=7)
    results = g.Loop(count, np.True_, "state", g.Slice("v", [0], [0], [1]), outputs=2, body=body)
    assert optimize(g.model(*results))["status"] == "fused"


@pytest.mark.parametrize(("last_row", "status"), [(None, "fused"), (4, "missed")])
def test_a_scatter_must_treat_all_requests_alike(last_row, status):
    def rewritten(g, state):
        rows = g.Range(0, size(g, 0), 1)
        rows = g.Reshape(rows if last_row is None else g.Min(rows, last_row), [-1, 1, 1])
        shape = g.Concat(g.Unsqueeze(size(g, 0), [0]), [HEADS, 1], axis=0)
        indices = g.Concat(g.Expand(rows, shape), g.Expand([[0], [2], [1]], shape), axis=2)
        return g.ScatterND(state, indices, g.Gather(state, [0, 2, 1], axis=1))

    assert optimize(scanned(rewritten))["status"] == status


def test_a_loop_over_padded_chunks_fuses():
    g = with_inputs()
    chunks = g.Div(g.Add(size(g, 1), 1), 2)
    missing = g.Unsqueeze(g.Sub(g.Mul(chunks, 2), size(g, 1)), [0])
    padded = [g.Pad(name, g.Concat([0], missing, axis=0), None, [1]) for name in NAMES]

    def turn(t, go, state, found):
        for offset in (0, 1):
            at = g.Add(g.Mul(t, 2), offset)
            state, output = step(g, state, *(g.Gather(each, at, axis=1) for each in padded))
            found = g.SequenceInsert(found, output)
        return g.Identity(go), state, found

    body = body_of(g, "loop", {"t": 7, "go": 9, "carried": 1, "found": LIST}, turn)
    state, outputs = stack(g, *g.Loop(chunks, np.True_, "state", g.SequenceEmpty(), outputs=2, body=body))
    entry = optimize(g.model(state, g.Slice(outputs, [0], g.Unsqueeze(size(g, 1), [0]), [1])))
    assert entry["status"] == "fused", entry["reason"]


def linear_attention(outputs=2, **attributes):
    g = Graph(29)
    for name, width in {"q": 2 * 8, "k": 2 * 8, "v": 6 * 4, "decay": 6, "beta": 6}.items():
        g.input(name, np.float32, ["b", "s", width])
    g.input("state", np.float32, ["b", 6, 8, 4])
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 6} | attributes
    return g.model(*g.LinearAttention("q", "k", "v", "state", "decay", "beta", outputs=outputs, **heads))


def test_linear_attention_with_value_heads(tmp_path):
    model = linear_attention()
    result = compiler.optimize(model)
    (entry,) = (entry for entry in result.log if entry["pass"] == "recurrence")
    assert (entry["status"], entry["facts"]["heads"], entry["facts"]["key_heads"]) == ("fused", 6, 2)
    result.save(tmp_path / "model.onnx")
    feeds = feeds_for(model)
    actual = runtime.InferenceSession(tmp_path / "model.onnx", "cpu").run(None, feeds)
    for found, wanted in zip(actual, ReferenceEvaluator(model).run(None, feeds), strict=True):
        assert relative_error(found, wanted) < 1e-5


def test_linear_attention_that_gives_every_state_stays():
    (entry,) = (entry for entry in compiler.optimize(linear_attention(3)).log if entry["pass"] == "recurrence")
    assert_missed(entry, "after each token")


def test_linear_attention_with_heads_that_do_not_divide_is_refused():
    with pytest.raises(ValueError, match="head counts"):
        compiler.optimize(linear_attention(v_num_heads=3))


def convolved(start=lambda g: [1], **attributes):
    """A convolution with a state of four columns and a kernel of four, beside a delta rule."""
    g = with_inputs()
    joined = g.Concat(g.input("past", np.float32, ["b", 6, 4]), g.input("x", np.float32, ["b", 6, "s"]), axis=2)
    weight = np.random.default_rng(0).normal(size=(6, 1, 4)).astype(np.float32)
    first = g.Identity(start(g))
    end = g.Add(first, g.Unsqueeze(size(g, 1), [0]))
    kept = g.Slice(g.Conv(joined, weight, group=6, **attributes), first, end, [2])
    return g.model(*stack(g, *loop(g)), kept)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, "fused"),
        ({"pads": [3, 3], "start": lambda g: [4]}, "fused"),
        ({"pads": [3, 3]}, "missed"),
        ({"start": lambda g: g.Sub([1], g.Min(g.Div(size(g, 1), 900), [1]))}, "missed"),
    ],
)
def test_which_positions_a_convolution_keeps(options, status):
    model = convolved(**options)
    assert optimize(model, feeds_for(model, length=901), stage="convolutions")["status"] == status


@pytest.mark.parametrize(("working_type", "fused"), [(11, 1), (10, 0)])
def test_a_gated_norm_that_rounds_stays(working_type, fused):
    g = with_inputs()
    g.opset = 23
    state, output = stack(g, *loop(g))
    normed = g.Cast(g.RMSNormalization(output, np.ones(SIZE, np.float32)), to=working_type)
    gate = g.Sigmoid(g.Cast(g.input("gate", np.float32, ["b", "s", HEADS, SIZE]), to=working_type))
    log = compiler.optimize(g.model(state, g.Cast(g.Mul(normed, gate), to=1))).log
    assert log[-1]["after"].get("GatedRMSNorm", 0) == fused


def test_residues_follow_the_arithmetic_of_fractions():
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 5, 5)) / 64
    product = residues.contract(np.matmul, residues.of_floats(a), residues.of_floats(b))
    assert np.array_equal(product, residues.of_floats(a @ b))
    assert np.array_equal(residues.exp(64 * a) * residues.exp(64 * b) % residues.PRIME, residues.exp(64 * (a + b)))
