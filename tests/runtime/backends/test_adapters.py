"""Choosing a WebGPU adapter, tuning routes for it, and losing it."""

import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest

import runtime
from runtime.backends.devices import open_device
from runtime.backends.tuned_routes import remember_tuned_routes
from runtime.backends.vendors import multiprocessors
from runtime.io import cache_folder as caching
from runtime.ops import matmul
from runtime.ops.accuracy import relative_error
from runtime.ops.routing import Target, decide
from tests.cases.kernel_cases import F32, MatmulCase, QuantizedCase
from tests.support import LLAMA, TOLERANCES

LOSING = """
import sys, runtime
from wgpu.backends.wgpu_native._ffi import lib
generator = runtime.Generator(sys.argv[1], "webgpu", 64)
tokens = generator.generate([1, 2], 9)
first = [next(tokens) for _ in range(3)]
lib.wgpuDeviceDestroy(generator.driver.device.gpu._internal)
try:
    list(tokens)
except ValueError as error:
    print(error)
print(first == list(runtime.Generator(sys.argv[1], "webgpu", 64).generate([1, 2], 3)))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(caching.VARIABLE, str(tmp_path / "cache"))


def test_an_adapter_is_chosen_by_place_or_by_name(webgpu):
    name = open_device(webgpu).name
    assert open_device("webgpu:0").name == open_device(f"WebGPU:{name[:6].upper()}").name == name
    for absent in ("webgpu:99", "webgpu:abacus"):
        with pytest.raises(ValueError, match="choose from webgpu:0"):
            open_device(absent)


def test_a_lost_device_is_an_exception(webgpu, exports):
    done = subprocess.run([sys.executable, "-c", LOSING, exports(LLAMA)[1]], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["the WebGPU device was lost; open the model again", "True"], done.stderr


def test_exhausted_memory_is_an_exception(webgpu):
    with pytest.raises(ValueError, match="cannot allocate"):
        open_device(webgpu).allocate(1 << 44)


@pytest.mark.parametrize("case", [MatmulCase(F32, 3, 300, 40), QuantizedCase(F32, 3, 100, 7, 4, 16, True)], ids=str)
def test_tuned_routes_are_taken(case, webgpu, cli):
    model, feeds, wanted = case.build()
    onnx.save(model, "model.onnx")
    status, out, _ = cli("runtime tune model.onnx --max-rows 4")
    lines = [line.split(": ") for line in out.splitlines()[1:]]
    assert status == 0 and len(lines) == 3 and all(times.count(" us") == 3 for _, times in lines)
    key, times = lines[(case.m - 1).bit_length()]
    for planted, winner in enumerate((times.split()[0], "split_k", "tiled")):
        if planted:
            remember_tuned_routes(open_device(webgpu).name, {key: winner})
        session = runtime.InferenceSession(model, webgpu)
        assert relative_error(session.run(None, feeds)[0], wanted[0]) < TOLERANCES[case.dtype]
        (reasons,) = session.report()["ruled_out"].values()
        assert set(reasons.values()) == {f"{winner} was measured to be faster"}


@pytest.mark.parametrize(
    ("adapter", "splits"),
    [
        ((0x10DE, "DiscreteGPU", "NVIDIA H100"), [True, True, True]),
        ((0x8086, "DiscreteGPU", "Intel Arc"), [True, True, False]),
        ((0, "IntegratedGPU", "Apple M2"), [True, True, False]),
        ((0x8086, "IntegratedGPU", "Intel UHD"), [True, False, False]),
    ],
)
def test_a_smaller_adapter_stops_splitting_sooner(adapter, splits):
    target = Target("webgpu", multiprocessors=multiprocessors(*adapter))
    geometries = [matmul.Geometry(ir.DataType.FLOAT16, rows, 768, 3072) for rows in (32, 64, 512)]
    routes = [decide(matmul.ROUTES, each, target, rows=each.rows, pinned=None)[0].name for each in geometries]
    assert [route == "split_k" for route in routes] == splits
