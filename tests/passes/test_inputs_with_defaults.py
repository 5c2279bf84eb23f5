"""An initializer that is also an input is a default, not a constant."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import compiler
from passes.defaults import candidates
from runtime import Generator, InferenceSession
from runtime.errors import FeedError
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from tests import support
from tests.support import LLAMA, on_onnxruntime

TEXT = """
    <ir_version: 8, opset_import: ["" : 18]>
    main (float shift, float[n, 4] x, float power, float[m] extra, float[2] unused) => (float[n, 4] y, float[m] z)
    <float shift = {0}, float power = {2}, float[1] extra = {5}, float[2] unused = {1, 2}, int64[1] axes = {-1},
     float epsilon = {0.5}>
    {
        moved = Add(x, shift)
        square = Pow(moved, power)
        mean = ReduceMean(square, axes)
        variance = Add(mean, epsilon)
        root = Sqrt(variance)
        y = Div(moved, root)
        z = Neg(extra)
    }"""


def with_weights_as_inputs(model):
    """As `keep_initializers_as_inputs` exports: the parameters, and not the constants of the code."""
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= 16 and len(tensor.dims) < 3:
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
def test_a_default_can_be_fed_or_left_out(backend):
    original = onnx.parser.parse_model(TEXT)
    optimized = ir.to_proto(compiler.optimize(original).model)
    assert optimized.graph.input == original.graph.input
    onnx.checker.check_model(optimized, full_check=True)
    session = InferenceSession(optimized.SerializeToString(), backend)
    x = {"x": np.float32([[1, 2, 3, 0.5]])}
    overrides = [{}, {"shift": 3}, {"power": 4, "unused": [0, 0]}, {"extra": [1, 2, 3]}, {}]
    for override in overrides:
        feeds = x | {name: np.array(value, np.float32) for name, value in override.items()}
        expected = on_onnxruntime(original, feeds)
        for results in (on_onnxruntime(optimized, feeds), session.run(None, feeds)):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, rtol=1e-5)
        assert [each.name for each in session.get_inputs()] == ["x"]
        assert {each.name for each in session.get_overridable_initializers()} == {"shift", "power", "extra", "unused"}


def test_an_export_that_lists_its_weights_as_inputs_fuses_and_generates():
    original = with_weights_as_inputs(support.export(LLAMA))
    plain = compiler.optimize(support.export(LLAMA))
    result = compiler.optimize(original)
    assert [(e["status"], e["op"]) for e in result.log] == [(e["status"], e["op"]) for e in plain.log]
    optimized = ir.to_proto(result.model)
    assert [each.name for each in optimized.graph.input] == [each.name for each in original.graph.input]
    assert ir.to_proto(compiler.optimize(optimized).model) == optimized
    tokens = [list(Generator(each.model, backend="cpu").generate([3, 1, 4], 4)) for each in (result, plain)]
    assert tokens[0] == tokens[1]

    prompt = np.array([[3, 1, 4, 1, 5]])
    feeds = step_feeds(result.model, Interface.read(result.model), prompt, np.ones_like(prompt), {})
    random = np.random.default_rng(0)
    session = InferenceSession(optimized.SerializeToString(), "cpu")
    for weight in session.get_overridable_initializers():
        feeds[weight.name] = 0.2 * random.standard_normal(weight.shape, np.float32)
    np.testing.assert_allclose(session.run(None, feeds)[0], on_onnxruntime(original, feeds)[0], atol=2e-5)


def with_all_as_inputs(model):
    model.graph.input.extend(
        helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in model.graph.initializer
    )
    return model


def fused_ops(log):
    return [entry["op"] for entry in log if entry["status"] == "fused"]


def test_defaults_that_a_fusion_needs_are_fixed_and_another_value_is_refused():
    original = with_all_as_inputs(support.export(LLAMA))
    result = compiler.optimize(original)
    assert fused_ops(result.log) == fused_ops(compiler.optimize(support.export(LLAMA)).log)
    (fixed,) = (entry["fixed_defaults"] for entry in result.log if "fixed_defaults" in entry)
    optimized = ir.to_proto(result.model)
    onnx.checker.check_model(optimized, full_check=True)
    assert list(optimized.graph.input) == [each for each in original.graph.input if each.name not in fixed]
    assert ir.to_proto(compiler.optimize(optimized).model) == optimized

    prompt = np.array([[3, 1, 4, 1, 5]])
    feeds = step_feeds(result.model, Interface.read(result.model), prompt, np.ones_like(prompt), {})
    random = np.random.default_rng(0)
    for tensor in original.graph.initializer:
        default = numpy_helper.to_array(tensor)
        assert tensor.name not in fixed or default.size <= 2
        is_fixed = tensor.name in fixed
        feeds[tensor.name] = default if is_fixed else 0.2 * random.standard_normal(default.shape, np.float32)
    session = InferenceSession(optimized.SerializeToString(), "cpu")
    np.testing.assert_allclose(session.run(None, feeds)[0], on_onnxruntime(original, feeds)[0], atol=2e-5)
    for name in fixed:
        other = np.asarray(feeds[name] == 0).astype(feeds[name].dtype)
        with pytest.raises(FeedError, match=f"'{name}' is fed another value than its default"):
            session.run(None, feeds | {name: other})


def test_a_pass_fixes_defaults_in_place():
    model = ir.from_proto(with_all_as_inputs(support.export(LLAMA)))
    pipeline = compiler.Pipeline()
    assert pipeline(model).modified
    assert "GroupQueryAttention" in fused_ops(pipeline.log)
    assert {each.name for each in model.graph.inputs}.isdisjoint(pipeline.log[0]["fixed_defaults"])


def test_before_ir_version_4_every_default_is_a_constant():
    original = with_all_as_inputs(support.export(LLAMA))
    original.ir_version = 3
    assert fused_ops(compiler.optimize(original).log) == fused_ops(compiler.optimize(support.export(LLAMA)).log)


def test_masks_and_numbers_may_be_fixed_but_not_weights():
    text = """
        <ir_version: 8, opset_import: ["" : 18]>
        main (float[2, 2] x) => (float[1, 1, 2, 2] y)
        <float[2, 2] triangle = {1, 0, 1, 1}, float[2, 2] weight = {1, 2, 3, 4}, float scale = {2}, int64 unused = {1},
         float[1, 1, 1, 2] blank = {0, 0}, float[2, 2] adapter = {0, 0, 0, 0}>
        { y = Sum(x, triangle, weight, scale, blank, adapter) }"""
    model = load(with_all_as_inputs(onnx.parser.parse_model(text)))
    assert candidates(model) == [["triangle", "blank"], ["triangle", "blank", "scale"]]
