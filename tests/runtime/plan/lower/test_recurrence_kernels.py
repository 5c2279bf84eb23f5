"""GatedDeltaNet on every route, against float64 and against onnxruntime's CPU kernel."""

import numpy as np
import pytest

import runtime
from runtime.ops.accuracy import relative_error
from tests.cases.recurrence_cases import F16, F32, RECURRENCES, RecurrenceCase
from tests.conftest import has_tensor_cores
from tests.support import BFLOAT16, TOLERANCES, on_onnxruntime, run_twice

BASELINE = {"bindings": 8, "float16": False, "subgroups": False}


def assert_close(results, wanted, case):
    for actual, exact in zip(results, wanted, strict=True):
        assert relative_error(actual, exact) < TOLERANCES[case.dtype]


@pytest.mark.parametrize("case", RECURRENCES, ids=str)
@pytest.mark.sweep(every=5)
def test_matches_float64_and_onnxruntime(case, gpu):
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, gpu, strict=True)
    first = run_twice(session, feeds)
    assert_close(first, wanted, case)
    chunked = has_tensor_cores(gpu) and case.dtype is not F32 and case.route != "recurrent"
    chunked &= "shared memory" not in str(session.report()["ruled_out"])  # which only some cards have enough of
    if gpu == "webgpu":
        is_prompt = max(case.lengths) > 1 and case.route != "recurrent"
        chunked = case.route == "chunked" or (is_prompt and not case.per_key and not case.capture)
    (route,) = session.report()["routes"].values()
    assert route.removeprefix("hopper_") == ("chunked" if chunked else "recurrent")
    if case.dtype is not BFLOAT16:
        assert_close(first[:2], on_onnxruntime(model, feeds)[:2], case)


@pytest.mark.parametrize(
    ("case", "limits"),
    [
        (RECURRENCES[-2], BASELINE),
        (RecurrenceCase(F32, (9, 9), capture=2), BASELINE),
        (RecurrenceCase(F16, (17, 17), (1, 1, 256, 8)), BASELINE),
        (RecurrenceCase(F32, (17, 17)), {"binding_bytes": 8192}),
        (RecurrenceCase(F32, (30, 0, 8), (1, 2, 10, 7), layout="ragged", gate="softplus", strong=True), BASELINE),
        (RecurrenceCase(F16, (17, 17), (1, 1, 256, 8), route="recurrent"), BASELINE),
    ],
    ids=["all features", "vectors", "large heads", "tensors in several bindings", "ragged chunks", "token by token"],
)
@pytest.mark.sweep(every=4)
def test_lowered_limits(case, limits, webgpu):
    model, feeds, wanted = case.build()
    session = runtime.InferenceSession(model, webgpu, strict=True, adapter_limits=limits)
    assert_close(session.run(None, feeds), wanted, case)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": np.int32([0, 9, 4, 12])}, "offsets|cu_seqlens"),
        ({"offsets": np.int32([0, 3, 7, 40])}, "offsets|cu_seqlens"),
        ({"offsets": np.int32([1, 3, 7, 12])}, "offsets|cu_seqlens"),
        ({"offsets": np.int32([0, 12])}, "cannot take"),
        ({"beta": np.zeros((11, 4), F32)}, "cannot take"),
    ],
)
def test_what_does_not_fit_is_refused(change, message, backend):
    model, feeds, _ = RecurrenceCase(F32, (3, 4, 5), layout="ragged").build()
    with pytest.raises(ValueError, match=message):
        runtime.InferenceSession(model, backend).run(None, feeds | change)
