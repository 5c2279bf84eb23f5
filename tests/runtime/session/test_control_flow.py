"""Scan, Loop, If and sequences on the GPU backends, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import runtime
from runtime.backends.devices import open_device
from runtime.ops.accuracy import relative_error
from runtime.ops.routing import Target
from tests.conftest import need
from tests.null_device import NullDevice
from tests.support import LLAMA, Graph, on_onnxruntime

FLOAT = onnx.TensorProto.FLOAT
TRUE = np.array(True)


class Body(Graph):
    """A subgraph. Its names are its own, so it can read those of the graphs around it."""

    serials = itertools.count()

    def __init__(self):
        super().__init__()
        self.prefix = f"b{next(self.serials)}_"

    def takes(self, *dtypes):
        return [self.input(f"{self.prefix}in{len(self.inputs)}", dtype, None) for dtype in dtypes]

    def loops(self, *dtypes):
        counter, condition = self.input(f"{self.prefix}i", np.int64, []), self.input(f"{self.prefix}go", np.bool_, [])
        return [counter, condition, *self.takes(*dtypes)]

    def takes_sequence(self):
        self.inputs.append(helper.make_tensor_sequence_value_info(f"{self.prefix}items", FLOAT, None))
        return self.inputs[-1].name

    def _name(self, operand):
        """Numbers become Constant nodes, as exporters write them in bodies. Arrays become initializers."""
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        if not isinstance(operand, np.ndarray):
            return self.Constant(value=numpy_helper.from_array(array))
        self.weights.append(numpy_helper.from_array(array, f"{self.prefix}w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            inputs = [self._name(operand) for operand in operands]
            name = f"{self.prefix}{op_type}{len(self.nodes)}"
            names = [f"{name}_{slot}" for slot in range(outputs)]
            self.nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def gives(self, *outputs, shapes=()):
        """`shapes` declares the last outputs, as float32, where onnxruntime cannot do without."""
        graph = self.model(*map(self.Identity, outputs)).graph
        for output, shape in zip(reversed(graph.output), reversed(shapes), strict=False):
            output.type.CopyFrom(helper.make_tensor_type_proto(FLOAT, shape))
        return graph


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_same(results, expected, tolerance=3e-6):
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(result, wanted, tolerance)
            continue
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f" and wanted.any():
            assert relative_error(result, wanted) < tolerance
        else:
            assert np.array_equal(result, wanted)


def check(model, backend, *feeds):
    session = runtime.InferenceSession(model, backend, strict=True)
    for each in feeds:
        assert_same(session.run(None, each), on_onnxruntime(model, each))
        assert session.report()["host_nodes"] == []
    return session


@pytest.fixture
def calls(gpu, monkeypatch):
    """The arguments of each call that loads a plan, or that moves data between the host and the device."""
    kind, seen = type(open_device(gpu)), {"load": [], "read": [], "write": [], "upload": []}

    def watch(name, method):
        def watched(device, *arguments, **options):
            seen[name].append(arguments)
            return method(device, *arguments, **options)

        monkeypatch.setattr(kind, name, watched)

    for name in seen:
        watch(name, getattr(kind, name))
    return seen


def recurrence(dtype=np.float32, shape=("n", "batch", 3), **attributes):
    g, b = Graph(), Body()
    state, x, y = b.takes(dtype, dtype, dtype)
    state = b.Add(b.Mul(state, np.array(0.5, dtype)), b.Mul(x, y))
    inputs = g.input("h", dtype, ["batch", 3]), g.input("x", dtype, shape), g.input("y", dtype, ["m", "batch", 3])
    body = b.gives(state, b.Neg(state), x)
    return g.model(*g.Scan(*inputs, body=body, num_scan_inputs=2, outputs=3, **attributes))


def recurrence_feeds(length, batch=2, dtype=np.float32):
    x = normal(length, batch, 3, dtype=dtype)
    return {"h": normal(batch, 3, dtype=dtype), "x": x, "y": np.cos(x)}


def test_scan(gpu):
    check(recurrence(), gpu, *(recurrence_feeds(length, batch) for length, batch in ((5, 2), (1, 1), (9, 3), (5, 2))))


@pytest.mark.parametrize(("axes", "directions"), [([1, -1], [0, 1]), ([0, 2], [1, 0])])
def test_scan_axes_and_directions(axes, directions, gpu):
    layout = {"scan_input_directions": directions, "scan_output_axes": axes, "scan_output_directions": directions[::-1]}
    feeds = recurrence_feeds(5)
    model = recurrence(shape=("batch", 3, "n"), scan_input_axes=[-1, 0], **layout)
    check(model, gpu, feeds | {"x": feeds["x"].transpose(1, 2, 0).copy()})


def test_scan_of_rows_that_are_not_whole_words(gpu):
    model, feeds = recurrence(np.float16), recurrence_feeds(5, 1, np.float16)
    assert_same(runtime.InferenceSession(model, gpu, strict=True).run(None, feeds), on_onnxruntime(model, feeds), 1e-3)


def test_scan_of_nothing(gpu):
    """onnxruntime refuses this, so the expectation is the specification's."""
    feeds = recurrence_feeds(0)
    results = runtime.InferenceSession(recurrence(scan_output_axes=[0, 1]), gpu, strict=True).run(None, feeds)
    assert_same(results, [feeds["h"], np.empty((0, 2, 3), np.float32), np.empty((2, 0, 3), np.float32)])


def test_one_plan_serves_every_iteration_and_tensors_stay_on_the_device(gpu, calls):
    session = check(recurrence(), gpu, recurrence_feeds(20))
    assert (len(calls["load"]), len(calls["read"])) == (1, 3)
    launches = session.report()["launches"]
    assert launches == 20 * len(calls["load"][0][0]) > 0
    calls["write"].clear()
    session.run(None, recurrence_feeds(20))
    assert sum(array.dtype == np.float32 for _, array in calls["write"]) == 3
    session.run(None, recurrence_feeds(30))
    assert len(calls["load"]) == 1
    assert session.report()["launches"] == launches // 20 * 30


def test_a_feed_that_is_changed_in_place_is_read_again(gpu):
    model, feeds = recurrence(), recurrence_feeds(4)
    session = check(model, gpu, feeds)
    held = session.report()["device_bytes"]
    for _ in range(3):
        feeds["x"] += 1
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert session.report()["device_bytes"] == held > 0


def test_dlpack_stays_on_the_card():
    need("cuda")
    import cupy

    model, feeds = recurrence(), recurrence_feeds(4)
    results = runtime.InferenceSession(model, "cuda").run(None, {name: cupy.asarray(a) for name, a in feeds.items()})
    assert_same([result.get() for result in results], on_onnxruntime(model, feeds))


def indexing_loop():
    """Reads row `i` of an outer value in two ways, and multiplies by a weight that the main graph uses too."""
    g, b = Graph(), Body()
    weight = g.Transpose(normal(8, 8) / 4)
    x = g.MatMul(g.input("x", np.float32, ["n", 2, 8]), weight)
    i, go, state = b.loops(np.float32)
    row = b.Slice(x, b.Unsqueeze(i, [0]), b.Unsqueeze(b.Add(i, 1), [0]), [0])
    state = b.Tanh(b.Add(b.MatMul(state, weight), b.Mul(b.Gather(x, i), b.Squeeze(row, [0]))))
    body = b.gives(go, state, i, b.Mul(state, b.Cast(i, to=FLOAT)), shapes=[(2, 8)])
    state, numbers, rows = g.Loop(g.input("trips", np.int64, []), TRUE, normal(2, 8), body=body, outputs=3)
    return g.model(g.Neg(state), rows, numbers)


def test_loop_with_the_iteration_number_as_an_index(gpu, calls):
    session = check(indexing_loop(), gpu, {"x": normal(12, 2, 8), "trips": np.array(12)})
    assert (len(calls["load"]), len(calls["read"]), len(calls["upload"])) == (3, 3, 1)
    with pytest.raises(ValueError, match=r"Gather.*outside"):
        session.run(None, {"x": normal(3, 2, 8), "trips": np.array(4)})


@pytest.mark.parametrize("trips", [0, -1, 1])
def test_loop_that_hardly_runs(trips, gpu):
    check(indexing_loop(), gpu, {"x": normal(3, 2, 8), "trips": np.array(trips)})


@pytest.mark.parametrize("trips", [None, 3, 2**63 - 1])
def test_loop_until_a_condition(trips, gpu):
    g, b = Graph(), Body()
    x = g.input("x", np.float32, [3])
    _, _, state = b.loops(np.float32)
    state = b.Mul(state, 2.0)
    body = b.gives(b.Less(b.ReduceSum(state, keepdims=0), 100.0), state, b.Neg(state), shapes=[(3,)])
    model = g.model(*g.Loop(trips, g.Less(g.ReduceSum(x, keepdims=0), 100.0), x, body=body, outputs=2))
    check(model, gpu, *({"x": np.arange(3, dtype=np.float32) * scale} for scale in (1, 20, 50)))


def test_a_carried_value_that_grows(gpu, calls):
    g, b = Graph(), Body()
    x = g.input("x", np.float32, [1, 4])
    _, go, rows = b.loops(np.float32)
    count = b.Cast(b.Shape(rows, end=1), to=FLOAT)
    body = b.gives(go, b.Concat(rows, b.Sin(b.Add(b.ReduceMax(rows, [0]), count)), axis=0))
    check(g.model(g.Loop(60, TRUE, x, body=body)), gpu, {"x": normal(1, 4)})
    assert len(calls["load"]) <= 7  # one for each doubling


def test_a_carried_position(gpu, calls):
    g, b = Graph(), Body()
    x = g.input("x", np.float32, [40])
    _, _, start, total = b.loops(np.int64, np.float32)
    end = b.Add(start, [2])
    body = b.gives(b.Squeeze(b.Less(end, [40])), end, b.Add(total, b.Slice(x, start, end)))
    check(g.model(*g.Loop(None, TRUE, [0], normal(2), body=body, outputs=2)), gpu, {"x": normal(40)})
    assert len(calls["load"]) <= 5


def test_carried_values_that_swap(gpu):
    g, b = Graph(), Body()
    _, go, first, second = b.loops(np.float32, np.float32)
    body = b.gives(go, second, b.Add(first, second))
    check(
        g.model(*g.Loop(7, None, g.input("x", np.float32, [3]), normal(3), body=body, outputs=2)), gpu, {"x": normal(3)}
    )


def test_if(gpu):
    g, then, otherwise = Graph(), Body(), Body()
    x = g.Exp(g.input("x", np.float32, ["n", 4]))
    branches = {
        "then_branch": then.gives(then.MatMul(x, normal(4, 5)), then.Shape(x)),
        "else_branch": otherwise.gives(x, [-1, 2]),
    }
    result, shape = g.If(g.Greater(g.ReduceMean(x, keepdims=0), 5.0), outputs=2, **branches)
    check(g.model(g.Neg(result), g.Reshape(x, shape)), gpu, *({"x": normal(3, 4) + shift} for shift in (4, -4, 5)))


def test_nesting(gpu, calls):
    g, outer, inner, even, odd = Graph(), Body(), Body(), Body(), Body()
    x = g.input("x", np.float32, ["n", 4])
    i, go, total = outer.loops(np.float32)
    state, row = inner.takes(np.float32, np.float32)
    branches = {
        "then_branch": even.gives(even.Add(state, even.Mul(row, even.Gather(x, i)))),
        "else_branch": odd.gives(odd.Sub(odd.Mul(state, 0.5), row)),
    }
    state = inner.If(inner.Equal(inner.Mod(i, 2), 0), **branches)
    body = inner.gives(state, state, shapes=[(4,), (4,)])
    total, steps = outer.Scan(total, x, body=body, num_scan_inputs=1, outputs=2)
    model = g.model(*g.Loop(g.Gather(g.Shape(x), 0), None, normal(4), body=outer.gives(go, total, steps), outputs=2))
    check(model, gpu, {"x": normal(9, 4)})
    assert len(calls["read"]) == 2
    assert len(calls["load"]) <= 9


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (-1, 1), (0, 1)])
def test_a_sequence_that_a_loop_fills(axis, new_axis, gpu, calls):
    g, b = Graph(), Body()
    x = g.input("x", np.float32, ["n", 2, 3])
    (i, go), items = b.loops(), b.takes_sequence()
    body = b.gives(go, b.SequenceInsert(items, b.Abs(b.Gather(x, i))))
    items = g.Loop(g.Gather(g.Shape(x), 0), TRUE, g.SequenceEmpty(), body=body)
    check(g.model(g.Neg(g.ConcatFromSequence(items, axis=axis, new_axis=new_axis))), gpu, {"x": normal(5, 2, 3)})
    assert len(calls["read"]) == 1


def sequence_model():
    g = Graph()
    x, at = g.input("x", np.float32, [2, "n"]), g.input("at", np.int64, [])
    items = g.SequenceConstruct(g.Neg(x), normal(2, 1), g.Slice(x, [0], [0], [1]))
    more = g.SequenceInsert(items, g.Concat(x, x, axis=1), at)
    joined = g.ConcatFromSequence(more, axis=1)
    return g.model(joined, g.SequenceAt(items, at), g.SequenceLength(more), g.SequenceErase(more), items)


def test_sequence_ops(gpu):
    check(sequence_model(), gpu, *({"x": normal(2, 3), "at": np.array(at)} for at in (0, 1, -1, -3)))


def test_bodies_and_joins_compile_for_cuda(nvrtc, monkeypatch):
    card = NullDevice(Target("cuda", 90))
    monkeypatch.setattr("runtime.session.inference_session.open_device", lambda *_: card)
    model = recurrence(np.float16, scan_output_axes=[1, 2])
    runtime.InferenceSession(model, strict=True).run(None, recurrence_feeds(5, 2, np.float16))
    runtime.InferenceSession(indexing_loop(), strict=True).run(None, {"x": normal(3, 2, 8), "trips": np.array(3)})
    assert card.compile()
    assert "join" in [launch.label for plan in card.plans for launch in plan]


def test_a_body_node_without_a_kernel_runs_on_the_host(gpu):
    g, b = Graph(), Body()
    scale = g.Abs(g.input("x", np.float32, [3]))
    _, go, state = b.loops(np.float32)
    body = b.gives(go, b.Add(b.Det(b.Mul(state, scale)), state))
    model, feeds = g.model(g.Loop(3, TRUE, normal(3, 3) / 4, body=body)), {"x": normal(3)}
    session = runtime.InferenceSession(model, gpu)
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert [node["op"] for node in session.report()["host_nodes"]] == ["Det"]
    with pytest.raises(ValueError, match=r"Det.*host"):
        runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)


def uneven_loop():
    g, b = Graph(), Body()
    x = g.input("x", np.float32, [4])
    i, go = b.loops()
    return g.model(g.Loop(3, TRUE, body=b.gives(go, b.Slice(x, [0], b.Unsqueeze(b.Add(i, 1), [0])))))


def branch_on(shape):
    g, then, otherwise = Graph(), Body(), Body()
    return g.model(g.If(g.input("c", np.bool_, shape), then_branch=then.gives(1.0), else_branch=otherwise.gives(2.0)))


@pytest.mark.parametrize(
    ("model", "feeds", "message"),
    [
        (recurrence(), recurrence_feeds(4) | {"y": normal(3, 2, 3)}, r"different lengths: \[4, 3\]"),
        (recurrence(scan_output_axes=[0, 3]), recurrence_feeds(4), "axis 3"),
        (recurrence(scan_input_directions=[1]), recurrence_feeds(4), "Scan node"),
        (uneven_loop(), {"x": normal(4)}, r"cannot join float32\[1\] and float32\[2\]"),
        (branch_on(["n"]), {"c": np.ones(2, np.bool_)}, "one number as its condition"),
        (sequence_model(), {"x": normal(2, 3), "at": np.array(3)}, "position 3 in a sequence of 3"),
    ],
    ids=["lengths", "axis", "directions", "uneven", "condition", "position"],
)
def test_bad_input(model, feeds, message, gpu):
    with pytest.raises(ValueError, match=message):
        runtime.InferenceSession(model, gpu).run(None, feeds)


def test_generator_steps_through_a_model_with_a_loop(gpu, exports, tmp_path):
    model, b = onnx.load(exports(LLAMA)[1]), Body()
    _, go, logits = b.loops(np.float32)
    body = b.gives(go, b.Mul(logits, -1.5))
    (last,) = (node for node in model.graph.node if "logits" in node.output)
    last.output[0] = "unscaled"
    model.graph.initializer.append(numpy_helper.from_array(np.array(3), "trips"))
    model.graph.node.append(helper.make_node("Loop", ["trips", "", "unscaled"], ["logits"], "scale", body=body))
    onnx.save(model, path := tmp_path / "model.onnx")
    generator = runtime.Generator(path, gpu, strict=True)
    assert list(generator.generate([1, 2, 3], 4)) == list(runtime.Generator(path, "cpu").generate([1, 2, 3], 4))
    report = generator.report()
    assert (report["replay"], report["host_nodes"]) == (False, [])
    assert "Loop node 'scale'" in report["fallback"]
