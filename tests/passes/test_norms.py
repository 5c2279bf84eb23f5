"""Which spellings are norms, which only look like one, and the form in which a norm is written."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import compiler
from runtime import InferenceSession
from runtime.graph.loading import load
from tests import support
from tests.support import Graph, on_onnxruntime

WIDTH = 8
GAIN = np.linspace(0.5, 2, WIDTH, dtype=np.float32)
FACTORS = {
    "Div by Sqrt": lambda g, x, v: g.Div(x, g.Sqrt(v)),
    "Div by Pow": lambda g, x, v: g.Div(x, g.Pow(v, 0.5)),
    "Pow": lambda g, x, v: g.Mul(g.Pow(v, -0.5), x),
    "Reciprocal": lambda g, x, v: g.Mul(x, g.Reciprocal(g.Sqrt(v))),
    "one over": lambda g, x, v: g.Mul(g.Sqrt(g.Div(1.0, v)), x),
}


def mean(g, x, axis=-1, **options):
    return g.ReduceMean(x, [axis], **options) if g.opset >= 18 else g.ReduceMean(x, axes=[axis], **options)


def norm_model(
    opset=18, *, dtype=np.float32, centre=None, square=None, reduce=mean, epsilon=0.25, factor="Div by Sqrt", gain=GAIN
):
    g = Graph(opset)
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = g.Cast(g.input("x", dtype, ["batch", WIDTH, WIDTH]), to=1)
    x = g.Sub(x, centre(g, x)) if centre else x
    variance = g.Add(reduce(g, square(g, x) if square else g.Pow(x, 2.0)), epsilon)
    result = g.Mul(gain.astype(dtype), g.Cast(FACTORS.get(factor, factor)(g, x, variance), to=onnx_type))
    model = g.model(g.Add(result, GAIN.astype(dtype)) if centre is mean else result)
    return onnx.shape_inference.infer_shapes(model)


def optimized(model, dtype=np.float32):
    """The optimized model and its norm records, after a comparison on small, usual and large numbers."""
    result = compiler.optimize(model)
    proto = ir.to_proto(result.model)
    onnx.checker.check_model(proto, full_check=True)
    x = np.random.default_rng(0).standard_normal((3, WIDTH, WIDTH)) * np.reshape([1e-4, 1, 100], (3, 1, 1))
    feeds = {"x": x.astype(dtype)}
    tolerance = 2e-3 if dtype == np.float16 else 1e-5
    for found in (on_onnxruntime(proto, feeds), InferenceSession(proto, "cpu").run(None, feeds)):
        np.testing.assert_allclose(found, on_onnxruntime(model, feeds), rtol=tolerance, atol=tolerance)
    return proto, [entry for entry in result.log if entry["pass"] == "norms"]


@pytest.mark.parametrize("factor", FACTORS)
def test_each_spelling_becomes_one_node(factor):
    proto, (entry,) = optimized(norm_model(factor=factor, square=lambda g, x: g.Mul(x, x)))
    assert [node.op_type for node in proto.graph.node] == ["SimplifiedLayerNormalization"]
    assert (entry["status"], entry["facts"], len(entry["proved"])) == ("fused", {"epsilon": 0.25}, 2)


NEAR_MISSES = {
    "a fourth power": {"square": lambda g, x: g.Pow(x, 4.0)},
    "nearly a square": {"square": lambda g, x: g.Pow(g.Abs(x), 2.000001)},
    "another axis": {"reduce": lambda g, x: mean(g, x, 1)},
    "a dropped axis": {"reduce": lambda g, x: g.Unsqueeze(mean(g, x, keepdims=0), [1])},
    "a negative epsilon": {"epsilon": -1e-12},
    "an epsilon for each channel": {"epsilon": 1e-7 * GAIN},
    "an epsilon that adds an axis": {"epsilon": np.full((2, 1, 1, 1), 0.25, np.float32)},
    "nearly a root": {"factor": lambda g, x, v: g.Div(x, g.Pow(v, 0.5000001))},
    "nearly one over": {"factor": lambda g, x, v: g.Mul(x, g.Div(1.000001, g.Sqrt(v)))},
    "upside down": {"factor": lambda g, x, v: g.Div(g.Sqrt(v), x)},
    "times the root": {"factor": lambda g, x, v: g.Mul(x, g.Sqrt(v))},
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_a_norm_stays(name):
    assert optimized(norm_model(**NEAR_MISSES[name]))[1] == []


@pytest.mark.parametrize(
    ("options", "left"),
    [({"centre": lambda g, x: mean(g, x, 1)}, "Sub"), ({"gain": GAIN[:, None]}, "Mul")],
    ids=["centred on another axis", "a gain for each row"],
)
def test_a_neighbour_that_does_not_fit_stays_outside(options, left):
    proto, (entry,) = optimized(norm_model(**options))
    assert entry["op"] == "SimplifiedLayerNormalization"
    assert left in [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("centre", [None, mean], ids=["rms", "layer"])
@pytest.mark.parametrize("opset", [11, 17, 18, 23])
def test_the_checker_knows_the_norm_and_onnxruntime_runs_it_as_one_op(opset, centre, dtype, tmp_path):
    proto, (entry,) = optimized(norm_model(opset, dtype=dtype, centre=centre), dtype)
    (node,) = load(proto).graph
    assert (node.domain, node.op_type, node.attributes["epsilon"].value) == ("", entry["op"], 0.25)
    assert ir.to_proto(compiler.optimize(proto).model) == proto

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    nodes = [node for node in onnx.load(tmp_path / "run.onnx").graph.node if node.op_type != "Cast"]
    (run,) = [node for node in nodes if node.op_type.endswith("Normalization")]
    if (opset, centre, dtype) != (11, mean, np.float16):  # there it keeps the centring and the bias outside
        assert [node.op_type for node in nodes] == [entry["op"]]
    assert onnx.helper.get_node_attr_value(run, "epsilon") == 0.25


def test_a_function_that_was_edited_is_run_as_it_is_written():
    proto, _ = optimized(norm_model())
    next(node for node in proto.functions[0].node if node.op_type == "Sqrt").op_type = "Abs"
    feeds = {"x": np.full((1, WIDTH, WIDTH), 3, np.float32)}
    np.testing.assert_allclose(InferenceSession(proto, "cpu").run(None, feeds), on_onnxruntime(proto, feeds), rtol=1e-6)


@pytest.mark.parametrize("name", [support.LLAMA, "gptneox-torchscript-eager-op17", "cohere-dynamo-sdpa-op18-fp16"])
def test_an_optimized_export_passes_the_checker(name):
    onnx.checker.check_model(ir.to_proto(compiler.optimize(support.export(name)).model), full_check=True)
