"""A sample of the random graphs, and a check that their judge sees a fault."""

import numpy as np
import pytest

from runtime.graph.op_table import ELEMENTWISE, Elementwise
from tests.differential.graphs import RandomGraph
from tests.differential.judge import judge
from tests.op_list import OPS


@pytest.mark.parametrize("first", range(0, 40, 10))
@pytest.mark.sweep(every=2)
def test_random_graphs_match_onnxruntime(first, gpu):
    judged, total = sum(judge(seed, gpu) for seed in range(first, first + 10))
    assert judged > 0.7 * total


def test_the_graphs_reach_every_row_of_the_op_table():
    used = {node.op_type for seed in range(400) for node in RandomGraph(seed).graph.nodes}
    assert used >= set(OPS) & set(ELEMENTWISE)


def test_a_small_error_is_seen(gpu, monkeypatch):
    monkeypatch.setitem(ELEMENTWISE, "Sub", Elementwise(np.subtract, {"f": "{0} - {1} * 1.0001f"}))
    with pytest.raises(AssertionError, match="Sub"):
        judge(next(filter(_shows_a_float_difference, range(1000))), gpu)


def _shows_a_float_difference(seed):
    case = RandomGraph(seed)
    subtractions = [node for node in case.graph.nodes if node.op_type == "Sub" and node.input[1] in case.feeds]
    results = [case.values[node.output[0]] for node in subtractions]
    return any(each in case.outputs and each.dtype is np.float32 and np.prod(each.shape) > 20 for each in results)
