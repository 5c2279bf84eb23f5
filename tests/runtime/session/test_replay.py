"""Repeated runs: they take a short way that skips no check, and on CUDA they are one graph launch."""

from contextlib import suppress

import numpy as np
import pytest

import runtime
from runtime.graph import expr
from runtime.graph.compiled import compiled
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from tests.conftest import need
from tests.support import LLAMA, Graph, on_onnxruntime


def test_compiled_sizes_agree_with_evaluate():
    a = expr.symbol("a")
    b = expr.symbol("it's [b]", 1)
    dims = [0, -3, a, 2 - a * b, (a - 7) // b, expr.minimum(a, 4) * expr.maximum(b - a, a // 3), a % 5]
    function = compiled([dims, []])
    for first, second in np.random.default_rng(0).integers(1, 40, (50, 2)).tolist():
        sizes = {"a": first, "it's [b]": second}
        assert function(sizes) == (tuple(expr.evaluate(dim, sizes) for dim in dims), ())


def prompt_feeds(path, batch, length):
    model = load(path)
    tokens = np.random.default_rng(length).integers(0, 128, (batch, length))
    return step_feeds(model, Interface.read(model), tokens, np.ones(tokens.shape, bool), {})


def test_a_repeated_run_skips_planning_but_no_check(exports, gpu, monkeypatch):
    original, path = exports(LLAMA)
    session = runtime.InferenceSession(path, gpu)
    session.run(None, prompt_feeds(path, 2, 8))
    feeds = prompt_feeds(path, 2, 7)
    with monkeypatch.context() as patch:
        patch.setattr("runtime.session.stage_planner.Signature", None)
        logits = session.run(None, feeds)[0]
    assert relative_error(logits, on_onnxruntime(original, feeds)[0]) < 1e-5
    for name, feed, message in [
        ("input_ids", feeds["input_ids"] + 128, "out of range"),
        ("input_ids", feeds["input_ids"] / 3, "takes int64"),
        ("input_ids", feeds["input_ids"][0], "has shape"),
        ("attention_mask", feeds["attention_mask"][:, :5], "cannot take"),
        ("past_key_values.1.key", np.zeros((2, 2, 3, 16), np.float32), "cannot take"),
        ("more", feeds["input_ids"], "no input 'more'"),
    ]:
        with pytest.raises(runtime.FeedError, match=message):
            session.run(None, feeds | {name: feed})
    np.testing.assert_array_equal(session.run(None, feeds | {"position_ids": feeds["position_ids"][:1]})[0], logits)


def test_any_lengths_are_one_graph_launch(exports, monkeypatch):
    need("cuda")
    from runtime.backends.cuda_runner import CudaRunner

    original, path = exports(LLAMA)
    session = runtime.InferenceSession(path, "cuda")
    cases = [prompt_feeds(path, batch, length) for batch, length in ((4, 250), (4, 250), (3, 131), (2, 77), (4, 201))]
    first = [session.run(None, feeds)[0] for feeds in cases * 2][: len(cases)]
    monkeypatch.setattr(CudaRunner, "_enqueue", None)
    for feeds, logits in zip(cases, first, strict=True):
        np.testing.assert_array_equal(session.run(None, feeds)[0], logits)
        assert relative_error(logits, on_onnxruntime(original, feeds)[0]) < 1e-5


def test_a_broken_capture_costs_only_time(exports, monkeypatch):
    need("cuda")
    import cupy

    from runtime.backends.cuda_runner import CudaRunner

    path = exports(LLAMA)[1]
    session = runtime.InferenceSession(path, "cuda")
    feeds = prompt_feeds(path, 2, 8)
    logits = session.run(None, feeds)[0]
    enqueue = CudaRunner._enqueue

    def disturbed(runner, extents):
        with suppress(RuntimeError):
            cupy.cuda.runtime.deviceSynchronize()
        enqueue(runner, extents)

    with monkeypatch.context() as patch:
        patch.setattr(CudaRunner, "_enqueue", disturbed)
        np.testing.assert_array_equal(session.run(None, feeds)[0], logits)
    np.testing.assert_array_equal(session.run(None, feeds)[0], logits)


def negation():
    g = Graph()
    return g.model(g.Neg(g.input("x", np.float32, ["n"])))


def test_large_results_keep_their_memory():
    session = runtime.InferenceSession(negation(), need("cuda"))
    views = [session.run(None, {"x": np.full(100_000, number, np.float32)})[0][-3:] for number in range(4)]
    assert [view.tolist() for view in views] == [[-number] * 3 for number in range(4)]
    assert views[0].flags.writeable


def test_dlpack_waits_for_the_producer_and_for_us():
    need("cuda")
    import cupy

    model = negation()
    name = model.graph.output[0].name
    session = runtime.InferenceSession(model, "cuda")
    late = cupy.ElementwiseKernel(
        "float32 x", "float32 y", "for (long long t = clock64(); clock64() - t < 40000000;); y = x", "late"
    )
    binding = session.io_binding()
    x = cupy.zeros(1000, np.float32)
    y = cupy.zeros(1000, np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for number in map(np.float32, (1, 2, 3)):
            late(number, x)
            assert (session.run(None, {"x": x[::2]})[0] == -number).all()
            binding.bind_ortvalue_input("x", runtime.OrtValue.from_dlpack(x))
            late(number + 10, x)
            binding.bind_output(name, "cuda")
            session.run_with_iobinding(binding)
            shared = cupy.from_dlpack(binding.get_outputs()[0])
            assert shared.data.ptr == binding.get_outputs()[0].data_ptr()
            assert (shared == -number - 10).all()
            late(number + 20, x)
            binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data.ptr)
            binding.bind_output(name, "cuda", 0, np.float32, y.shape, y.data.ptr)
            session.run_with_iobinding(binding)
            assert (y == -number - 20).all() and (shared == -number - 10).all()
    with pytest.raises(runtime.FeedError, match="not in the memory"):
        binding.bind_input("x", "cuda", 0, np.float32, [4], np.zeros(4, np.float32).ctypes.data)
    with pytest.warns(UserWarning, match="no CUDA device 99"):
        runtime.InferenceSession(model, providers=[("CUDAExecutionProvider", {"device_id": 99})])
