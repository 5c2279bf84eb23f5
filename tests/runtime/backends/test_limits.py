"""Devices that offer less than a model would like: small buffers, old cards, and compilers that refuse a kernel."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import runtime
from runtime.backends import devices
from runtime.backends.described import ARCHITECTURES, DEVICES
from runtime.errors import BackendError
from runtime.graph.op_table import ELEMENTWISE, Elementwise
from runtime.plan import arena
from runtime.plan.ir.scalar import Buffer
from runtime.plan.lower.matmul.split_k import SplitSumOptions
from tests.cases.kernel_cases import ATTENTION, MatmulCase
from tests.null_device import null_device
from tests.shaders.saving import UNDEFINED
from tests.support import BFLOAT16, LLAMA, Graph


def sum_of_two(shape):
    g = Graph()
    return g.model(g.Add(g.input("a", np.float32, shape), g.input("b", np.float32, shape)))


def test_scratch_memory_may_be_larger_than_a_buffer(webgpu):
    a, b = np.random.default_rng(0).standard_normal((2, 7, 1000), np.float32)
    limits = {"buffer_bytes": 64 << 10, "binding_bytes": 16 << 10}
    session = runtime.InferenceSession(sum_of_two(a.shape), webgpu, strict=True, adapter_limits=limits)
    np.testing.assert_array_equal(session.run(None, {"a": a, "b": b})[0], a + b)


def test_three_tensors_of_703_mib_lie_in_buffers_of_2_gib():
    zeros = np.zeros((703, 1 << 18), np.float32)
    with null_device(replace(DEVICES["webgpu"], buffer_bytes=2 << 30)) as device:
        device.read = lambda *_, **__: zeros
        runtime.InferenceSession(sum_of_two(zeros.shape), strict=True).run(None, {"a": zeros, "b": zeros})
    spans = [span for buffer, span in device.spans[0].items() if buffer.kind == "scratch"]
    assert [span.size for span in spans] == [703 << 20] * 3
    assert all(span.offset + span.size <= 2 << 30 for span in spans)


def test_a_tensor_that_no_buffer_holds_is_left_to_the_host(webgpu):
    a = np.ones((7, 1000), np.float32)
    session = runtime.InferenceSession(sum_of_two(a.shape), webgpu, adapter_limits={"buffer_bytes": 16 << 10})
    np.testing.assert_array_equal(session.run(None, {"a": a, "b": a})[0], a + a)
    assert "16.0 KiB a buffer" in str(session.report()["host_nodes"])


def test_generation_with_small_buffers_gives_the_same_tokens(webgpu, exports):
    path = exports(LLAMA)[1]
    prompt = list(range(1, 41))
    generator = runtime.Generator(path, webgpu, 64, strict=True, adapter_limits={"buffer_bytes": 40 << 10})
    assert list(generator.generate(prompt, 4)) == list(runtime.Generator(path, "cpu", 64).generate(prompt, 4))


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_neither_overlap_nor_straddle_a_part(seed):
    random = np.random.default_rng(seed)
    sizes = {Buffer(None, 0): int(size) for size in random.integers(1, 101, 30)}
    touched = [list(random.choice(list(sizes), 3)) for _ in range(25)]
    offsets, total = arena.assign(touched, sizes, [], [], part_bytes=100)
    assert all(start % 100 + sizes[buffer] <= 100 for buffer, start in offsets.items())
    assert total == max(start + sizes[buffer] for buffer, start in offsets.items())
    for time in range(len(touched)):
        live = set().union(*touched[: time + 1]) & set().union(*touched[time:])
        assert not arena.overlap(live, offsets, sizes)


@pytest.mark.parametrize("op", ["Neg", "ReduceSum"])
def test_a_kernel_that_does_not_compile_is_an_error_that_names_its_node(op, gpu, monkeypatch):
    monkeypatch.setitem(ELEMENTWISE, "Neg", Elementwise(np.negative, {"f": UNDEFINED + "({0})"}))
    g = Graph()
    result = g.Neg(g.input("x", np.float32, [3]))
    model = g.model(result if op == "Neg" else g.ReduceSum(result))
    with pytest.raises(BackendError, match=rf"^the kernel {op} for node '{op}\d' does not compile on .*undefined.*$"):
        runtime.InferenceSession(model, gpu).run(None, {"x": np.ones(3, np.float32)})


def test_a_kernel_that_does_not_compile_is_not_taken_for_a_lack_of_memory(webgpu, monkeypatch):
    broken = {"columns": 8, "splits": 2, "part_offsets": [f"{UNDEFINED}()"]}
    monkeypatch.setattr(SplitSumOptions, "template_variables", lambda _: broken)
    g = Graph()
    model = g.model(g.MatMul(g.input("x", np.float32, [20, 2000]), np.ones((2000, 8), np.float32)))
    with pytest.raises(BackendError, match="does not compile"):
        runtime.InferenceSession(model, webgpu).run(None, {"x": np.ones((20, 2000), np.float32)})


@pytest.fixture
def card_of(nvrtc, monkeypatch):
    """Puts a cupy that knows only a card's compute capability in the place of the real one."""

    def install(major, minor):
        properties = {"name": b"card", "major": major, "minor": minor, "multiProcessorCount": 20}
        properties["sharedMemPerBlockOptin"] = 227 << 10
        cuda = SimpleNamespace(
            Device=lambda *_: SimpleNamespace(id=0, attributes={"ClockRate": 1}, use=lambda: None),
            Stream=lambda **_: None,
            runtime=SimpleNamespace(getDeviceProperties=lambda _: properties),
        )
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))

    def forget_modules():
        for name in ("cuda", "cuda_kernels", "cuda_runner", "cublas"):
            sys.modules.pop(f"runtime.backends.{name}", None)

    loaded = {name: module for name, module in sys.modules.items() if name.startswith("runtime.backends.")}
    forget_modules()
    yield install
    forget_modules()
    sys.modules.update(loaded)


@pytest.mark.parametrize("capability", [(5, 2), (6, 1), (7, 0), (99, 0)], ids=str)
def test_auto_passes_over_a_card_that_nvrtc_cannot_compile_for(capability, card_of, monkeypatch):
    card_of(*capability)
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, [75, 80, 90, 120]))
    monkeypatch.setattr(devices, "_open_webgpu", lambda *_, **__: "an adapter")
    assert devices.open_device("auto") == "an adapter"
    with pytest.raises(BackendError, match=r"capability {}\.{}, .* for 7\.5 to 12\.0; .*webgpu".format(*capability)):
        devices.open_device("cuda")


def test_a_card_stands_in_for_an_older_one(card_of):
    card_of(10, 0)
    target = devices.open_device("cuda:sm75").target
    assert (target.architecture, target.shared_bytes, target.multiprocessors) == (75, 64 << 10, 20)
    for backend, cause in {"cuda:sm120": "cannot run", "cuda:sm90": "cannot run", "cuda:sm1": "one of sm"}.items():
        with pytest.raises(BackendError, match=cause):
            devices.open_device(backend)


@pytest.mark.parametrize(
    ("architecture", "case", "route", "reason"),
    [
        (61, ATTENTION[0], "split_decode", "needs compute capability 7.0"),
        (75, MatmulCase(BFLOAT16, 40, 64, 64), "cublas", "bfloat16 needs compute capability 8.0"),
    ],
    ids=["split_decode", "cublas"],
)
def test_a_route_says_which_card_it_needs(architecture, case, route, reason):
    model, feeds, _ = case.build()
    with null_device(replace(ARCHITECTURES["sm75"], architecture=architecture)):
        session = runtime.InferenceSession(model)
        session.run(None, feeds)
    (reasons,) = session.report()["ruled_out"].values()
    assert reasons[route] == reason
