"""Folding ops on constants, and the reason of a miss when a shape is lost."""

import numpy as np
import onnx_ir as ir
import pytest

import compiler
from tests.support import Graph, on_onnxruntime

TABLE = np.float32([[3, 1, 2], [0, 5, 4], [7, 0, 6]])
ON_CONSTANTS = {
    "OneHot": lambda g: g.OneHot(np.int64([2, 0, 1]), np.int64(3), np.float32([0.5, 2])),
    "CumSum": lambda g: g.CumSum(TABLE, np.int64(1), reverse=1),
    "Trilu": lambda g: g.Trilu(TABLE),
    "TopK": lambda g: g.TopK(TABLE, np.int64([1]), outputs=2)[0],
    "Einsum": lambda g: g.Einsum(TABLE, TABLE, equation="ij,kj->ik"),
    "Compress": lambda g: g.Compress(TABLE, np.array([False, True, False]), axis=0),
    "Softmax": lambda g: g.Softmax(g.MatMul(TABLE, TABLE)),
    "EyeLike": lambda g: g.EyeLike(TABLE),
}


def op_types(model):
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize("name", ON_CONSTANTS)
def test_an_op_on_constants_is_folded(name):
    g = Graph()
    model = g.model(g.Add(g.input("x", np.float32, [3, 3]), ON_CONSTANTS[name](g)))
    optimized = compiler.optimize(model).model
    assert op_types(optimized) == ["Add"]
    feeds = {"x": TABLE}
    np.testing.assert_array_equal(on_onnxruntime(ir.to_proto(optimized), feeds), on_onnxruntime(model, feeds))


def test_large_and_random_results_stay_nodes():
    g = Graph()
    large = g.OneHot(np.int64([0, 1]), np.int64(8193), np.float32([0, 1]))
    outputs = [g.Add(g.input(f"x{n}", np.float32, [1]), y) for n, y in enumerate([large, g.RandomNormalLike(TABLE)])]
    assert {"OneHot", "RandomNormalLike"} <= set(op_types(compiler.optimize(g.model(*outputs)).model))


def attention(repeat):
    """Four heads, whose keys and values are `repeat` of two."""
    g = Graph(17)
    query = g.input("q", np.float32, ["batch", 4, "tokens", 8])
    key, value = (repeat(g, g.input(name, np.float32, ["batch", 2, "tokens", 8])) for name in "kv")
    scores = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    return g.model(g.MatMul(g.Softmax(scores, axis=-1), value))


def repeat_interleave(g, heads):
    """As TorchScript writes it: the repeats are `OneHot(axis, rank, [1, count])`."""
    repeats = g.OneHot(np.int64([2]), np.int64(5), np.int64([1, 2]))
    tiled = g.Tile(g.Unsqueeze(heads, np.int64([2])), g.Reshape(repeats, np.int64([-1])))
    target = g.Concat(g.Slice(g.Shape(heads), [0], [1]), [4, -1, 8], axis=0)
    return g.Reshape(tiled, target)


def test_torchscripts_repeat_interleave_fuses():
    model = attention(repeat_interleave)
    result = compiler.optimize(model)
    (entry,) = [entry for entry in result.log if entry["pass"] == "attention"]
    assert (entry["status"], entry["facts"]["kv_heads"]) == ("fused", 2)
    random = np.random.default_rng(0)
    feeds = {
        name: random.standard_normal((2, heads, 5, 8), np.float32) for name, heads in zip("qkv", (4, 2, 2), strict=True)
    }
    np.testing.assert_allclose(
        on_onnxruntime(ir.to_proto(result.model), feeds), on_onnxruntime(model, feeds), atol=1e-5
    )


@pytest.mark.parametrize("lost", ["k", "v"])
@pytest.mark.parametrize("op_type", ["Tile", "Reshape"])
def test_a_miss_names_the_node_that_loses_a_shape(lost, op_type):
    def repeat(g, heads):
        whole = g.Concat(heads, heads, axis=1)
        if heads != lost:
            return whole
        return g.Relu(getattr(g, op_type)(whole, g.input("sizes", np.int64, [4])))

    model = attention(repeat)
    (culprit,) = [node.name for node in model.graph.node if node.op_type == op_type]
    (entry,) = [entry for entry in compiler.optimize(model).log if entry["pass"] == "attention"]
    assert entry["status"] == "missed"
    assert entry["reason"] == f"a shape is not known: it is first lost at {op_type} node {culprit!r}"


def test_a_remainder_of_a_size_that_may_be_negative_survives_optimizing_twice():
    g = Graph()
    x = g.input("x", np.int64, ["n"])
    model = g.model(g.Add(x, g.Mod(g.Abs(g.Sub(g.Shape(x), np.int64([5]))), np.int64([3]))))
    once = ir.to_proto(compiler.optimize(model).model)
    twice = ir.to_proto(compiler.optimize(once).model)
    assert twice.graph == once.graph
    for length in (1, 5, 9):
        feeds = {"x": np.arange(length)}
        np.testing.assert_array_equal(on_onnxruntime(twice, feeds), on_onnxruntime(model, feeds))
