"""A computed size of a Reshape may be 0, as a first call's past is. It then copies a size of the input."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.graph.loading import load
from runtime.ops.shape_rules import analyse
from tests.support import Graph, on_onnxruntime


def length(g):
    return g.Gather(g.Shape("past"), [2])


def allowzero(g):
    return {"allowzero": 1} if g.opset >= 14 else {}


CHAINS = {
    "the empty axis moves": lambda g: g.Unsqueeze(g.Unsqueeze("past", [0]), [0]),
    "two axes may be empty": lambda g: g.Unsqueeze(
        g.Unsqueeze(g.Einsum("past", "past", equation="bhpd,bhqd->bpq"), [0]), [0]
    ),
    "the 0 copies an axis that is not empty": lambda g: g.Reshape("x", g.Concat(length(g), [-1], [4], axis=0)),
    "the 0 copies an axis of the empty past": lambda g: g.Reshape("past", g.Concat([-1], length(g), axis=0)),
    "a later Reshape reads that": lambda g: g.Reshape(
        g.Reshape("past", g.Concat([2], length(g), [-1], axis=0)), g.Concat([-1], length(g), axis=0)
    ),
    "a -1 stands beside the 0": lambda g: g.Reshape("past", g.Concat([1], length(g), [-1], axis=0), **allowzero(g)),
    "the length is also an axis of 2": lambda g: g.Reshape("past", g.Concat([0, 4], length(g), length(g), axis=0)),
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


def test_a_reshape_keeps_its_shape_if_the_original_takes_no_empty_past():
    """Attention over `[batch * heads, past, size]` is recognised only if those axes are known."""
    g = Graph()
    g.input("x", np.float32, ["b", 2, "s", 4])
    g.input("past", np.float32, ["b", 2, "p", 4])
    past = g.Reshape("past", g.Concat([-1], length(g), [4], axis=0))
    new = g.Reshape("x", g.Concat([-1], g.Gather(g.Shape("x"), [2]), [4], axis=0))
    model = load(g.model(g.Concat(past, new, axis=1)))
    assert analyse(model).unresolved() == []
