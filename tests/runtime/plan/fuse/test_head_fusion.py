"""Norms and gates that a decode kernel takes over, and those that it must leave alone."""

import pytest

import runtime
from runtime.ops.accuracy import relative_error
from tests.cases.head_cases import TAKEN, TWISTS
from tests.support import on_onnxruntime


@pytest.mark.parametrize(("build", "twist"), TWISTS)
@pytest.mark.sweep(every=6)
def test_results_are_those_of_onnxruntime(build, twist, gpu):
    model, feeds = build(twist)
    results = runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)
    for actual, wanted in zip(results, on_onnxruntime(model, feeds), strict=True):
        assert relative_error(actual, wanted) < 3e-6


@pytest.mark.parametrize(("build", "twist"), TAKEN)
def test_one_kernel_does_it_all(build, twist, described, nvrtc):
    card, (model, feeds) = described(90), build(twist)
    runtime.InferenceSession(model, strict=True).run(None, feeds)
    assert len([launch for launch in card.plans[0] if "cache" not in launch.label]) == 1
    assert card.compile()
