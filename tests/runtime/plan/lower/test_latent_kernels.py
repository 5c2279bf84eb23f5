"""Latent attention, dense and sparse, and products by head: against float64, with poisoned outputs."""

import pytest

import runtime
from runtime.errors import BackendError
from runtime.ops.accuracy import relative_error
from tests.cases.latent_cases import BY_HEAD, F16, F32, LATENT, SPARSE_LATENT, NarrowValuesCase, SideBySideCase
from tests.conftest import need
from tests.support import TOLERANCES, on_onnxruntime, run_twice

BASELINE = {"bindings": 8, "float16": False, "subgroups": False}


def assert_matches(case, backend, **options):
    """Returns the route."""
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, backend, strict=True, **options)
    for actual, exact in zip(run_twice(session, feeds)[:2], wanted, strict=False):
        assert actual.dtype == case.dtype
        assert relative_error(actual, exact) < TOLERANCES[case.dtype]
    (route,) = session.report()["routes"].values()
    return route


@pytest.mark.parametrize("case", [*LATENT, *SPARSE_LATENT[2:]], ids=str)
@pytest.mark.sweep(every=4)
def test_attention_on_webgpu(case, webgpu):
    assert assert_matches(case, webgpu) == "latent"


@pytest.mark.parametrize("route", ["hopper_latent", "tensor_latent", "generic_latent"])
@pytest.mark.parametrize("case", [*LATENT, *SPARSE_LATENT], ids=str)
def test_attention_on_cuda(case, route):
    try:
        assert assert_matches(case, need("cuda"), routes={"gqa": route, "dsa": route}) == route
    except BackendError as error:
        if route == "generic_latent" or "cannot serve node" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("case", [LATENT[6], SPARSE_LATENT[4]], ids=str)
@pytest.mark.sweep(every=2)
def test_baseline_limits(case, webgpu):
    assert assert_matches(case, webgpu, adapter_limits=BASELINE) == "latent"


def test_the_reference_agrees_with_onnxruntime():
    model, feeds, wanted = LATENT[8].build()
    assert relative_error(on_onnxruntime(model, feeds)[0], wanted[0]) < TOLERANCES[F32]


@pytest.mark.parametrize("case", BY_HEAD, ids=str)
@pytest.mark.sweep(every=3)
def test_products_by_head(case, gpu):
    assert assert_matches(case, gpu).endswith("_by_head")


def test_a_cache_that_the_graph_grows_is_read_in_place(gpu):
    assert assert_matches(NarrowValuesCase(F16), gpu) == "in_place_decode"


def test_independent_norms_share_a_launch_and_so_do_maps(gpu):
    model, feeds, wanted = SideBySideCase().build()
    session = runtime.InferenceSession(model, gpu, strict=True)
    for actual, exact in zip(run_twice(session, feeds), wanted, strict=True):
        assert relative_error(actual, exact) < TOLERANCES[F32]
    assert session.report()["launches"] == 2
