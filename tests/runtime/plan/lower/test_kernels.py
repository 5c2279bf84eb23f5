"""Every kernel against a higher-precision reference, on awkward sizes, with poisoned outputs."""

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from tests.cases import op_cases
from tests.cases.kernel_cases import ATTENTION, F16, F32, MATMULS, NORMS, AttentionCase, MatmulCase
from tests.conftest import has_tensor_cores, need
from tests.support import TOLERANCES, on_onnxruntime, run_twice


@pytest.mark.parametrize("case", [*ATTENTION, *MATMULS, *NORMS], ids=str)
@pytest.mark.sweep(every=4)
def test_matches_float64(case, gpu):
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, gpu, strict=True)
    first = run_twice(session, feeds)
    for actual, exact in zip(first, wanted, strict=True):
        assert actual.dtype == case.dtype
        assert relative_error(actual, exact) < TOLERANCES[case.dtype]


@pytest.mark.parametrize(("shared_bytes", "stages"), [(16 << 10, 1), (32 << 10, 2)])
@pytest.mark.sweep()
def test_large_tiles_take_the_stages_that_fit(shared_bytes, stages, webgpu):
    model, feeds, (wanted,) = MatmulCase(F16, 300, 76, 16_500, route="tiled").build()
    session = runtime.InferenceSession(model, webgpu, strict=True, adapter_limits={"shared_bytes": shared_bytes})
    (actual,) = run_twice(session, feeds)
    assert session.executor.executables[-1].plan.launches[-1].kernel.options.stages == stages
    assert relative_error(actual, wanted) < TOLERANCES[F16]


@pytest.mark.parametrize(
    "case", [c for c in ATTENTION if c.dtype is F32 and c.size % 16 == 0 and c.tokens == 1], ids=str
)
def test_reference_agrees_with_onnxruntime(case):
    model, feeds, wanted = case.build()
    assert relative_error(on_onnxruntime(model, feeds)[0], wanted[0]) < TOLERANCES[F32]


@pytest.mark.parametrize(("tokens", "past"), [(1, 20_000), (9, 60_000), (9, 70_000), (3, 70_000)])
@pytest.mark.sweep(every=4)
def test_long_context(tokens, past, gpu):
    """Mesa's software adapter cuts long loops short, so there the longest prompt has to go to the host."""
    model, feeds, wanted = AttentionCase(F32, 2, 1, 128, tokens, (past,)).build()
    session = runtime.InferenceSession(model, gpu)
    assert relative_error(session.run(None, feeds)[0], wanted[0]) < 1e-5
    assert bool(session.report()["host_nodes"]) == (
        "llvmpipe" in session.report()["device"] and (tokens, past) == (9, 70_000)
    )


@pytest.mark.parametrize(
    ("case", "routes"),
    [
        (ATTENTION[0], {"cuda": "split_decode", "webgpu": "split_decode"}),
        (ATTENTION[5], {"cuda": "generic", "webgpu": "split_decode"}),
        (ATTENTION[8], {"cuda": "flash_prefill", "webgpu": "tiled_prefill"}),
        (ATTENTION[11], {"cuda": "generic", "webgpu": "tiled_prefill"}),
        (ATTENTION[12], {"cuda": "generic", "webgpu": "split_verify"}),
        (ATTENTION[24], {"cuda": "split_verify", "webgpu": "split_verify"}),
    ],
    ids=str,
)
def test_route_taken(case, routes, gpu):
    model, feeds, _ = case.build()
    session = runtime.InferenceSession(model, gpu)
    session.run(None, feeds)
    wanted = "generic" if routes[gpu] == "flash_prefill" and not has_tensor_cores(gpu) else routes[gpu]
    assert list(session.report()["routes"].values()) == [wanted]


@pytest.mark.parametrize(
    "case", [MatmulCase(F16, 128, 2056, 2056), MatmulCase(F16, 128, 520, 9000, layer=True)], ids=str
)
def test_a_plan_for_many_rows_serves_few(case):
    """On compute capability 9.0 the kernel has another form for those."""
    backend = need("cuda")
    model, feeds, (exact,) = case.build()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "rows"
    session = runtime.InferenceSession(model, backend, strict=True)
    for rows in (128, 65, 64, 33, 3):
        (actual,) = run_twice(session, {"x": feeds["x"][:, :rows]})
        assert relative_error(actual, exact[:, :rows]) < TOLERANCES[F16]
    assert len(session.executor.executables) == 1


def test_a_decode_mlp_is_two_launches(gpu):
    model, feeds, _ = MatmulCase(F32, 1, 264, 72, layer=True).build()
    session = runtime.InferenceSession(model, gpu)
    session.run(None, feeds)
    assert session.report()["launches"] == 2


@pytest.mark.parametrize("name", op_cases.CASES)
def test_generated_kernels_match_onnxruntime(name, gpu):
    model = op_cases.build(name)
    results = runtime.InferenceSession(model, gpu, strict=True).run(None, op_cases.FEEDS)
    for actual, wanted in zip(results, on_onnxruntime(model, op_cases.FEEDS), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert np.array_equal(actual, wanted) if actual.dtype.kind != "f" else relative_error(actual, wanted) < 1e-5
