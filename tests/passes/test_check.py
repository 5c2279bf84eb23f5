"""The numeric check of a rewrite."""

import numpy as np
import onnx_ir as ir

import compiler
from runtime.ops.host import HostRegion
from tests.support import Graph, on_onnxruntime


def windowed_attention(window, heads=1):
    g = Graph()
    query, key, value = (g.input(name, np.float32, ["batch", heads, "tokens", 8]) for name in "qkv")
    positions = g.Range(0, g.Gather(g.Shape(query), 2), 1)
    distance = g.Sub(g.Unsqueeze(positions, [1]), positions)
    shown = g.And(g.GreaterOrEqual(distance, 0), g.Less(distance, window))
    scores = g.Where(shown, g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), -np.inf)
    return g.model(g.MatMul(g.Softmax(scores, axis=-1), value))


def test_a_long_window_without_a_cache_is_proved_and_not_run(monkeypatch):
    lengths = []
    run = HostRegion.run

    def recording_run(region, feeds):
        lengths.extend(max(array.shape, default=0) for array in feeds.values())
        return run(region, feeds)

    monkeypatch.setattr(HostRegion, "run", recording_run)
    (entry,) = [entry for entry in compiler.optimize(windowed_attention(5000)).log if entry["pass"] == "attention"]
    assert (entry["status"], entry["facts"]["window"]) == ("fused", 5000)
    assert max(lengths) < 100


def test_a_long_prefill_of_many_heads_is_skipped_with_a_note():
    log = compiler.optimize(windowed_attention(1000, heads=16)).log
    (entry,) = [entry for entry in log if entry["pass"] == "attention"]
    assert (entry["status"], entry["skipped_probes"]) == ("fused", {"past the window": "too large"})


def test_a_shorter_window_is_crossed():
    model = windowed_attention(300)
    result = compiler.optimize(model)
    assert [entry["skipped_probes"] for entry in result.log if entry["pass"] == "attention"] == [{}]
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal((1, 1, 310, 8), np.float32) for name in "qkv"}
    np.testing.assert_allclose(
        on_onnxruntime(ir.to_proto(result.model), feeds), on_onnxruntime(model, feeds), atol=1e-5
    )
