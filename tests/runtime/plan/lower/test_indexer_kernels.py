"""The fused indexer on every route: the picks of float64 under ONNX's tie rule, with the same bits on each run."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import runtime
from tests.cases.indexer_cases import F16, F32, INDEXERS, LARGE_INDEXERS, LOWEST, IndexerCase
from tests.conftest import need
from tests.support import on_onnxruntime, run_twice

BASELINE = {"bindings": 8, "float16": False, "int64": False, "subgroups": False}


def assert_picks_are_the_best(case, feeds, results):
    scores = case.exact(feeds).reshape(-1, case.keys)
    ranking = np.argsort(-scores, axis=1, kind="stable")[:, : case.k]
    first, second = (each.reshape(len(scores), -1) for each in results)
    if case.ending != "list":
        assert np.array_equal(second, ranking if case.ending == "sorted" else np.sort(ranking))
        assert np.array_equal(first, np.take_along_axis(scores, second, 1))
        return
    for row, best, indices, (count,) in zip(scores, ranking, first, second, strict=True):
        wanted = np.sort(best[row[best] > LOWEST])
        assert count == len(wanted)
        assert (indices[count:] == -1).all()
        if case.data == "normal" and count:  # rounding decides between scores that are all but equal
            assert (np.diff(indices[:count]) > 0).all()
            assert row[indices[:count]].min() >= row[wanted].min() - 3e-6 * np.abs(row[wanted]).max()
        else:
            assert np.array_equal(indices[:count], wanted)


def check(case, backend, **settings):
    feeds = case.feeds()
    session = runtime.InferenceSession(case.model().SerializeToString(), backend, strict=True, **settings)
    assert_picks_are_the_best(case, feeds, run_twice(session, feeds))
    (route,) = session.report()["routes"].values()
    assert route.endswith("_indexer")
    assert session.report()["launches"] <= (3 if case.ending == "list" else 5)
    return session


def test_the_reference_is_onnxruntimes():
    case = INDEXERS[4]
    assert_picks_are_the_best(case, case.feeds(), on_onnxruntime(case.model(), case.feeds()))


@pytest.mark.parametrize("case", INDEXERS, ids=str)
@pytest.mark.sweep(only="form=v4|keys first|ending=sorted|131072")
def test_matches_float64(case, gpu):
    check(case, gpu)


def test_nothing_is_scored_while_all_visible_keys_are_selected(gpu):
    """The scores start as NaN. Queries see from 61 to 260 keys, and the first 128 see no more than they select."""
    case = IndexerCase(F16, 200, 260, 188, heads=16)
    session = check(case, gpu)
    executable = session.executor.executables[-1]
    buffer = executable.plan.launches[0].kernel.arrays["scores"].buffer
    (recipe,) = session.report()["recipes"].values()
    pitch = executable.plan.launches[0].kernel.options.pitch
    scores = executable.device.read(executable.spans[buffer], np.dtype(F32), (case.queries, pitch))
    assert recipe["scores"]["bytes"] >= scores.nbytes
    assert np.isnan(scores[:128]).all()
    assert np.isnan(scores[128:192, 256:]).all(), "these are hidden"
    assert np.isfinite(scores[128:, :189]).all()


@pytest.mark.sweep()
def test_a_node_for_the_host_may_lie_among_an_indexers(webgpu):
    case = replace(INDEXERS[0], ending="sorted")
    model = case.model()
    nodes = list(model.graph.node)
    position = [node.op_type for node in nodes].index("Relu")
    nodes.insert(position, onnx.helper.make_node("Hardmax", ["w"], ["other"]))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.output.add(name="other")
    session = runtime.InferenceSession(model.SerializeToString(), webgpu)
    assert_picks_are_the_best(case, case.feeds(), session.run(None, case.feeds())[:2])
    assert all("the host" in reason for reason in session.report()["ruled_out"][nodes[-1].name].values())


@pytest.mark.sweep()
def test_the_least_adapter(webgpu):
    check(INDEXERS[2], webgpu, adapter_limits=BASELINE)


@pytest.mark.parametrize("route", [None, "tensor_indexer", "generic_indexer"])
@pytest.mark.parametrize("case", LARGE_INDEXERS, ids=str)
def test_large_sizes_on_cuda(case, route):
    check(case, need("cuda"), routes=route and {"indexer": route})
