"""The quantized forms that other tools write stay on the device, and give what float64 or onnxruntime gives."""

import logging
from functools import cache
from unittest import mock

import numpy as np
import onnx
import pytest

import compiler
import runtime
from runtime.graph.interface import Interface, step_feeds
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from tests import support
from tests.cases import level_cases
from tests.cases.level_cases import EXACT, F32, I8, OPERATORS, ROUNDED, U8, WEIGHTS


def _run(model, feeds, backend):
    session = runtime.InferenceSession(model, backend, strict=True)
    return support.run_twice(session, feeds), session.report()


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("case", EXACT, ids=str)
def test_levels_and_integer_sums_are_exact(case, gpu):
    model, feeds, wanted = case.build()
    for actual, exact in zip(_run(model, feeds, gpu)[0], wanted, strict=True):
        assert actual.dtype == exact.dtype
        np.testing.assert_array_equal(actual.astype(np.float64), exact.astype(np.float64))


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("case", [*ROUNDED, *WEIGHTS], ids=str)
def test_quantized_weights_match_float64(case, gpu):
    model, feeds, wanted = case.build()
    for actual, exact in zip(_run(model, feeds, gpu)[0], wanted, strict=True):
        assert relative_error(actual, exact) < support.TOLERANCES[F32]


@pytest.mark.parametrize("case", WEIGHTS, ids=str)
def test_a_dequantized_weight_takes_the_quantized_routes(case, described):
    card = described(90)
    model, feeds, _ = case.build()
    runtime.InferenceSession(model, strict=True).run(None, feeds)
    assert any(launch.label.startswith("MatMulNBits") for launch in card.plans[0]) == case.is_repacked


def test_matmuls_with_one_group_index_reorder_their_input_once(described):
    card = described(90)
    model, feeds, _ = level_cases.GroupIndex(96).build()
    runtime.InferenceSession(model, strict=True).run(None, feeds)
    assert sum(launch.label.startswith("MatMulNBits (") for launch in card.plans[0]) == 1


def test_uneven_groups_are_left_to_the_host(described):
    described(90)
    model, feeds, _ = level_cases.GroupIndex(96).build()
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT32:
            tensor.raw_data = bytes(len(tensor.raw_data))
    with pytest.raises(ValueError, match="uneven groups"):
        runtime.InferenceSession(model, strict=True).run(None, feeds)


def test_dynamic_quantization_takes_the_range_of_the_tokens_that_are_there(gpu):
    model = level_cases.dynamic_quantization(["batch", "tokens", 67])
    session = runtime.InferenceSession(model, gpu, strict=True)
    x = np.random.default_rng(0).standard_normal((2, 41, 67), F32)
    for feed in (x * 9, x[:, :35], np.abs(x), -np.abs(x), x * 0):
        levels, scale, zero_point = session.run(None, {"x": feed})
        wanted = support.on_onnxruntime(model, {"x": feed})
        assert zero_point == wanted[2] and scale == pytest.approx(wanted[1], rel=3e-7)
        _assert_same_but_for_ties(levels, wanted[0])


def _assert_same_but_for_ties(actual, wanted):
    """A quotient that is within rounding of a half may go either way."""
    assert actual.dtype == wanted.dtype
    steps = np.abs(actual.astype(int) - wanted)
    assert steps.max() <= 1 and steps.sum() <= 1 + steps.size // 1000


@pytest.mark.sweep(every=9)
@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("op_type", OPERATORS)
def test_qoperator_nodes_match_onnxruntime(op_type, dtype, gpu):
    model, feeds = level_cases.operator(op_type, dtype)
    (actual,), _ = _run(model, feeds, gpu)
    _assert_same_but_for_ties(actual, *support.on_onnxruntime(model, feeds))


def test_scales_of_the_wrong_size_are_refused():
    g = support.Graph()
    result = g.DequantizeLinear(g.input("x", I8, [2, 5]), np.ones(4, F32))
    with pytest.raises(runtime.ModelError, match=r"DequantizeLinear node .* cannot take shapes"):
        runtime.InferenceSession(g.model(result), "cpu")


def _feeds(path, seed):
    model = load(path)
    tokens = np.random.default_rng(seed).integers(0, 100, (1, 13))
    return step_feeds(model, Interface.read(model), tokens, np.ones(tokens.shape, bool), {})


@cache
def _quantizers():
    with mock.patch.object(logging, "basicConfig"):  # which the import calls
        from onnxruntime import quantization
        from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer
    return quantization, matmul_nbits_quantizer, matmul_bnb4_quantizer


def _quantized_by_onnxruntime(kind, original, optimized, output):
    tools, nbits, bnb4 = _quantizers()
    samples = iter([_feeds(optimized, seed) for seed in range(3)])
    reader = mock.Mock(spec=["get_next"], get_next=lambda: next(samples, None))
    configs = {
        "default": nbits.DefaultWeightOnlyQuantConfig(32, op_types_to_quantize=("MatMul", "Gather")),
        "weights-qdq": nbits.DefaultWeightOnlyQuantConfig(32, True, quant_format=tools.QuantFormat.QDQ),
        "rtn": nbits.RTNWeightOnlyQuantConfig(),
        "k-quant": nbits.KQuantWeightOnlyQuantConfig(),
    }
    if kind == "dynamic":
        return tools.quantize_dynamic(original, output)
    if kind in ("QDQ", "QOperator"):
        formats = {"quant_format": tools.QuantFormat[kind], "activation_type": tools.QuantType.QUInt8}
        return tools.quantize_static(original, output, reader, weight_type=tools.QuantType.QUInt8, **formats)
    if kind in configs:
        quantizer = nbits.MatMulNBitsQuantizer(onnx.load(original), block_size=32, algo_config=configs[kind])
    else:
        quantizer = bnb4.MatMulBnb4Quantizer(onnx.load(original), int(kind == "nf4"), 64)
    quantizer.process()
    return quantizer.model.save_model_to_file(str(output))


# With quantized activations, one tie that goes the other way moves a value by a 255th of its tensor's range.
KINDS = {"dynamic": 2e-2, "QDQ": 2e-2, "QOperator": 2e-2} | dict.fromkeys(
    ("default", "weights-qdq", "rtn", "k-quant", "nf4", "fp4"), 1e-5
)


@pytest.mark.sweep(only="dynamic")
@pytest.mark.parametrize("kind", KINDS)
def test_a_decoder_from_each_of_onnxruntimes_quantizers(kind, gpu, exports, tmp_path):
    original, optimized = exports(support.LLAMA)
    path = tmp_path / "model.onnx"
    _quantized_by_onnxruntime(kind, original, optimized, path)
    feeds = _feeds(optimized, 9)
    results, report = _run(path, feeds, gpu)
    for actual, wanted in zip(results, support.on_onnxruntime(path, feeds), strict=True):
        assert relative_error(actual, wanted) < KINDS[kind]
    assert not report["host_nodes"]


@pytest.mark.sweep()
@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator", "default", "weights-qdq"])
def test_generation_from_them_is_replayed(kind, gpu, exports, tmp_path):
    original, optimized = exports(support.LLAMA)
    _quantized_by_onnxruntime(kind, original, optimized, tmp_path / "model.onnx")
    model = compiler.optimize(tmp_path / "model.onnx").model
    generator = runtime.Generator(model, gpu, 32, strict=True)
    reference = runtime.Generator(model, "cpu", 32)
    assert list(generator.generate([5, 9, 2], 4)) == list(reference.generate([5, 9, 2], 4))
    assert generator.report()["replay"] and generator.report()["fallback"] is None
