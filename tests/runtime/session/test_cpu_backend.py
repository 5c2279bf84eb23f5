"""The `cpu` backend computes the graph as it is written."""

from unittest.mock import Mock

import numpy as np
import pytest
from onnx import numpy_helper

import runtime
from runtime.ops import ort_region
from tests import support


def layer_norm(g, x, power):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, power), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), np.full(8, 2, np.float32)), np.ones(8, np.float32))


def transposed_weight(g, x):
    weight = np.random.default_rng(1).standard_normal((4096, 8), np.float32)
    return g.MatMul(x, g.Transpose(weight))


@pytest.mark.parametrize(
    "build", [lambda g, x: layer_norm(g, x, 4.0), lambda g, x: layer_norm(g, x, 2.0), transposed_weight]
)
def test_onnxruntime_rewrites_nothing(build):
    g = support.Graph()
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)}
    model = g.model(build(g, g.like("x", feeds["x"])))
    (found,) = runtime.InferenceSession(model.SerializeToString(), "cpu").run(None, feeds)
    np.testing.assert_allclose(found, support.on_onnxruntime(model, feeds)[0], rtol=1e-6, atol=1e-6)


HALF_USES = {
    "MatMul": (lambda g, x, w: g.MatMul(x, w), 0),
    "twice": (lambda g, x, w: g.Add(g.MatMul(x, w), g.MatMul(w, x)), 0),
    "Gemm": (lambda g, x, w: g.Gemm(x, w, np.ones(160, np.float16), transB=1, alpha=0.5), 0),
    "transposed": (lambda g, x, w: g.MatMul(x, g.Transpose(w)), 0),
    "also added": (lambda g, x, w: g.Add(g.MatMul(x, w), w), 1),
}


@pytest.mark.parametrize("use", HALF_USES)
def test_a_float16_matrix_is_converted_once_and_not_in_each_run(use, monkeypatch):
    build, left_in_float16 = HALF_USES[use]
    x, weight = np.random.default_rng(0).standard_normal((2, 160, 160)).astype(np.float16)
    g = support.Graph()
    g.weights.append(numpy_helper.from_array(weight, "weight"))
    model = g.model(build(g, g.like("x", x), "weight"))
    open_session = Mock(wraps=ort_region.open_session)
    monkeypatch.setattr(ort_region, "open_session", open_session)
    (found,) = runtime.InferenceSession(model.SerializeToString(), "cpu").run(None, {"x": x})
    assert [array.dtype == np.float16 for array in open_session.call_args.args[1].values()] == [left_in_float16]
    (wanted,) = support.on_onnxruntime(model, {"x": x})
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=0.03, strict=True)  # a rounding of sums up to 64
