"""What is fused of an indexer, and what that costs in launches and memory. No test here needs a device."""

import math
import random
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.graph import expr
from runtime.plan.ir import scalar
from runtime.plan.ir.graph import Graph
from runtime.plan.ir.scalar import apply
from runtime.plan.lower.indexer.visibility import RowMask
from tests.cases.indexer_cases import F16, F32, LOWEST, IndexerCase
from tests.passes.sparse_spellings import SparseLayer
from tests.passes.spellings import Spelling

V32 = IndexerCase(F16, 1, 32768, 2048, heads=64, size=128)
BOTH = ["Indexer (generic_indexer)", "Indexer (select, list)"]
SEARCHING = ["Indexer (generic_indexer)", "Indexer (select)", "Indexer (list)"]


def planned(case, **options):
    """Of zeros, which take no memory until they are read."""
    feeds = replace(case, queries=1, keys=1).feeds()
    lengths = dict.fromkeys(("q", "w", "count"), case.queries) | dict.fromkeys(("k", "keep"), case.keys)
    feeds = {name: np.zeros((1, lengths[name], *array.shape[2:]), array.dtype) for name, array in feeds.items()}
    session = runtime.InferenceSession(case.model(**options).SerializeToString(), strict=True)
    session.run(None, feeds)
    return session


@pytest.mark.parametrize(
    ("architecture", "case", "route"),
    [
        (90, V32, "tensor_indexer"),
        (90, replace(V32, queries=512), "hopper_indexer"),
        (90, replace(V32, dtype=F32), "generic_indexer"),
        (80, replace(V32, queries=512, form="qwen4"), "tensor_indexer"),
        (75, replace(V32, keys=9000, form="v4"), "generic_indexer"),
    ],
)
def test_an_indexer_is_two_launches(architecture, case, route, described):
    card = described(architecture)
    assert list(planned(case).report()["routes"].values()) == [route]
    assert [launch.label for launch in card.plans[-1]] == [f"Indexer ({route})", "Indexer (select, list)"]


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_a_long_row_has_several_blocks(architecture, described, nvrtc):
    card = described(architecture)
    planned(replace(V32, keys=131072))
    assert expr.evaluate(card.plans[-1][1].groups, {}) >= 8
    assert card.compile()


def test_a_chunk_needs_memory_for_its_scores_and_little_else(described):
    described(90)
    for keys in (16000, 160000):
        (executable,) = planned(replace(V32, queries=2048, keys=keys)).executor.executables
        scores = 4 * math.prod(executable.plan.limits.values())  # of the queries, and of the keys with room to grow
        assert scores < executable.plan.arena_bytes < scores + (128 << 20)


def test_a_route_is_pinned_in_the_file(described):
    described(90)
    case = IndexerCase(F16, 2, 40, 4, ending="sorted")
    session = runtime.InferenceSession(compiler.optimize(case.model(), routes={"indexer": "generic_indexer"}).model)
    session.run(None, case.feeds())
    assert list(session.report()["routes"].values()) == ["generic_indexer"]


def test_the_report_says_why_scores_are_not_fused(described):
    described(90)
    session = runtime.InferenceSession(compiler.optimize(SparseLayer("scatter", Spelling()).model).model)
    session.run(None, SparseLayer("scatter", Spelling()).feeds([0], 9, 0)[0])
    report = session.report()
    (node,) = (node for node, route in report["routes"].items() if route == "unfused")
    assert report["ruled_out"][node]["tensor_indexer"] == "its scores are not a sum over heads of rectified products"


def test_scores_of_heads_that_are_read_elsewhere_are_computed(described):
    card = described(90)
    planned(IndexerCase(F16, 2, 40, 4, ending="sorted"), shows_heads=True)
    assert not any("Indexer" in launch.label for launch in card.plans[-1])


@pytest.mark.parametrize(
    ("name", "labels"),
    [("dsa-deepseek-v4-csa", BOTH), ("dsa-deepseek-v32-mask", SEARCHING), ("dsa-qwen4-mask", SEARCHING)],
)
def test_the_indexers_of_real_exports(name, labels, described, exports):
    card = described(90)
    generator = runtime.Generator(exports(name)[1], max_context=200)
    list(generator.generate([1, 2, 3], 2))
    assert list(generator.report()["routes"].values()).count("generic_indexer") == 2
    for plan in card.plans:
        assert [launch.label for launch in plan if launch.label.startswith("Indexer")] == 2 * labels


@pytest.mark.parametrize(
    ("form", "twist", "is_ordered", "reads_scores"),
    [
        ("scatter", None, False, False),
        ("gather", None, False, False),
        ("from the end", None, False, False),
        ("repeats", None, True, True),  # of the best two
        ("threshold", None, True, True),
        ("zeroed", "a third pick hides its key", True, False),
    ],
)
def test_the_order_of_picks_is_dropped_only_where_it_is_immaterial(form, twist, is_ordered, reads_scores):
    model = compiler.optimize(SparseLayer(form, Spelling(), twist).model).model
    (indexer,) = Graph(model).indexers.by_top_k.values()
    assert indexer.is_ordered == is_ordered
    assert is_ordered or indexer.reads_scores == reads_scores


def drawn_condition(draw, key, depth):
    if depth == 0:
        sides = [scalar.dim(draw.randint(-3, 3) * key + draw.randint(-9, 9)), scalar.dim(draw.randint(-20, 20))]
        return apply(draw.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]), *draw.sample(sides, 2))
    first, second = (drawn_condition(draw, key, depth - 1) for _ in range(2))
    return draw.choice([apply("And", first, second), apply("Or", first, second), apply("Not", first)])


def test_keys_are_taken_for_hidden_only_if_they_are():
    key = expr.index("key", 40)
    buffer = scalar.Buffer(ir.DataType.FLOAT, 40)
    score = scalar.load(buffer, key)
    found = 0
    for seed in range(400):
        draw = random.Random(seed)
        masked = score
        for _ in range(draw.randint(1, 2)):
            seen = drawn_condition(draw, key, draw.randint(0, 2))
            fill = scalar.constant(draw.choice([-math.inf, LOWEST, -5.0]))
            added = masked + apply("Where", seen, scalar.constant(0), fill)
            masked = draw.choice([apply("Where", seen, masked, fill), added])
        if tail := RowMask(masked, score=score, key=key).hidden_tail():
            at = [scalar.Substitution({expr.as_atom(key): t}, lambda *_: scalar.constant(-7)) for t in range(40)]
            row = [each.scalar(masked).data for each in at]
            assert set(row[max(tail.start.data, 0) :]) <= {tail.value.data}, seed
            assert min(row) >= tail.value.data, seed
            found += tail.start.data < 40
    assert found > 80
