"""Mixtures of experts become MoE nodes that stock onnxruntime runs, or stay as they are with a reason."""

import tracemalloc
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import compiler
import passes
from compiler.verify import compare
from runtime.ops.accuracy import relative_error
from runtime.ops.host import HostRegion
from tests.mutation import expert_edits
from tests.passes import expert_spellings as s
from tests.passes import routing_spellings as routing
from tests.passes.expert_spellings import FORMS, ROUTERS, Block
from tests.passes.routing_spellings import FLOAT, MICROSOFT, WIDTH
from tests.passes.test_padding_routing import UNPADDED, decoder
from tests.support import BFLOAT16, EXPORTS, Graph, export, on_onnxruntime

# Against the original on onnxruntime, for the worst token. In float16 both sides round several times.
LIMITS = {np.float32: 5e-6, np.float16: 3e-3}


def optimized(model, **options):
    result = compiler.optimize(model, **options)
    return ir.to_proto(result.model), [entry for entry in result.log if entry["pass"] == "experts"]


def assert_same(block, model, fused, feeds=None):
    feeds = feeds or block.feeds()
    for actual, wanted in zip(on_onnxruntime(fused, feeds), on_onnxruntime(model, feeds), strict=True):
        rows = zip(actual.reshape(-1, actual.shape[-1]), wanted.reshape(-1, actual.shape[-1]), strict=True)
        assert max(relative_error(*pair) for pair in rows) < LIMITS[block.dtype]


def fuse(block, layers=1):
    """The first record and the model, which has been compared with the original."""
    model = block.model(layers)
    fused, entries = optimized(model)
    assert [(entry["status"], entry["reason"]) for entry in entries] == [("fused", entries[0]["reason"])] * layers
    assert ops(fused).count("MoE") == layers
    assert_same(block, model, fused)
    return entries[0], fused


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("form", FORMS)
def test_each_spelling_leaves_only_the_router_and_the_node(form):
    entry, fused = fuse(Block(FORMS[form], s.normalised, s.clamped, biases=True), layers=2)
    assert set(ops(fused)) <= {"Reshape", "Shape", "Gather", "Concat", "Gemm", "MoE", "Add"}
    assert (entry["facts"]["limit"], entry["facts"]["biases"]) == (1.5, True)
    assert entry["proved"]
    assert entry["error"] < 2e-6


@pytest.mark.parametrize("form", FORMS)
def test_one_pick(form):
    fuse(Block(FORMS[form], s.sigmoid, s.swiglu, picks=1, experts=3))


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("router", ROUTERS)
def test_each_router(router, dtype):
    entry, _ = fuse(Block(s.gathered, router, s.swiglu, dtype=dtype, picks=3))
    assert entry["facts"]["router"] == ROUTERS[router]


@pytest.mark.parametrize("router", ROUTERS)
def test_ties_go_where_top_k_sends_them(router):
    fuse(Block(s.looped, router, s.swiglu, tied=True))


@pytest.mark.parametrize(
    ("activation", "gated", "name"),
    [(s.reglu, True, "swiglu"), (s.relu, False, "relu"), (s.silu, False, "silu"), (s.squared_relu, False, "swiglu")],
)
def test_each_activation(activation, gated, name):
    entry, _ = fuse(Block(s.by_einsum, s.softmax, activation, gated=gated))
    assert entry["facts"]["activation"] == name


@pytest.mark.parametrize("picks", [1, 2])
def test_a_gate_on_the_input(picks):
    fuse(Block(s.scaled_inputs, s.sigmoid, s.swiglu, picks=picks))


@pytest.mark.parametrize("form", ["gathered", "ranges", "masked", "looped"])
@pytest.mark.parametrize("tokens", [(1, 1), (2, 3)])
def test_fixed_sizes(form, tokens):
    block = Block(FORMS[form], s.normalised, s.swiglu, tokens=tokens)
    block.feeds = partial(block.feeds, *tokens)
    fuse(block)


def test_logits_of_a_wider_type_keep_their_own_picks():
    entry, fused = fuse(Block(s.gathered, s.wide_logits, s.swiglu, dtype=np.float16))
    assert entry["facts"]["router"] == "log-weights"
    assert "TopK" in ops(fused)


@pytest.mark.parametrize(("dtype", "shift"), [(np.float32, -10), (np.float32, -200), (np.float16, -200)])
def test_weights_that_are_tiny_or_zero(dtype, shift):
    fuse(Block(s.gathered, partial(s.sigmoid, shift=shift), s.swiglu, dtype=dtype))


def test_bfloat16_rounds_no_log_weight_by_more_than_the_largest_weight_would_be():
    block = Block(s.gathered, partial(s.sigmoid, shift=-9), s.swiglu, dtype=BFLOAT16, picks=4)
    result = compiler.optimize(block.model())
    (node,) = (node for node in result.model.graph if node.op_type == "MoE")
    cast = node.inputs[1].producer().inputs[2].producer()
    region = HostRegion(result.model, {result.model.graph.inputs[0]: None}, cast.inputs, widen=True)
    (logs,) = region.run({result.model.graph.inputs[0]: block.feeds()["x"]})
    rounded = logs.astype(BFLOAT16).astype(np.float64)
    assert (np.abs(np.exp(rounded) - np.exp(logs)) <= 2**-9 * np.exp(logs).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("shown", ["logits", "weights", "picks"])
def test_a_router_that_is_also_an_output_stays_exact(shown):
    def router(b, g, x):
        logits = b.logits(x)
        weights, picks = s.top(b, g, g.Softmax(logits))
        b.outputs.append({"logits": logits, "weights": weights, "picks": picks}[shown])
        return weights, picks

    _, fused = fuse(Block(s.gathered, router, s.swiglu, tied=True))
    assert "Slice" in ops(fused)


def test_all_tokens_routed_by_the_first_ones_logits():
    def router(b, g, x):
        logits = b.logits(x)
        return s.top(b, g, g.Softmax(g.Expand(g.Slice(logits, [0], [1], [0]), g.Shape(logits))))

    fuse(Block(s.gathered, router, s.swiglu))


def another_width(b, number):
    b.width = 20 if number == 4 else 12
    return b.stacks()


def geglu(b, g, rows):
    gate, up = s.halves(g, rows)
    return g.Mul(g.Mul(gate, g.Erf(gate)), up)


def rounded(b, g, rows):
    return g.Cast(g.Cast(s.swiglu(b, g, rows), to=onnx.TensorProto.FLOAT16), to=FLOAT)


def hashed(b, g, x):
    return b.zeros(x, 2, 0.5), g.Mod(g.Cast(g.Slice(x, [0], [2], [1]), to=routing.INT64), b.experts)


def with_form(form, activation=s.swiglu, router=s.softmax, **options):
    return partial(Block, form, router, activation, **options)


NEAR_MISSES = {
    "differ in width: one has 12 and another 20": with_form(partial(s.looped, layers_of=another_width)),
    "only 5 of the 6": with_form(partial(s.looped, numbers=range(5))),
    "more than once": with_form(partial(s.looped, numbers=[0, 1, 2, 2, 3, 4, 5])),
    "cannot read ScatterND": with_form(partial(s.looped, listed=lambda g, found: g.Slice(found, [0], [9], [1]))),
    "one step for each expert": with_form(partial(s.in_a_loop, steps=5)),
    "one limit": with_form(s.gathered, partial(s.clamped, low=-1.25)),
    "no activation with Erf": with_form(s.gathered, geglu),
    "rounded to float16": with_form(s.masked, rounded),
    "does not run over a token's picks": with_form(s.scaled_inputs, biases=True),
    "cannot read": with_form(partial(s.grouped, unsort=routing.same)),
    "not picked by a TopK": with_form(s.gathered, router=hashed),
    "16 or 32 bits": with_form(s.gathered, dtype=np.float64),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_stays_with_its_reason(reason):
    fused, (entry,) = optimized(NEAR_MISSES[reason]().model())
    assert (entry["status"], entry["op"]) == ("missed", "MoE")
    assert reason in entry["reason"]
    assert "MoE" not in ops(fused)


def test_a_top_k_that_picks_no_experts_gets_no_record():
    g = Graph()
    table = np.random.default_rng(0).standard_normal((8, 16)).astype(np.float32)
    codes = g.ArgMax(g.MatMul(g.input("x", np.float32, ["n", 16]), table.T), axis=1, keepdims=0)
    code = g.Gather(table, codes)
    for rows, scale in ((code, 1.0), ("x", g.Slice(code, [0], [1], [1]))):
        assert not optimized(g.model(g.Mul(g.MatMul(g.Relu(g.MatMul(g.Mul(rows, scale), table.T)), table), scale)))[1]


def test_weights_that_can_be_fed_stay():
    model = Block(s.gathered, s.softmax, s.swiglu).model()
    stack = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 3)
    model.graph.input.append(onnx.helper.make_tensor_value_info(stack.name, FLOAT, stack.dims))
    (entry,) = optimized(model)[1]
    assert (entry["status"], f"{stack.name!r} can be fed" in entry["reason"]) == ("missed", True)


@pytest.mark.parametrize("layout", ["fc3", "halves"])
def test_a_node_that_the_cpu_kernel_refuses_is_interleaved(layout, tmp_path):
    def operator(b, g, x, *_):
        b.random = np.random.default_rng(0)
        logits = b.logits(x)
        (first, bias1), (second, bias2) = ((weight.transpose(0, 2, 1), bias) for weight, bias in b.stacks())
        if layout == "halves":
            inputs = [first, bias1, second, bias2]
            attributes = {"activation_type": "swiglu", "swiglu_fusion": 2}
        else:
            (gate, up), (gate_bias, up_bias) = (np.split(each, 2, axis=1) for each in (first, bias1))
            inputs = [gate, gate_bias, second, bias2, up, up_bias]
            attributes = {"activation_type": "silu"}
        return g.MoE(x, logits, *inputs, k=2, normalize_routing_weights=1, **attributes, **MICROSOFT)

    block = Block(s.gathered, s.normalised, s.swiglu, biases=True)
    original = Block(operator, s.normalised, s.swiglu).model()
    original.graph.output[0].type.tensor_type.elem_type = FLOAT
    fused, (entry,) = optimized(original)
    assert entry["status"] == "fused"
    assert_same(block, block.model(), fused)
    assert not optimized(fused)[1]
    paths = [tmp_path / "original.onnx", tmp_path / "fused.onnx"]
    onnx.save(original, paths[0])
    onnx.save(fused, paths[1])
    assert compare(*paths, backend="cpu", inputs=None, tolerance=None, quick=True).passed


def test_a_large_layer_is_checked_and_saved_one_expert_at_a_time(tmp_path):
    block = Block(s.gathered, s.normalised, s.swiglu, experts=64, hidden=256, width=128, dtype=np.float16)
    model = block.model()
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True)
    result = compiler.optimize(tmp_path / "m.onnx")
    (entry,) = (entry for entry in result.log if entry["pass"] == "experts")
    assert (entry["status"], entry["skipped_probes"]) == ("fused", {})
    assert 0 < entry["error"] < 2e-6
    tracemalloc.start()
    result.save(tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "out.onnx.data").stat().st_size / 8
    assert_same(block, model, tmp_path / "out.onnx", block.feeds(1, 4))


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("experts/*.gz")), ids=lambda path: path.name)
def test_real_exports(path):
    model = export(f"experts/{path.name.removesuffix('.onnx.gz')}")
    fused, (entry,) = optimized(model)
    assert entry["status"] == "fused"
    assert not {"NonZero", "GatherND", "ScatterND"} & set(ops(fused))
    block = Block(None, None, None, hidden=32, dtype=np.float16 if "fp16" in path.name else np.float32)
    assert_same(block, model, fused, {"input_ids": np.arange(64).reshape(4, 16)} if "hf" in path.name else None)


@pytest.mark.parametrize("seed", range(12))
def test_the_proof_alone_lets_no_wrong_mutant_through(seed):
    assert expert_edits.judge(seed) != "wrong"


def test_the_pass_alone_and_skipping_it():
    model = ir.from_proto(export("gptoss-dynamo-eager-op18"))
    assert not optimized(model, skip=["moe"])[1]
    alone = passes.FuseExperts()
    assert alone(model).modified
    nodes = [node for node in model.graph if node.domain]
    assert [node.op_type for node in nodes] == ["MoE"] * 2
    assert all({"fusewright.route", "fusewright.recipe", "fusewright.proof"} <= set(n.metadata_props) for n in nodes)
    assert not alone(model).modified


@pytest.mark.parametrize("router", [s.normalised, s.by_groups, s.signed])
def test_the_rows_of_padding_stay_apart_in_fused_experts(router):
    def experts(net, g, x):
        block = Block(s.gathered, router, s.swiglu, hidden=WIDTH)
        block.g = g
        return block.layer(x)

    net = decoder(experts, cached=True)
    entries = net.optimize()
    assert ops(net.fused).count("MoE") == 2
    assert [(entry["status"], entry["facts"]["bias"]) for entry in entries] == [("fused", "key padding")] * 2
    assert not any(UNPADDED in entry["requires"] for entry in entries)
    net.assert_same()
