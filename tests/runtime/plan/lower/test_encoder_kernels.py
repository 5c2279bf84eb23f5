"""Attention that reads its keys where they lie, and whole layers of an encoder, against float64."""

import math
from dataclasses import replace

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from tests.cases.encoder_cases import ENCODERS, MANY_ROWS, MICROSOFT, MULTI_HEAD, EncoderCase, MultiHeadCase
from tests.cases.kernel_cases import F16, F32
from tests.conftest import need
from tests.support import TOLERANCES, Graph, on_onnxruntime, run_twice

pytestmark = pytest.mark.filterwarnings("ignore:the route and recipe metadata")


def labels_of(case, card, **options):
    model, feeds, _ = case.build()
    runtime.InferenceSession(model, strict=True, **options).run(None, feeds)
    return [launch.label for launch in card.plans[-1]]


def assert_matches(case, backend, roundings, **options):
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, backend, strict=True, **options)
    for actual, exact in zip(run_twice(session, feeds), wanted, strict=True):
        assert (actual.dtype, actual.shape) == (case.dtype, exact.shape)
        if 0 in case.lengths:  # whose scores float32 rounds away beside the bias
            assert np.isfinite(actual).all()
            actual, exact = (each[np.array(case.lengths) > 0] for each in (actual, exact))
        assert relative_error(actual, exact) < roundings * TOLERANCES[case.dtype]


@pytest.mark.parametrize("case", MULTI_HEAD, ids=str)
@pytest.mark.sweep(every=3)
def test_multi_head_attention_matches_float64(case, gpu):
    assert_matches(case, gpu, 1)


@pytest.mark.parametrize("case", [case for case in MULTI_HEAD if case.dtype is F32 and 0 not in case.lengths], ids=str)
def test_the_cases_agree_with_onnxruntime(case):
    model, feeds, wanted = case.build()
    for actual, exact in zip(on_onnxruntime(model, feeds), wanted, strict=True):
        assert relative_error(actual, exact) < TOLERANCES[F32]


@pytest.mark.parametrize("case", ENCODERS, ids=str)
@pytest.mark.sweep(every=4)
def test_an_encoder_layer_matches_float64_in_the_rows_of_padding_too(case, gpu):
    assert_matches(case, gpu, 2)


@pytest.mark.parametrize(
    ("case", "route"),
    [(ENCODERS[2], "cublas"), (EncoderCase(F16, 12, 64, (101,)), "hopper_matvec"), (MANY_ROWS, "hopper_tiled")],
    ids=str,
)
def test_an_encoder_layer_on_each_cuda_route(case, route):
    assert_matches(case, need("cuda"), 2, routes={"matmul": route} if route else None)


def test_a_16_bit_gelu_is_rounded_once_at_every_number(gpu):
    x = np.arange(1 << 16, dtype=np.uint16).view(F16)
    x = x[np.isfinite(x)]
    g = Graph(20)
    (actual,) = runtime.InferenceSession(g.model(g.Gelu(g.like("x", x))), gpu, strict=True).run(None, {"x": x})
    exact = np.array([0.5 * each * math.erfc(-each / math.sqrt(2)) for each in x.tolist()])
    np.testing.assert_allclose(actual, exact, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 128), (64, 512)], ids=str)
def test_a_layer_has_no_pass_for_biases_activations_or_keys(shape, described):
    card = described(90)
    model, _, _ = EncoderCase(F16, 4, 64, (2,)).build()
    feeds = {"x": np.zeros((*shape, 256), F16), "mask": np.ones(shape, bool)}
    runtime.InferenceSession(model, strict=True).run(None, feeds)
    labels = [launch.label.partition(" (")[0].removeprefix("Add, ") for launch in card.plans[-1]]
    layer = ["MatMul", "GroupQueryAttention", "MatMul", "LayerNormalization", "MatMul", "MatMul", "LayerNormalization"]
    assert [label for label in labels if label != "keys before padding"] == layer
    assert ("keys before padding" in labels) == (shape[1] > 128)


def test_multi_head_attention_takes_the_fast_kernels_and_copies_nothing(described, nvrtc):
    card = described(90)
    routes = {7: "split_decode", 8: "hopper_prefill", 9: "split_decode", 12: "flash_prefill", 16: "generic_decode"}
    for index, route in routes.items():
        labels = set(labels_of(MULTI_HEAD[index], card)) - {"keys before padding", "MultiHeadAttention (merge)"}
        assert labels == {f"MultiHeadAttention ({route})"}
    assert "MultiHeadAttention (hopper_prefill)" in labels_of(MULTI_HEAD[15], card)  # whose heads are padded
    labels_of(ENCODERS[2], card)
    assert card.compile()


def test_a_bias_that_neither_shows_nor_hides_a_key_keeps_all_keys(webgpu):
    model, feeds, _ = MultiHeadCase(F32, 1, 8, 2, (140, 135), bias="padding").build()
    feeds["by_key"][1] = np.where(np.arange(140) < 135, -65503, -65504)
    actual = runtime.InferenceSession(model, webgpu, strict=True).run(None, feeds)[0]
    assert relative_error(actual, on_onnxruntime(model, feeds)[0]) < 3e-3  # float32 has steps of 0.004 at that bias


@pytest.mark.parametrize("mask_shape", [(2, 5), (2, 5, 5)], ids=str)
@pytest.mark.sweep(every=2)
def test_a_causal_mask_with_padding_gives_onnxruntimes_rows(mask_shape, gpu):
    """Also those of queries that see no key."""
    random, g = np.random.default_rng(0), Graph()
    feeds = {"x": random.standard_normal((2, 5, 16), F32), "marks": random.integers(-1, 3, mask_shape, np.int32)}
    feeds["marks"][0, ..., :2] = 0
    x, marks = (g.like(name, array) for name, array in feeds.items())
    attributes = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -20.0, **MICROSOFT}
    model = g.model(*g.MultiHeadAttention(x, x, x, None, marks, outputs=3, **attributes))
    results = runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)
    for actual, wanted in zip(results, on_onnxruntime(model, feeds), strict=True):
        assert relative_error(actual, wanted) < TOLERANCES[F32]


def test_heads_that_do_not_fit_are_refused(described):
    described(90)
    model, feeds, _ = replace(MULTI_HEAD[0], projection_bias=False).build()
    next(each for each in model.graph.node[-1].attribute if each.name == "num_heads").i = 5
    with pytest.raises(ValueError, match="does not hold 5 heads"):
        runtime.InferenceSession(model, strict=True).run(None, feeds)


def test_a_mask_of_lengths_runs_on_the_host(webgpu):
    g = Graph()
    feeds = {"x": np.linspace(0, 1, 48, dtype=F32).reshape(1, 3, 16), "lengths": np.array([2], np.int32)}
    x, lengths = (g.like(name, array) for name, array in feeds.items())
    model = g.model(g.MultiHeadAttention(x, x, x, None, lengths, num_heads=2, **MICROSOFT))
    session = runtime.InferenceSession(model, webgpu)
    assert relative_error(session.run(None, feeds)[0], on_onnxruntime(model, feeds)[0]) < TOLERANCES[F32]
    assert "key_padding_mask of lengths" in str(session.report()["host_nodes"])
