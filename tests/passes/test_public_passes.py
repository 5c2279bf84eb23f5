"""`Pipeline` and the single passes, on models that come from elsewhere."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxscript import rewriter

import compiler
import passes
from runtime import Generator, ModelError
from runtime.graph.interface import Interface, step_feeds
from tests import support
from tests.support import LLAMA, on_onnxruntime


def fused(log):
    return [entry["op"] for entry in log if entry["status"] == "fused"]


def as_bytes(model):
    return ir.to_proto(model).SerializeToString(deterministic=True)


def assert_same_logits(original, model):
    tokens = np.random.default_rng(0).integers(0, 50, (2, 9))
    feeds = step_feeds(model, Interface.read(model), tokens, np.ones_like(tokens), {})
    expected = on_onnxruntime(original, feeds)[0]
    np.testing.assert_allclose(on_onnxruntime(ir.to_proto(model), feeds)[0], expected, atol=2e-5, rtol=1e-4)


def test_the_pipeline_follows_a_users_own_rule():
    original = support.export(LLAMA)
    own = rewriter.RewriteRule(
        lambda op, x: op.Mul(x, op.Sigmoid(x)), lambda op, x: op.QuickGelu(x, alpha=1.0, _domain="com.microsoft")
    )
    model = ir.from_proto(original)
    graph = model.graph
    pipeline = compiler.Pipeline()
    result = ir.passes.Sequential(rewriter.RewritePass([own]), pipeline)(model)
    assert result.modified and result.model is model and model.graph is graph
    assert {"QuickGelu", "GroupQueryAttention"} <= {node.op_type for node in graph}
    assert fused(pipeline.log) == fused(compiler.optimize(original).log)
    assert_same_logits(original, model)
    tokens = [
        list(Generator(each, backend="cpu").generate([3, 1, 4], 4))
        for each in (model, compiler.optimize(original).model)
    ]
    assert tokens[0] == tokens[1]


def test_the_pipeline_gives_what_optimize_gives_and_then_changes_nothing():
    original = support.export(LLAMA)
    expected = compiler.optimize(original)
    model = ir.from_proto(original)
    pipeline = compiler.Pipeline()
    assert pipeline(model).modified
    assert as_bytes(model) == as_bytes(expected.model) and pipeline.log == expected.log
    assert not pipeline(model).modified
    assert as_bytes(model) == as_bytes(expected.model) and fused(pipeline.log) == []


def test_single_passes_fuse_their_own_op_and_otherwise_leave_the_model():
    original = support.export(LLAMA)
    model = ir.from_proto(original)
    for node in model.graph:
        node.name = None
    before = as_bytes(model)
    for idle in (passes.FuseRecurrence(), passes.FuseSparseAttention()):
        assert not idle(model).modified and as_bytes(model) == before
    for single, op_type in [
        (passes.FuseAttention(), "GroupQueryAttention"),
        (passes.FuseNorms(), "SimplifiedLayerNormalization"),
    ]:
        assert single(model).modified and set(fused(single.log)) == {op_type}
        assert not single(model).modified
    assert_same_logits(original, model)


def test_functions_constant_nodes_and_any_order_are_taken():
    text = """
        <ir_version: 8, opset_import: ["" : 17, "own" : 1]>
        main (float[n, 4] x) => (float[n, 4] y) { z = Tanh(x) y = own.Norm(z) }
        <domain: "own", opset_import: ["" : 17]>
        Norm (x) => (y) {
            epsilon = Constant<value_float = 0.25>()
            square = Mul(x, x)
            mean = ReduceMean<axes = [-1]>(square)
            variance = Add(epsilon, mean)
            root = Sqrt(variance)
            y = Div(x, root)
        }"""
    original = onnx.parser.parse_model(text)
    model = ir.from_proto(original)
    model.graph.append(model.graph[0])
    single = passes.FuseNorms()
    assert single(model).modified and len(fused(single.log)) == 1
    feeds = {"x": np.float32([[1, 2, -3, 0]])}
    np.testing.assert_allclose(on_onnxruntime(ir.to_proto(model), feeds), on_onnxruntime(original, feeds), rtol=1e-6)


def test_an_error_is_a_value_error_and_leaves_the_model():
    model = ir.from_proto(support.export(LLAMA))
    before = as_bytes(model)
    with pytest.raises(ValueError, match="a role is given for 'absent'"):
        compiler.Pipeline(roles={"absent": "tokens"})(model)
    assert as_bytes(model) == before
    with pytest.raises(ValueError, match="gqa, dsa, gdn, moe, mha, norms"):
        compiler.Pipeline(skip=["everything"])
    with pytest.raises(ModelError, match="not ModelProto"):
        compiler.Pipeline()(support.export(LLAMA))


def test_norms_can_be_skipped():
    assert set(fused(compiler.optimize(support.export(LLAMA), skip=["norms"]).log)) == {"GroupQueryAttention"}


def test_external_weights_are_found_beside_a_model_that_was_loaded_by_its_bare_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(support.export(LLAMA), "model.onnx", save_as_external_data=True, location="weights")
    model = ir.load("model.onnx")
    assert compiler.Pipeline()(model).modified
    ir.save(model, "fused.onnx", external_data="fused.data")
    assert_same_logits(support.export(LLAMA), ir.from_proto(onnx.load("fused.onnx")))


def test_a_cast_like_becomes_a_cast():
    g = support.Graph()
    model = g.model(g.CastLike(g.input("x", np.float32, [3]), g.input("like", np.int32, [1])))
    (node,) = compiler.optimize(model).model.graph
    assert (node.op_type, node.attributes["to"].value) == ("Cast", ir.DataType.INT32)
