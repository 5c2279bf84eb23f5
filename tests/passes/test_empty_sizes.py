"""A computed size of a Reshape may be 0, as a first call's past is. It then copies a size of the input."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from tests.support import Graph, on_onnxruntime


def length(g):
    return g.Gather(g.Shape("past"), [2])


CHAINS = {
    "the empty axis moves": lambda g: g.Unsqueeze(g.Unsqueeze("past", [0]), [0]),
    "two axes may be empty": lambda g: g.Unsqueeze(
        g.Unsqueeze(g.Einsum("past", "past", equation="bhpd,bhqd->bpq"), [0]), [0]
    ),
    "the 0 copies an axis that is not empty": lambda g: g.Reshape("x", g.Concat(length(g), [-1], [4], axis=0)),
}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", CHAINS)
def test_an_optimized_model_takes_an_empty_past(name, opset, backend):
    g = Graph(opset)
    g.input("x", np.float32, ["b", "s", 4])
    g.input("past", np.float32, ["b", 2, "p", 4])
    result = g.Neg(CHAINS[name](g))
    model = g.model(result, g.Shape(result))
    optimized = ir.to_proto(compiler.optimize(model).model)
    session = runtime.InferenceSession(optimized.SerializeToString(), backend=backend)
    for past in (0, 2):
        feeds = {"x": np.ones((3, 2, 4), np.float32), "past": np.ones((3, 2, past, 4), np.float32)}
        wanted = on_onnxruntime(model, feeds)
        for actual in (on_onnxruntime(optimized, feeds), session.run(None, feeds)):
            for each, expected in zip(actual, wanted, strict=True):
                np.testing.assert_array_equal(each, expected, strict=True)
