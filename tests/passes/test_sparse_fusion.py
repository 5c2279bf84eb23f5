"""Selected keys in real exports and in other spellings: what fuses, that results stay, and what a step costs."""

from dataclasses import replace

import numpy as np
import pytest

import compiler
import runtime
from compiler.log_file import read_log
from compiler.result import log_path
from compiler.verify import compare
from runtime.generation.engine.limits import CHUNKS
from runtime.generation.engine.variants import Lengths
from runtime.generation.engine.whole_contexts import ContextSizer
from runtime.generation.lowering import StateKey
from runtime.graph import expr
from runtime.graph.interface import Interface
from runtime.graph.loading import load
from runtime.ops.accuracy import relative_error
from runtime.ops.routing import Target
from runtime.plan.codegen.launch import Launch
from runtime.plan.ir.graph import Graph
from tests import support
from tests.passes.sparse_spellings import PICKS, ByHeadLayer, SparseLayer, StaticSparseLayer
from tests.passes.spellings import Spelling
from tests.runtime.generation.test_generator import is_greedy

V4 = "dsa-deepseek-v4-csa"
BY_HEAD = "dsa-trap-minimax-per-head"
EXPORTS = {
    BY_HEAD: (2, {"selection": "mask", "selected": 12, "head_groups": 2, "heads": 2, "kv_heads": 1}),
    "dsa-deepseek-v32-mask": (2, {"selection": "mask", "selected": 8, "latent": 24, "kv_heads": 1, "head_size": 40}),
    V4: (2, {"selected": 11, "window": 8, "caches": 2, "sinks": True, "mode": "selected_only"}),
    "dsa-qwen4-hybrid-gather": (1, {"selection": "gather", "selected": 11, "kv_heads": 2}),
    "dsa-qwen4-mask": (2, {"selection": "mask", "selected": 11, "kv_heads": 2}),
}
# The slots of each query's list. None where they are as many as the keys.
FORMS = {
    **dict.fromkeys(("scatter", "additive", "from the end", "counts", "one-hot", "comparison", "zeroed"), PICKS),
    **dict.fromkeys(("narrow values", "attention op", "gather", "gather by index", "unsorted", "floor"), PICKS),
    "repeats": PICKS + 2,
    "two lists": 2 * PICKS,
    "blocks": 3 * PICKS,
    "window": PICKS + 6,
    "threshold": None,
    "first keys": None,
}
# The form, and why it cannot be fused, if it cannot.
TWISTS = {
    "far keys are hidden": ("scatter", None),
    "a late key is always seen": ("scatter", None),
    "a query may see no key": ("scatter", "no visible key"),
    "selects ahead": ("scatter", "later keys"),
    "future opens late": ("scatter", "later keys"),
    "index scores are added": ("scatter", "adds a bias"),
    "small probabilities are dropped": ("scatter", "used elsewhere"),
    "gathers twice": ("gather", "twice"),
}
# Twists that show only in FAR_STEP.
FAR_TWISTS = {
    "key 700 has a bias": ("window", "adds a bias"),
    "key 700 is zeroed": ("window", "set to zero"),
    "key 700 is never seen": ("zeroed", None),
    "one head also sees key 700": ("scatter", "heads select"),
    "query 700 sees no key": ("scatter", "no visible key"),
    "row 6 sees ahead": ("scatter", "later keys"),
    "row 6 gathers twice": ("gather", "twice"),
    "row 6 picks beyond int32": ("compared and zeroed", None),
    "token 37 is always seen": ("scatter", None),
    "a third pick hides its key": ("zeroed", None),
}
FAR_STEP = ([0, 1, 0, 0, 0, 0, 2], 8, 697)


def entries(log):
    return [entry for entry in log if entry["pass"] in ("sparse", "attention")]


def optimized_and_equal(layer, backend="cpu", steps=(([0, 0], 3, 0), ([0, 2, 5], 23, 0), ([0, 4], 1, 40)), roles=None):
    result = compiler.optimize(layer.model, roles=roles)
    session = runtime.InferenceSession(result.model, backend, strict=True)
    for step in steps:
        feeds, real = layer.feeds(*step)
        assert (
            relative_error(session.run(None, feeds)[0][real], support.on_onnxruntime(layer.model, feeds)[0][real])
            < 1e-5
        )
    (entry,) = entries(result.log)
    return entry


@pytest.mark.parametrize("name", EXPORTS)
def test_what_is_fused(name, exports):
    log = read_log(log_path(exports(name)[1]))
    count, facts = EXPORTS[name]
    assert [(entry["op"], entry["status"]) for entry in entries(log)] == [("DynamicSparseAttention", "fused")] * count
    assert facts.items() <= entries(log)[0]["facts"].items()
    assert [entry["facts"]["indexer"] for entry in entries(log)] == ["unfused" if name == BY_HEAD else "fused"] * count
    assert all("no later key is shown" in entry["proved"] for entry in entries(log))
    assert not any(entry["pass"] in ("shapes", "interface") for entry in log)
    marks = [
        n for n in load(exports(name)[1]).graph if n.op_type == "ScatterElements" and n.outputs[0].dtype.name == "BOOL"
    ]
    assert not marks, "the dense mask is still computed"


@pytest.mark.parametrize(
    ("form", "groups", "kv_heads", "folded"),
    [
        ("scatter", 2, 2, (2, 1)),
        ("scatter", 2, 4, (2, 2)),
        ("scatter", 4, 2, (4, 1)),
        ("scatter", 2, 1, (2, 1)),
        ("beside shared picks", 2, 2, (2, 1)),
        ("threshold", 2, 2, (2, 1)),
        ("gather", 2, 2, (2, 1)),
    ],
)
def test_heads_that_select_apart_are_folded_into_the_batch(form, groups, kv_heads, folded):
    entry = optimized_and_equal(ByHeadLayer(form, Spelling(kv_heads=kv_heads), groups=groups))
    assert entry["status"] == "fused", entry["reason"]
    assert (entry["facts"]["head_groups"], entry["facts"]["kv_heads"]) == folded


@pytest.mark.parametrize(
    ("form", "twist", "obstacle"),
    [
        ("scatter", "one head also sees key 700", "heads select different keys"),
        ("scatter", "the last group selects ahead", "later keys"),
        ("scatter", "sinks", "sinks cannot be folded"),
        ("gather", "the last group gathers twice", "twice"),
    ],
)
def test_heads_are_not_folded_unless_that_is_exact(form, twist, obstacle):
    entry = optimized_and_equal(ByHeadLayer(form, Spelling(), twist), steps=[FAR_STEP])
    assert entry["status"] == "missed" and obstacle in entry["reason"], entry["reason"]


def test_interleaved_groups_are_not_taken_for_runs_of_heads():
    entry = optimized_and_equal(ByHeadLayer("scatter", Spelling(), "groups are interleaved"))
    assert entry["status"] == "missed" or entry["facts"]["head_groups"] == 4


@pytest.mark.sweep()
def test_folded_heads_in_an_engine(backend, exports, monkeypatch):
    monkeypatch.setitem(CHUNKS, backend, 16)
    prompts = [np.random.default_rng(length).integers(3, 99, length).tolist() for length in (5, 19, 37)]
    with runtime.Engine(exports(BY_HEAD)[1], backend, max_context=48, max_requests=4, strict=True) as engine:
        replies = [engine.submit(prompt, max_new_tokens=6) for prompt in prompts]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert is_greedy(exports(BY_HEAD), prompt, list(reply.result().tokens))
    assert not any(
        Interface.read(load(exports(BY_HEAD)[1])).restrictions()[key] for key in ("not_chunked", "not_batched")
    )


def test_skip(exports):
    counts = compiler.optimize(exports("dsa-qwen4-mask")[0], skip=["dsa", "mha"]).log[-1]["after"]
    assert (counts["Softmax"], counts.get("DynamicSparseAttention")) == (2, None)


@pytest.mark.sweep()
def test_without_padding_the_op_adds_the_window_itself(backend, exports, tmp_path):
    result = compiler.optimize(exports(V4)[0], assume_unpadded=True)
    assert [(e["facts"]["mode"], e["facts"]["selected"]) for e in entries(result.log)] == [
        ("local_plus_selected", 3)
    ] * 2
    result.save(tmp_path / "model.onnx")
    paths = (exports(V4)[0], tmp_path / "model.onnx")
    assert compare(*paths, backend=backend, inputs=None, tolerance=None, quick=backend == "webgpu").passed


@pytest.mark.parametrize("form", FORMS)
def test_spellings_fuse(form):
    entry = optimized_and_equal(SparseLayer(form, Spelling()))
    assert entry["status"] == "fused", entry["reason"]
    assert entry["facts"]["selected"] == FORMS[form]
    assert "not a sum over heads" in entry["facts"]["indexer_unfused_because"]


@pytest.mark.parametrize("seed", range(12))
def test_the_attention_around_a_selection_may_be_spelled_in_any_way(seed):
    spelling = replace(Spelling.drawn(seed), softcap=False)
    entry = optimized_and_equal(SparseLayer(list(FORMS)[seed % 7], spelling))
    assert entry["status"] == "fused", (entry["reason"], spelling)


@pytest.mark.parametrize("form", ["blocks", "threshold", "narrow values", "window"])
@pytest.mark.sweep(only="threshold")
def test_lists_are_made_on_the_device(form, gpu):
    assert optimized_and_equal(SparseLayer(form, Spelling()), gpu)["status"] == "fused"


@pytest.mark.parametrize("twist", TWISTS)
def test_twists_keep_their_results(twist):
    form, obstacle = TWISTS[twist]
    entry = optimized_and_equal(SparseLayer(form, Spelling(), twist), steps=(([0, 3], 9, 0), ([0, 1], 4, 4000)))
    assert (entry["status"] == "fused") == (obstacle is None), entry["reason"]
    assert (obstacle or "") in entry["reason"]


@pytest.mark.parametrize("twist", FAR_TWISTS)
def test_twists_in_one_place_keep_their_results(twist):
    form, obstacle = FAR_TWISTS[twist]
    entry = optimized_and_equal(SparseLayer(form, Spelling(), twist), steps=[FAR_STEP])
    assert (entry["status"] == "fused") == (obstacle is None), entry["reason"]
    assert (obstacle or "") in entry["reason"]


def test_a_miss_gives_a_counterexample():
    (entry,) = entries(compiler.optimize(SparseLayer("scatter", Spelling(), "row 6 sees ahead").model).log)
    assert "row = 6" in entry["reason"]


@pytest.mark.parametrize("form", ["zeroed", "NaN is zeroed"])
def test_a_query_may_see_no_key_if_it_then_gives_zeros(form):
    entry = optimized_and_equal(SparseLayer(form, Spelling(), "query 700 sees no key"), steps=[FAR_STEP])
    assert "a query that sees no key gives zeros" in entry["proved"]


def test_a_selection_made_from_another_layers_past_requires_equal_pasts(exports):
    first, second = entries(read_log(log_path(exports("dsa-deepseek-v32-mask")[1])))
    assert {premise["kind"] for premise in first["requires"]} == {"binary", "at_least"}
    assert {premise["kind"] for premise in second["requires"]} == {"binary", "at_least", "equal"}


@pytest.mark.parametrize("form", ["scatter", "gather"])
def test_a_static_cache(form):
    steps = (([0, 2], 9, 0), ([0, 4], 2, 20))
    entry = optimized_and_equal(StaticSparseLayer(form, Spelling()), steps=steps, roles={"slots": "positions"})
    assert entry["status"] == "fused", entry["reason"]
    assert {"kind": "consecutive", "input": "slots"} in entry["requires"]


def test_a_softcap_is_not_dropped():
    assert "softcap" in optimized_and_equal(SparseLayer("scatter", Spelling(softcap=True)))["reason"]


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.sweep()
def test_generation_from_below_the_top_k_to_past_it(name, backend, exports):
    generator = runtime.Generator(exports(name)[1], backend, max_context=48, strict=True)
    prompt = [5, 17, 99]
    assert is_greedy(exports(name), prompt, list(generator.generate(prompt, 44)))
    assert generator.report()["replay"] == (backend != "cpu")


@pytest.mark.parametrize("name", EXPORTS)
def test_a_step_neither_rewrites_nor_copies_its_caches(name, exports):
    """Only the indexer's scores read more as the context grows."""
    model = load(exports(name)[1])
    short, long = ({"past": past, "sequence": 1} for past in (100, 100_000))
    sizer = ContextSizer(Graph(model), Interface.read(model), Target("cuda"), batch=1)
    (decode,) = sizer.usual(2**17, lambda _: None).decode
    (plan,) = decode.foresee(Lengths(np.array([100_000, 100]), np.array([1, 1])))
    touched = set()
    for launch in (launch for launch in plan.launches if isinstance(launch, Launch)):
        state = {
            b.key.name: w
            for b, w in zip(launch.buffers, launch.writable, strict=True)
            if b.kind == "external" and isinstance(b.key, StateKey)
        }
        if expr.evaluate(launch.groups, short) != expr.evaluate(launch.groups, long):
            assert all("indexer" in name and not written for name, written in state.items()), (launch.label, state)
        touched |= {name for name, written in state.items() if written}
    assert touched >= {name for name, port in Interface.read(model).inputs.items() if port.grows}
