"""Bound outputs that are fed back: they are updated in place, and no value that the caller holds ever changes."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import runtime
from runtime.backends.devices import open_device
from runtime.execution.resident_state import StateView
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from tests.support import LLAMA, Graph, on_onnxruntime


def run_bound(session, feeds):
    """The outputs by name, on the session's device."""
    binding = session.io_binding()
    for name, feed in feeds.items():
        (binding.bind_cpu_input if isinstance(feed, np.ndarray) else binding.bind_ortvalue_input)(name, feed)
    names = [each.name for each in session.get_outputs()]
    for name in names:
        binding.bind_output(name, session.report()["backend"])
    session.run_with_iobinding(binding)
    return dict(zip(names, binding.get_outputs(), strict=True))


class Decoder:
    """Takes each step on a device with bound state, and on the host with arrays."""

    def __init__(self, path, described, gpu):
        self.session = runtime.InferenceSession(path, gpu, strict=True)
        self.host = runtime.InferenceSession(path, "cpu")
        self.model = load(described)
        self.interface = Interface.read(self.model)
        self.steps = []

    def step(self, before, tokens, padding=0):
        """`before` is what an earlier step returned, or None."""
        tokens = np.array(tokens)
        mask, ours, theirs = before or (np.ones((len(tokens), 0), bool), {}, {})
        mask = np.concatenate([mask, np.ones(tokens.shape, bool)], axis=1)
        mask[0, :padding] = False

        def feeds(outputs):
            state = {name: outputs[output] for name, output in self.interface.state.items() if outputs}
            return step_feeds(self.model, self.interface, tokens, mask, state)

        ours = run_bound(self.session, feeds(ours))
        self.steps.append((mask, ours, dict(zip(ours, self.host.run(None, feeds(theirs)), strict=True))))
        return self.steps[-1]

    def check_every_step(self):
        for _, ours, theirs in self.steps:
            for name, value in ours.items():
                assert value.shape() == list(theirs[name].shape)
                assert relative_error(value.numpy(), theirs[name]) < 2e-5, name


@pytest.fixture
def copies(gpu, monkeypatch):
    """The bytes of each copy within the device."""
    kind = type(open_device(gpu))
    seen = []
    copy = kind.copy
    copy_rows = kind.copy_rows
    monkeypatch.setattr(kind, "copy", lambda *given: (seen.append(given[-1]), copy(*given)))
    monkeypatch.setattr(
        kind, "copy_rows", lambda *given, **size: (seen.append(size["width"]), copy_rows(*given, **size))
    )
    return seen


@pytest.mark.parametrize(
    ("name", "is_fused"), [(LLAMA, True), (LLAMA, False), ("qwen2-genai-fp32", True), ("gdn-qwen35-scan", True)]
)
def test_every_value_stays_as_it_was_returned(name, is_fused, exports, gpu):
    original, optimized = exports(name)
    decoder = Decoder(optimized if is_fused else original, optimized, gpu)
    first = decoder.step(None, [[5, 9, 77, 3]])
    second = decoder.step(first, [[8]])
    third = decoder.step(second, [[21]])
    assert all(isinstance(third[1][output].contents, StateView) for output in decoder.interface.state.values())
    fork = decoder.step(second, [[99]])
    decoder.step(third, [[1]])
    decoder.step(decoder.step(fork, [[2]]), [[3]])
    decoder.check_every_step()


def test_a_decode_step_moves_no_state_and_plans_nothing(exports, gpu, copies):
    decoder = Decoder(exports(LLAMA)[1], exports(LLAMA)[1], gpu)
    step = decoder.step(decoder.step(None, [[0, 0, 7], [4, 5, 6]], padding=2), [[1], [2]])
    copies.clear()
    for token in range(20):
        step = decoder.step(step, [[token], [token + 1]])
    assert copies == [step[1]["logits"].tensor_size_in_bytes()] * 20
    assert len(decoder.session.executor.executables) == 2
    assert decoder.session.report()["memory"]["state"] > 0
    decoder.check_every_step()


def test_a_refused_token_leaves_the_state_as_it_was(exports, gpu):
    decoder = Decoder(exports(LLAMA)[1], exports(LLAMA)[1], gpu)
    step = decoder.step(decoder.step(decoder.step(None, [[4, 5, 6]]), [[1]]), [[2]])
    with pytest.raises(runtime.FeedError, match="out of range"):
        decoder.step(step, [[1000]])
    decoder.step(step, [[3]])
    decoder.check_every_step()


def growing():
    """Also gives the past itself, and what it sums to."""
    g = Graph()
    past = g.input("past", np.float32, [2, "past", 3])
    present = g.Concat(past, g.input("x", np.float32, [2, "new", 3]), axis=1)
    return g.model(present, g.Identity(past), g.ReduceSum(present, [1]))


def test_state_outgrows_its_room(gpu):
    session = runtime.InferenceSession(growing(), gpu, strict=True)
    rng = np.random.default_rng(0)
    whole = past = np.zeros((2, 0, 3), np.float32)
    kept = []
    for count in (1, 1, 1, 300, 209, 1, 1, 600, 1):
        x = rng.integers(0, 9, (2, count, 3)).astype(np.float32)
        past, same, total = run_bound(session, {"past": past, "x": x}).values()
        kept += [(same, whole)]
        whole = np.concatenate([whole, x], axis=1)
        kept += [(past, whole), (total, whole.sum(1, keepdims=True))]
    for value, wanted in kept:
        np.testing.assert_array_equal(value.numpy(), wanted)


def test_an_input_that_stays_the_same_is_copied_once(gpu, copies):
    session = runtime.InferenceSession(growing(), gpu)
    past = np.zeros((2, 2, 3), np.float32)
    x = runtime.OrtValue.ortvalue_from_numpy(np.ones((2, 5, 3), np.float32), gpu)
    for step in range(6):
        if step == 2:
            copies.clear()
        if step == 4:
            x.update_inplace(np.full((2, 5, 3), 7, np.float32))
        past = next(iter(run_bound(session, {"past": past, "x": x}).values()))
    assert copies.count(x.tensor_size_in_bytes()) == 1
    assert past.numpy()[1, :, 2].tolist() == [0] * 2 + [1] * 20 + [7] * 10


def test_state_takes_less_room_under_a_budget(gpu):
    session = runtime.InferenceSession(growing(), gpu, memory_budget=12_000)
    past = x = np.ones((2, 4, 3), np.float32)
    for _ in range(5):
        past = next(iter(run_bound(session, {"past": past, "x": x}).values()))
        assert session.report()["device_bytes"] <= 12_000
    assert isinstance(past.contents, StateView)
    np.testing.assert_array_equal(past.numpy(), np.ones((2, 24, 3)))


def swapping():
    """Each state's next value reads the other's old one."""
    g = Graph()
    a = g.input("a", np.float32, ["n"])
    b = g.input("b", np.float32, ["n"])
    return g.model(g.Add(a, b), g.Identity(a), g.Identity(b))


def test_state_that_is_overwritten(gpu):
    session = runtime.InferenceSession(swapping(), gpu, strict=True)
    a = b = np.ones(5, np.float32)
    kept = []
    for _ in range(6):
        a, b, old_b = run_bound(session, {"a": a, "b": b}).values()
        kept.append((a, b, old_b))
    numbers = [1, 1, 2, 3, 5, 8, 13, 21]
    assert [[value.numpy()[4] for value in step] for step in kept] == [numbers[n : n + 3][::-1] for n in range(6)]
    a.update_inplace(np.zeros(5, np.float32))
    assert [value.numpy()[0] for value in run_bound(session, {"a": a, "b": b}).values()] == [13, 0, 13]


def test_one_value_as_input_and_output_is_not_copied(gpu, copies):
    g = Graph()
    model = g.model(g.Add(g.input("x", np.float32, [4]), 1.0))
    session = runtime.InferenceSession(model, gpu)
    value = runtime.OrtValue.ortvalue_from_shape_and_type([4], np.float32, gpu)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output(model.graph.output[0].name, value)
    for count in range(6):
        if count == 2:
            copies.clear()
        session.run_with_iobinding(binding)
    assert not copies
    assert value.numpy().tolist() == [6] * 4


def merged():
    """As optimum merges two decoders."""
    g = Graph()
    x = g.input("x", np.float32, [2, "new", 3])
    past = g.input("past", np.float32, [2, "past", 3])
    weight = g.Identity(np.arange(9, dtype=np.float32).reshape(3, 3))

    def branch(name, *before):
        nodes = [
            helper.make_node("MatMul", [x, weight], [f"{name}/new"]),
            helper.make_node("Concat", [*before, f"{name}/new"], [f"{name}/present"], axis=1),
            helper.make_node("ReduceSum", [f"{name}/present"], [f"{name}/sum"]),
        ]
        outputs = [helper.make_empty_tensor_value_info(f"{name}/{each}") for each in ("sum", "present")]
        return helper.make_graph(nodes, name, [], outputs)

    use = g.input("use_cache_branch", bool, [1])
    return g.model(*g.If(use, then_branch=branch("later", past), else_branch=branch("first"), outputs=2))


def test_a_merged_decoder_runs_each_branch_as_one_plan(gpu, copies):
    model = merged()
    session = runtime.InferenceSession(model, gpu, strict=True)
    ours = theirs = np.zeros((2, 1, 3), np.float32)
    for index in range(8):
        copies.clear()
        feeds = {
            "x": np.full((2, 1 if index else 3, 3), index + 1, np.float32),
            "use_cache_branch": np.array([index > 0]),
        }
        total, ours = run_bound(session, feeds | {"past": ours}).values()
        assert index < 2 or copies == [4]
        wanted, theirs = on_onnxruntime(model, feeds | {"past": theirs})
        np.testing.assert_array_equal(total.numpy(), wanted)
        np.testing.assert_array_equal(ours.numpy(), theirs)
    assert len(session.executor.executables) == 2
    with pytest.raises(runtime.FeedError, match="use_cache_branch"):
        session.run(None, feeds | {"past": theirs, "use_cache_branch": np.array([True, False])})


def test_both_branches_share_a_weight(gpu):
    g = Graph()
    x = g.input("x", np.float32, [1, 256])
    weight = np.eye(256, dtype=np.float32)
    g.weights.append(numpy_helper.from_array(weight, "weight"))
    branches = {
        name: helper.make_graph(
            [helper.make_node("MatMul", [x, "weight"], [name])], name, [], [helper.make_empty_tensor_value_info(name)]
        )
        for name in ("then_branch", "else_branch")
    }
    session = runtime.InferenceSession(g.model(g.If(g.input("choice", bool, []), **branches)), gpu)
    for choice in (True, False):
        np.testing.assert_array_equal(session.run(None, {"x": weight[:1], "choice": np.array(choice)})[0], weight[:1])
    assert session.report()["memory"]["weights"] == weight.nbytes


def test_a_value_serves_other_sessions(gpu):
    first, second, on_host = (runtime.InferenceSession(growing(), backend) for backend in (gpu, gpu, "cpu"))
    x = np.ones((2, 2, 3), np.float32)
    past = x
    for session in (first, first, first, second, second, first, on_host, first):
        past = next(iter(run_bound(session, {"past": past, "x": x}).values()))
    np.testing.assert_array_equal(first.run(None, {"past": past, "x": x})[0], np.ones((2, 20, 3)))
