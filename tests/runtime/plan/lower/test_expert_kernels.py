"""MoE, QMoE and MoEGroupRouter on every route, against float64 and against onnxruntime's CPU kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper

import runtime
from runtime.ops.accuracy import relative_error
from runtime.ops.moe import reference
from runtime.ops.moe.group_router import GroupRouter
from tests.cases.expert_cases import EXPERTS, F16, F32, GPT_OSS, ExpertsCase, group_router
from tests.conftest import need
from tests.support import TOLERANCES, on_onnxruntime, run_twice

pytestmark = pytest.mark.filterwarnings("ignore:the route and recipe metadata")
BASELINE = {"bindings": 8, "float16": False, "int64": False, "subgroups": False}


def assert_each_token_is_close(actual, exact, case):
    assert max(map(relative_error, actual, exact)) < TOLERANCES[case.dtype]


@pytest.mark.parametrize("case", [case for case in EXPERTS if case.runs_on_onnxruntime], ids=str)
def test_the_reference_is_onnxruntimes(case):
    model, feeds, exact = case.build()
    assert_each_token_is_close(on_onnxruntime(onnx.load_from_string(model), feeds)[0], exact, case)


@pytest.mark.parametrize("case", EXPERTS, ids=str)
@pytest.mark.sweep(only="ties-?]|k=1-width=136|2880-alpha|float32-12-")
def test_matches_float64(case, gpu):
    model, feeds, exact = case.build()
    (output,) = run_twice(runtime.InferenceSession(model, gpu, strict=True), feeds)
    assert_each_token_is_close(output, exact, case)


@pytest.mark.parametrize(
    ("case", "binding_bytes"),
    [
        (ExpertsCase(F16, 1, experts=3, **GPT_OSS), 8192),
        (ExpertsCase(F16, 60, experts=5, **GPT_OSS), 32768),
        (ExpertsCase(F16, 3, bits=4, block=16, zero_points=True, **GPT_OSS), 4096),
        (ExpertsCase(F32, 90, experts=2, k=1, activation="silu", gating="separate"), 12288),
    ],
    ids=["an expert in two bindings", "two experts in each", "quantized", "the tokens in two"],
)
@pytest.mark.sweep(every=4)
def test_weights_span_bindings(case, binding_bytes, webgpu):
    model, feeds, exact = case.build()
    limits = BASELINE | {"binding_bytes": binding_bytes}
    session = runtime.InferenceSession(model, webgpu, strict=True, adapter_limits=limits)
    assert_each_token_is_close(session.run(None, feeds)[0], exact, case)


@pytest.mark.parametrize("route", ["tensor_grouped", "generic"])
@pytest.mark.parametrize("case", [EXPERTS[index] for index in (1, 2, 4, 13, 17)], ids=str)
def test_the_cuda_routes_of_older_cards(case, route):
    model, feeds, exact = case.build()
    session = runtime.InferenceSession(model, need("cuda"), strict=True, routes={"moe": route})
    assert_each_token_is_close(run_twice(session, feeds)[0], exact, case)


def as_older_files_have_it(case):
    """With an input of rank 3, and weights that are declared transposed. Their bytes keep their order."""
    serialized, feeds, exact = case.build()
    model = onnx.load_from_string(serialized)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["b", "s", case.hidden]))
    per_byte = 8 // case.bits
    for weight in model.graph.initializer:
        if weight.name in ("fc1", "fc2"):
            weight.dims[1:] = per_byte * weight.dims[2], weight.dims[1] // per_byte
    return model, feeds | {"x": feeds["x"].reshape(3, 4, -1)}, exact


@pytest.mark.sweep()
def test_older_files(gpu):
    case = ExpertsCase(F32, 12, bits=8)
    model, feeds, exact = as_older_files_have_it(case)
    for (output,) in (runtime.InferenceSession(model, gpu, strict=True).run(None, feeds), on_onnxruntime(model, feeds)):
        assert_each_token_is_close(output.reshape(12, -1), exact, case)
    model, feeds, _ = as_older_files_have_it(ExpertsCase(F32, 12, bits=4))  # which onnxruntime reads in another way
    with pytest.raises(ValueError, match="no kernel takes packed weights whose shapes are transposed"):
        runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)


def test_a_token_without_finite_scores_spoils_no_other(gpu):
    case = ExpertsCase(F16, 3, scores="ties")
    model, feeds, exact = case.build()
    feeds["scores"][1] = np.nan
    session = runtime.InferenceSession(model, gpu, strict=True)
    assert_each_token_is_close(session.run(None, feeds)[0][::2], exact[::2], case)
    assert session.run(None, {name: array[:0] for name, array in feeds.items()})[0].shape == (0, case.hidden)


@pytest.mark.parametrize(
    ("architecture", "case", "route"),
    [
        (90, EXPERTS[0], "matvec"),
        (90, EXPERTS[4], "hopper_grouped"),
        (90, EXPERTS[5], "generic"),
        (80, EXPERTS[3], "matvec"),
        (80, EXPERTS[4], "tensor_grouped"),
        (90, ExpertsCase(F16, 9, bits=4, block=32, hidden=64, zero_points=True), "tensor_grouped"),
        (80, ExpertsCase(F16, 1, bits=4, block=32, hidden=64, zero_points=True), "matvec"),
        (90, ExpertsCase(F16, 1, bits=4, hidden=64, router_weights=True), "generic_matvec"),
        (75, EXPERTS[0], "generic_matvec"),
        (75, EXPERTS[2], "generic"),
    ],
)
def test_cuda_routes_compile(architecture, case, route, described, nvrtc):
    device = described(architecture)
    model, feeds, _ = case.build()
    session = runtime.InferenceSession(model, "cuda", strict=True)
    session.run(None, feeds)
    assert session.report()["routes"] == {"y": route}
    assert device.compile()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 7}, "k is 7, and there are 6 experts"),
        ({"activation_type": "relu"}, "the weights of fc1 must have 768 elements for each of 6 experts"),
        ({"block_size": 32}, "blocks of 32 do not divide both 48 and 32"),
        ({"use_sparse_mixer": 1}, "no kernel takes use_sparse_mixer"),
        ({"weights_prepacked": 1}, "no kernel takes prepacked weights"),
    ],
)
def test_what_does_not_fit_is_refused(changes, message, webgpu):
    model, feeds, _ = ExpertsCase(bits=4, block=16).build(**changes)
    with pytest.raises(ValueError, match=message):
        runtime.InferenceSession(model, webgpu, strict=True).run(None, feeds)


def test_a_pin_holds_for_quantized_experts_too(described):
    described(90)
    for case in (ExpertsCase(F16), ExpertsCase(F16, bits=4)):
        model, feeds, _ = case.build()
        session = runtime.InferenceSession(model, "cuda", routes={"moe": "generic"})
        session.run(None, feeds)
        assert session.report()["routes"] == {"y": "generic"}


@pytest.mark.parametrize("ties", [False, True])
def test_group_router(ties, backend):
    router = GroupRouter(experts=24, top_k=5, groups=4, top_groups=2, summed=2)
    random = np.random.default_rng(0)
    logits = random.standard_normal((2, 9, 24)).astype(F32)
    bias = random.uniform(-0.2, 0.2, 24).astype(F32)
    if ties:
        logits, bias = np.sign(logits), np.zeros_like(bias)
    model = group_router(bias)
    (scores,) = runtime.InferenceSession(model, backend, strict=backend != "cpu").run(None, {"z": logits})
    np.testing.assert_allclose(scores, reference.route_by_group(router, logits.reshape(18, 24), bias), atol=1e-5)
