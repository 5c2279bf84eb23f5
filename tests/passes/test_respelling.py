"""Spellings that keep an attention's meaning must fuse. Those that change it must keep their results."""

from dataclasses import replace

import onnx_ir as ir
import pytest

import compiler
from runtime.ops.accuracy import relative_error
from tests.passes.spellings import SIZE, Layer, Spelling
from tests.support import on_onnxruntime

STEPS = [((0,), 9, 0), ((0, 0), 4, 8), ((0, 2, 5), 9, 0), ((0, 4), 1, 12)]
# For each twist: the status of the attention, and facts that must hold if it is fused.
TWISTS = {
    "alibi": ("fused", {"bias": "general"}),
    "faint bias": ("fused", {"bias": "general"}),
    "blocks end late": ("fused", {"bias": "general", "window": None}),
    "window opens late": ("fused", {"bias": "key padding", "window": 1500}),
    "rotary switches late": ("fused", {"rotary": "half"}),
    "keys turn differently": ("fused", {"rotary": None}),
    "halves turn differently": ("fused", {"rotary": None}),
    "rotary without a sign": ("fused", {"rotary": None}),
    "heads are tiled": ("fused", {"kv_heads": 4, "cache": "outside"}),
    "prefix": ("missed", {}),
    "sees one key ahead": ("missed", {}),
    "future opens late": ("missed", {}),
    "one token is seen by all": ("missed", {}),
    "mask is soft": ("missed", {}),
    "softmax over queries": ("missed", {}),
    "probabilities are an output": ("missed", {}),
    "small probabilities are dropped": ("missed", {}),
}


def optimized_alike(layer, steps):
    result = compiler.optimize(layer.model)
    for step in steps:
        feeds, real = layer.feeds(*step)
        (logits, *state), (wanted, *wanted_state) = (
            on_onnxruntime(m, feeds) for m in (ir.to_proto(result.model), layer.model)
        )
        assert relative_error(logits[real], wanted[real]) < 1e-5
        assert all(relative_error(a, b) < 1e-5 for a, b in zip(state, wanted_state, strict=True))
    (entry,) = (entry for entry in result.log if entry["pass"] == "attention")
    return entry


@pytest.mark.parametrize("seed", range(60))
def test_a_respelling_fuses(seed):
    how = Spelling.drawn(seed)
    entry = optimized_alike(Layer(how), STEPS)
    assert entry["status"] == "fused", (how, entry["reason"])
    facts = entry["facts"]
    assert facts["scale"] == pytest.approx(SIZE**-0.5)
    assert (facts["kv_heads"], facts["window"], facts["softcap"]) == (how.kv_heads, how.window, 2.0 * how.softcap), how
    assert (facts["mask"], facts["bias"], facts["cache"]) == (
        "causal",
        "key padding",
        "growing" if how.cache else "none",
    ), how
    assert facts["rotary_size"] == {None: 0, "partial": SIZE // 2}.get(how.rotary, SIZE), how


@pytest.mark.parametrize("twist", TWISTS)
def test_a_near_miss_is_named(twist):
    entry = optimized_alike(Layer(Spelling(), twist), [*STEPS, ((0, 3), 3, 1600)])
    status, facts = TWISTS[twist]
    assert entry["status"] == status, entry["reason"]
    assert facts.items() <= entry.get("facts", {}).items()
    assert status == "fused" or entry["hint"]


@pytest.mark.parametrize(("seed", "twist"), list(enumerate([*TWISTS] * 2)))
def test_a_twisted_respelling_keeps_its_results(seed, twist):
    how = replace(Spelling.drawn(1000 + seed), window=None)
    assert optimized_alike(Layer(how, twist), [*STEPS, ((0,), 3, 1600)])["status"] != "rejected"
