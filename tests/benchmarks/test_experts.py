"""The rows of experts, on tiny layers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks import experts, experts_decode, timing
from runtime.ops.accuracy import relative_error
from tests.runtime.generation.test_experts import DENSE, DecoderWithExperts

pytestmark = pytest.mark.filterwarnings("ignore:the route and recipe metadata")


def tiny(name, backend, dtype):
    work = experts.WORK[name]
    geometry = replace(work.geometry, dtype=dtype, experts=12, hidden_size=32, width=16)
    return replace(work, backend=backend, geometry=geometry, tokens=min(work.tokens, 20), calls=2)


@pytest.mark.parametrize("name", experts.WORK)
def test_the_timed_layer_is_the_one_that_is_checked(name):
    layer = experts.Layer(tiny(name, "cpu", ir.DataType.FLOAT))
    assert 0 < layer.error(layer.open(layer.model(2))) < 3e-6


def test_the_webgpu_row_is_timed_against_the_limit(monkeypatch, tmp_path):
    monkeypatch.setitem(experts.WORK, "tiny", tiny("webgpu-1", "cpu", ir.DataType.FLOAT16))
    monkeypatch.setattr(timing, "REPEATS", 1)
    monkeypatch.setattr(timing, "_LOAD_SIZE", 16)
    found = experts.measure("tiny", tmp_path)
    assert found.moved == 2 * (8 * 3 * 32 * 16 + 32 * 12 + 2 * 32)
    assert found.peer_us == found.moved / 3.02e6 and found.error < 2e-3


@pytest.mark.parametrize("name", ["cuda-2k", "cuda-oss-2k"])
def test_the_peer_computes_the_same(name):
    torch = pytest.importorskip("torch")
    layer = experts.Layer(tiny(name, "cpu", ir.DataType.FLOAT))
    weights = {key: torch.from_numpy(array) for key, array in layer.weights.items()}
    operands = map(torch.from_numpy, (layer.x, layer.routers[0]))
    output = experts.grouped_in_torch(layer.work.geometry, *operands, weights).numpy()
    assert relative_error(output[:3], layer.exact()) < 3e-6


def test_the_decode_row_is_timed_and_checked(monkeypatch, tmp_path):
    for name, size in {"PROMPT": 20, "NEW_TOKENS": 8, "REPEATS": 1}.items():
        monkeypatch.setattr(experts_decode, name, size)
    monkeypatch.setattr(experts_decode, "build", lambda *_: DecoderWithExperts(DENSE).model())
    shape = replace(experts_decode.SHAPES["tiny"], vocabulary=128, experts=DENSE.experts, experts_per_token=DENSE.k)
    monkeypatch.setitem(experts_decode.SHAPES, "tiny", shape)
    found = experts_decode.measure("cpu tiny 1", tmp_path)
    assert found.ours_us > 0 < found.peer_us and np.isfinite(found.ours_us)
    assert 0 < found.error < 2e-3
