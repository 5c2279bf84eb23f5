"""`InferenceSession`: plans that are reused, the host as a fallback, and bad feeds."""

import numpy as np
import pytest

import runtime
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from runtime.session.sample_feeds import sample_feeds
from tests.conftest import need
from tests.support import LLAMA, Graph, on_onnxruntime


@pytest.fixture
def llama(exports):
    return exports(LLAMA)[1], sample_feeds(load(exports(LLAMA)[1]))


def test_it_mirrors_onnxruntime(backend, llama):
    path, feeds = llama
    session = runtime.InferenceSession(path.read_bytes(), backend)
    first = session.get_inputs()[0]
    assert (first.name, first.type, first.shape) == ("input_ids", "tensor(int64)", ["batch", "sequence"])
    (value,) = session.run(["present.1.value"], feeds)
    assert relative_error(value, on_onnxruntime(path, feeds)[4]) < 1e-5
    assert session.report().keys() >= {"backend", "launches", "host_nodes", "routes", "device_bytes"}
    assert session.report()["backend"] == backend


def test_one_plan_serves_nearby_lengths(gpu):
    g = Graph()
    session = runtime.InferenceSession(
        g.model(g.Softmax(g.Slice(g.input("x", np.float32, ["n"]), [-40], [2**62]))), gpu
    )
    for length in (33, 64, 39, 50):
        x = np.sin(np.arange(length, dtype=np.float32))
        assert np.allclose(session.run(None, {"x": x})[0], np.exp(x[-40:]) / np.exp(x[-40:]).sum(), atol=1e-6)
    assert len(session.executor.executables) == 1


def test_a_node_without_a_kernel_runs_on_the_host(gpu):
    g = Graph()
    x = g.input("x", np.float32, ["n", 4])
    found = g.Cast(g.NonZero(g.Relu(x)), to=1)
    model = g.model(g.Add(g.ReduceSum(found, [1]), g.Atan(g.Reshape(g.Neg(x), g.Concat([1], g.Shape(x), axis=0)))))
    session = runtime.InferenceSession(model, gpu)
    for seed in range(2):
        feeds = {"x": np.random.default_rng(seed).standard_normal((2, 4), np.float32)}
        assert relative_error(session.run(None, feeds)[0], on_onnxruntime(model, feeds)[0]) < 1e-6
    assert [node["op"] for node in session.report()["host_nodes"]] == ["NonZero", "Atan"]
    with pytest.raises(ValueError, match=r"NonZero.*host"):
        runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)


def test_shapes_that_depend_on_data_stay_on_the_device(gpu):
    g = Graph()
    x, count = g.input("x", np.float32, [9]), g.input("count", np.int64, [1])
    session = runtime.InferenceSession(g.model(g.Neg(g.Slice(g.Abs(x), [0], g.Add(count, [1])))), gpu, strict=True)
    for kept in (2, 5, 2):
        (result,) = session.run(None, {"x": np.arange(9, dtype=np.float32), "count": np.array([kept])})
        assert result.tolist() == [-n for n in range(kept + 1)]


@pytest.mark.parametrize("limits", [{"float16": False}, {"binding_bytes": 16 << 10}], ids=str)
def test_lesser_adapters(limits, webgpu, exports):
    """Without float16 storage; and with weights that take several bindings."""
    half = "float16" in limits
    original, optimized = exports("cohere-dynamo-sdpa-op18-fp16" if half else LLAMA)
    feeds = sample_feeds(load(optimized))
    logits = runtime.InferenceSession(optimized, webgpu, strict=True, adapter_limits=limits).run(None, feeds)[0]
    assert relative_error(logits, on_onnxruntime(original, feeds)[0]) < (5e-3 if half else 1e-5)


def test_dlpack_stays_on_the_card(llama):
    need("cuda")
    import cupy

    path, feeds = llama
    logits = runtime.InferenceSession(path, "cuda").run(None, {name: cupy.asarray(a) for name, a in feeds.items()})[0]
    assert isinstance(logits, cupy.ndarray)
    assert relative_error(logits.get(), on_onnxruntime(path, feeds)[0]) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda feeds: feeds | {"ids": feeds["input_ids"]}, "no input 'ids'"),
        (lambda feeds: {k: v for k, v in feeds.items() if k != "position_ids"}, "not fed: position_ids"),
        (
            lambda feeds: feeds | {"input_ids": feeds["input_ids"].astype(np.float32) / 3},
            "float32, and the model takes int64",
        ),
        (lambda feeds: feeds | {"input_ids": feeds["input_ids"][0]}, r"has shape \[8\]"),
        (lambda feeds: feeds | {"input_ids": feeds["input_ids"] * 0 + 128}, "128"),
        (lambda feeds: feeds | {"attention_mask": feeds["attention_mask"][:, :5]}, "cannot take"),
        (lambda feeds: feeds | {"past_key_values.1.key": np.zeros((1, 2, 3, 16), np.float32)}, "cannot take"),
    ],
)
def test_bad_feeds(change, message, backend, llama):
    path, feeds = llama
    with pytest.raises(ValueError, match=message):
        runtime.InferenceSession(path, backend).run(None, change(feeds))


def test_an_unknown_backend(llama):
    with pytest.raises(ValueError, match="choose from auto, cuda, webgpu, cpu"):
        runtime.InferenceSession(llama[0], "metal")
