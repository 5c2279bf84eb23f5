"""Routes and recipes: their bounds, that kernels keep to them, pins, and metadata that cannot be used."""

import json
import random
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.backends.described import DEVICES
from runtime.graph import expr
from runtime.graph.loading import load
from runtime.ops import matmul
from runtime.ops.accuracy import relative_error
from runtime.ops.contracts import CONTRACTS
from runtime.ops.metadata import derive, fused_nodes
from runtime.ops.routing import RECIPE_KEY, ROUTE_KEY
from runtime.ops.shape_rules import analyse
from runtime.plan import arena
from runtime.plan.ir.kernel import Gemm
from runtime.plan.planner import Planner
from runtime.session.sample_feeds import sample_feeds
from runtime.session.workspace import Workspace
from tests.cases.encoder_cases import MultiHeadCase
from tests.cases.expert_cases import EXPERTS, ExpertsCase
from tests.cases.kernel_cases import ATTENTION, F16, F32, MATMULS, AttentionCase
from tests.cases.latent_cases import LatentCase, NarrowValuesCase
from tests.cases.recurrence_cases import RECURRENCES, RecurrenceCase
from tests.cases.schema_cases import WITH_ONNXRUNTIME, WITH_REFERENCE, SchemaCase, evicting
from tests.cases.sparse_cases import SELECTIONS, SparseCase
from tests.null_device import null_device
from tests.support import LLAMA, on_onnxruntime

CASES = [*ATTENTION, *WITH_ONNXRUNTIME, *WITH_REFERENCE, *SELECTIONS, *RECURRENCES]
GUARD = 256
TARGETS = [target for target in DEVICES.values() if target.architecture <= 90]  # later cards take the routes of 8.0


def drawn(chance):
    """A call of a fused op, with its batch and its longest length."""
    dtype, batch, tokens = chance.choice((F16, F32)), chance.choice((1, 1, 2, 5)), chance.choice((1, 1, 2, 17, 70))
    past, kind = chance.choice((0, 30, 127, 129, 700)), chance.randrange(4)
    if kind == 0:
        heads = chance.choice(((1, 1), (8, 2), (7, 1), (32, 1)))
        case = AttentionCase(
            dtype, *heads, chance.choice((8, 20, 64, 128)), tokens, (past,) * batch, window=chance.choice((None, 50))
        )
    elif kind == 1:
        features = " ".join(chance.sample(("norm", "rotary", "sink", chance.choice(("int8", "int4", "float8"))), 2))
        attributes = chance.choice(({}, {"qk_output": 2}, evicting(1)))
        case = SchemaCase(tokens, (past + tokens,) * batch, past + tokens, features, None, attributes, dtype)
    elif kind == 2:
        case = replace(chance.choice([c for c in SELECTIONS if not c.features]), tokens=tokens, pasts=(past,) * batch)
    else:
        case = RecurrenceCase(dtype, (tokens,) * batch)
    return case, batch, past + tokens


def drawn_multi_head(chance):
    if chance.random() < 0.15:
        return AttentionCase(F16, 2, 2, 64, 70, (0,), causal=False), 1, 70
    dtype, size = chance.choice(((F16, 20), (F16, 64), (F32, 264)))
    queries, keys = chance.choice((1, 70)), chance.choice((70, 700))
    return MultiHeadCase(dtype, 2, size, queries, (keys, keys), chance.choice(("token", "head"))), 2, max(queries, keys)


def drawn_prompt(chance):
    tokens = chance.choice((9, 70))
    return AttentionCase(F16, 4, 2, 64, tokens, (700,)), 1, 700 + tokens


def drawn_experts(chance):
    dtype, tokens = chance.choice((F16, F16, F32)), chance.choice((1, 3, 70))
    return ExpertsCase(dtype, tokens, hidden=32, bits=chance.choice((0, 4))), 1, tokens


def drawn_latent(chance):
    dtype, tokens, past = chance.choice((F16, F32)), chance.choice((1, 3, 70)), chance.choice((30, 129))
    heads, size = chance.choice((2, 70)), chance.choice((48, 128))
    dense = LatentCase(dtype, heads, (size - 16, 16), tokens, (past,))
    sparse = SparseCase(dtype, (heads, 1, size), tokens, (past,), 99, 0, "same")
    return chance.choice((dense, dense, sparse, sparse, NarrowValuesCase(dtype))), 2, 151 + past + tokens


def test_the_bound_holds_for_every_route_and_shape():
    """What the planner allocates on described devices, against the metadata for limits that cover the call."""
    chance, seen = random.Random(0), set()
    counts = {drawn: 260, drawn_experts: 110, drawn_latent: 70, drawn_multi_head: 150, drawn_prompt: 60}
    for draw in Counter(counts).elements():
        case, batch, length = draw(chance)
        target, (model, feeds, _) = chance.choice(TARGETS), case.build()
        loaded = load(model)
        (node,) = fused_nodes(loaded)
        names = [r.name for r in CONTRACTS[node.op_type].routes if r.backend == target.backend]
        pinned = chance.choice([None, None, names[-1]])
        with null_device(target):
            session = runtime.InferenceSession(model, routes={node.op_type: pinned} if pinned else None)
        session.run(None, feeds)
        limits = max(session.executor.executables[-1].plan.limits.values(), default=1)
        most = {"max_batch": 2 * batch, "max_context": 2 * max(limits, length)}  # a plan leaves room to grow
        recipe = derive(analyse(loaded), node, pinned=pinned, **most)[1]["backends"][target.backend]
        report = session.report()
        if route := report["routes"].get(node.name):
            needed = sum(region["bytes"] for region in report["recipes"][node.name].values())
            assert needed <= recipe["routes"][route]["bound"] <= recipe["bound"], (case, route)
            assert route in recipe["reachable"]
            seen.add((node.op_type, target.backend, route))
    every = {(op, route.backend, route.name) for op, contract in CONTRACTS.items() for route in contract.routes}
    assert seen == every - {("QMoE", "cuda", "hopper_grouped")}


def test_split_counts_stay_under_their_limit_at_every_length():
    from runtime.ops.gqa import Geometry, routes, tiling

    route = replace(routes.ROUTES[-1], decode_tiling=lambda *_: tiling.DecodeTiling(tile_keys=16))
    geometry, counts = Geometry(ir.DataType.FLOAT16, 8, 2, 64, 1.0), []
    for batch, keys in ((batch, keys) for batch in (1, 2, 3, 9) for keys in range(1, 3000, 7)):
        counts.append(routes.split_count(route, geometry, DEVICES["a100"], batch=batch, keys=keys))
        assert 1 <= counts[-1] <= routes.max_splits(geometry, keys) <= routes.max_splits(geometry, 3000)
    assert counts != sorted(counts)


@pytest.fixture
def canaries(monkeypatch):
    """Gives every scratch buffer bytes of its own with a guard after them, and checks after each run that all bytes
    outside the buffers, at that run's own sizes, are as they were. Yields the runs that were checked."""
    size, launch, checked = Planner._size, Workspace.launch, []

    def apart(touched, sizes, _inputs, _outputs, _part_bytes):
        offsets, end = {}, GUARD
        for buffer in (buffer for buffer in sizes if buffer.kind == "scratch"):
            offsets[buffer], end = end, end + sizes[buffer]
        return offsets, end

    def launch_and_check(space, executable, sizes):
        launch(space, executable, sizes)
        whole, zeroed = (
            space.device.read(span, np.dtype(np.uint8), (span.size,)) if span.size else np.zeros(0)
            for span in (*executable.scratch.arena, executable.scratch.zeroed)
        )
        for buffer, offset in executable.plan.offsets.items():
            whole[offset : offset + -(-expr.evaluate(buffer.size, sizes) // 4) * 4] = 0xFF
        for gemm in (each for each in executable.plan.launches if isinstance(each, Gemm)):
            # A replay rounds the rows up by an eighth at most, and never past the plan's limit.
            rows = min(expr.evaluate(gemm.m, sizes) * 9 // 8, expr.interval(gemm.m, executable.plan.limits)[1])
            offset = executable.plan.offsets[gemm.out]
            whole[offset : offset + rows * gemm.n * gemm.out.dtype.bitwidth // 8] = 0xFF
        assert (whole == 0xFF).all() and not zeroed.any()
        checked.append(executable)

    monkeypatch.setattr(Planner, "_size", lambda planner, buffer: size(planner, buffer) + GUARD)
    monkeypatch.setattr(arena, "assign", apart)
    monkeypatch.setattr(Workspace, "launch", launch_and_check)
    return checked


@pytest.mark.parametrize("case", [*CASES, *MATMULS, *EXPERTS[:6]], ids=str)
@pytest.mark.sweep(every=12)
def test_no_kernel_writes_outside_its_regions(case, gpu, canaries):
    model, feeds, _ = case.build()
    runtime.InferenceSession(model, gpu, strict=True).run(None, feeds)
    assert canaries


def test_a_canary_notices_a_region_that_is_too_small(gpu, canaries, monkeypatch):
    from runtime.ops.gqa import routes

    recipe = routes.recipe
    monkeypatch.setattr(
        routes,
        "recipe",
        lambda *a, **k: [replace(r, count=r.count - 99 * (r.name == "partials")) for r in recipe(*a, **k)],
    )
    model, feeds, _ = AttentionCase(F32, 2, 1, 64, 1, (255,)).build()
    with pytest.raises(AssertionError):
        runtime.InferenceSession(model, gpu, routes={"gqa": "generic_decode"} if gpu == "cuda" else None).run(
            None, feeds
        )


def recipes_of(name, exports, **options):
    node = fused_nodes(compiler.optimize(exports(name)[0], **options).model)[0]
    return json.loads(node.metadata_props[RECIPE_KEY])["backends"]


def test_only_reachable_routes_are_charged(exports):
    name = "cohere-dynamo-sdpa-op18-fp16"
    assert recipes_of(name, exports)["cuda"]["reachable"] == [
        "split_decode",
        "split_verify",
        "flash_prefill",
        "generic",
    ]
    assert recipes_of(name, exports, routes={"gqa": "generic"})["cuda"]["reachable"] == ["generic"]
    short = recipes_of(name, exports, max_context=1)["webgpu"]
    assert (short["reachable"], short["bound"]) == (["split_decode"], short["routes"]["split_decode"]["bound"])


def test_a_size_that_no_kernel_can_index_is_unknown_and_not_zero(exports):
    cuda = recipes_of(LLAMA, exports, max_batch=2**12, max_context=2**20)["cuda"]
    assert cuda["bound"] is None and "more than a kernel can index" in cuda["routes"]["generic"]["unknown"]


def test_a_product_declares_each_lifetime():
    cublas = next(route for route in matmul.ROUTES if route.name == "cublas")
    regions = matmul.recipe(cublas, matmul.Geometry(ir.DataType.FLOAT16, 99, 96, 64), rows=99, splits=1)
    assert [(r.name, r.lifetime, r.size(DEVICES["h100"])) for r in regions] == [
        ("packed_weight", "persistent", 12288),
        ("staging", "initialisation", 12288),
        ("library", "persistent", 32 << 20),
    ]


@pytest.mark.parametrize("stored", [False, True], ids=["for a session", "in the metadata"])
def test_a_pin_is_taken_and_reported(stored, gpu, exports):
    routes = {"gqa": "generic" if gpu == "cuda" else "tiled_prefill", "matmul": "tiled"}
    model = compiler.optimize(exports(LLAMA)[0], routes=routes if stored else None).model
    session, feeds = runtime.InferenceSession(model, gpu, routes=None if stored else routes), sample_feeds(model)
    feeds |= {name: feeds[name][:, :1] for name in ("input_ids", "attention_mask", "position_ids")}
    assert relative_error(session.run(None, feeds)[0], on_onnxruntime(exports(LLAMA)[0], feeds)[0]) < 1e-5
    report, node = session.report(), fused_nodes(model)[0].name
    assert set(report["routes"].values()) == set(routes.values())
    assert report["ruled_out"][node]["split_decode"] == f"{routes['gqa']} is pinned"
    assert list(report["recipes"][node]) == ["query"]


def test_an_ineligible_pin_is_refused_with_its_condition(described, exports):
    with pytest.raises(ValueError, match="tensor cores need float16"):
        compiler.optimize(exports(LLAMA)[0], routes={"gqa": "flash_prefill"})
    described(75)
    half = compiler.optimize(exports("cohere-dynamo-sdpa-op18-fp16")[0], routes={"gqa": "flash_prefill"}).model
    with pytest.raises(ValueError, match=r"compute capability 8\.0"):
        runtime.InferenceSession(half)
    with pytest.raises(ValueError, match="tensor cores need float16"):
        runtime.Generator(exports(LLAMA)[1], routes={"gqa": "flash_prefill"})
    with pytest.raises(ValueError, match=r"no route 'tiled_prefill' on cuda; it has .*split_decode"):
        runtime.InferenceSession(exports(LLAMA)[1], routes={"gqa": "tiled_prefill"})


@pytest.mark.parametrize(
    ("fault", "key", "change"),
    [
        ("missing", RECIPE_KEY, lambda text: None),
        ("damaged", ROUTE_KEY, lambda text: text[:-9]),
        ("damaged", ROUTE_KEY, lambda text: "[" * 100_000),
        ("newer", ROUTE_KEY, lambda text: '{"version": 2, "pinned": "flash_prefill"}'),
        ("stale", RECIPE_KEY, lambda text: text.replace('"bound":', '"bound":1')),
        ("stale", ROUTE_KEY, lambda text: text.replace('"pinned":null', '"pinned":"gone"')),
    ],
)
def test_unusable_metadata_is_derived_again_with_a_warning(fault, key, change, backend, exports):
    model = load(exports(LLAMA)[1])
    with warnings.catch_warnings(action="error"):
        wanted = runtime.InferenceSession(model, backend).run(None, feeds := sample_feeds(model))[0]
    for node in fused_nodes(model):
        if (text := change(node.metadata_props.pop(key))) is not None:
            node.metadata_props[key] = text
    with pytest.warns(UserWarning, match=f"2 fused nodes is {fault}"):
        session = runtime.InferenceSession(model, backend)
    assert np.array_equal(session.run(None, feeds)[0], wanted)
