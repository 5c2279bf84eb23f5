"""The `cpu` backend computes the graph as it is written."""

import numpy as np
import pytest

import runtime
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
