"""The rows of padding tokens in mixtures of experts, in bodies, and in ops that came fused."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

import runtime
from compiler.summary import summary
from passes.padding.stage import ContainPadding
from runtime.graph.interface import Interface
from runtime.ops.accuracy import relative_error
from tests.passes import routing_spellings as moe
from tests.passes.routing_spellings import END, FLOAT, INT32, MICROSOFT, WIDTH
from tests.passes.test_padding import BOOL, HEADS, LOWEST, MARKS, SIZE, Net, after_attention, convolved
from tests.support import Graph

UNPADDED = {"kind": "unpadded", "input": "attention_mask"}
MUCH_PADDING = (np.arange(9) >= np.array([[1], [4], [8], [4], [8], [4]])).astype(np.int64)


def flat(experts):
    def rest(net, g, x):
        return g.Add(x, g.Reshape(experts(net, g, g.Reshape(x, [-1, WIDTH])), g.Shape(x)))

    return rest


def decoder(rest, *, cached=False):
    """Two layers. The shapes of com.microsoft ops are declared, as their exporters do."""
    net = Net(lambda net, g, x: rest(net, g, net.attend(rest(net, g, net.attend(x)))), cached=cached)
    for node in net.model.graph.node:
        if node.domain and node.op_type != "GroupQueryAttention":
            shape = ["b * s", WIDTH] if node.op_type.endswith("MoE") else ["b", "s", WIDTH]
            net.model.graph.value_info.append(helper.make_tensor_value_info(node.output[0], FLOAT, shape))
    return net


def microsoft_ops(net, g, x):
    gain = np.ones(WIDTH, np.float32)
    y = g.SkipLayerNormalization(x, x, gain, gain, **MICROSOFT)
    y = g.BiasGelu(g.FusedMatMul(y, net.normal(WIDTH, WIDTH), transB=1, **MICROSOFT), gain, **MICROSOFT)
    codes = net.random.integers(0, 256, (WIDTH, 1, WIDTH // 2), np.uint8)
    return g.MatMulNBits(y, codes, gain / 16, K=WIDTH, N=WIDTH, bits=4, block_size=WIDTH, **MICROSOFT)


def came_fused(net, g, x, *, bias=True, counted=False):
    """With `counted`, each request's length is the sum of its mask, which suits padding on the right only."""
    keys = g.Shape("attention_mask", start=1)
    last = g.ReduceSum("attention_mask", [1], keepdims=0) if counted else g.Expand(keys, g.Shape(x, end=1))
    pasts = [None, None]
    if net.cached:
        pasts = [g.input(f"past.{len(net.presents) + slot}", np.float32, ["b", HEADS, "p", SIZE]) for slot in range(2)]
    inputs = [*(g.MatMul(x, net.normal(WIDTH, WIDTH) / 2) for _ in range(3)), *pasts]
    inputs += [g.Cast(g.Sub(last, 1), to=INT32), g.Cast(g.Squeeze(keys, [0]), to=INT32)]
    if bias:
        hidden = g.Where(g.Unsqueeze(g.Cast("attention_mask", to=BOOL), [1, 2]), 0.0, LOWEST)
        inputs += [None, None, None, g.Expand(hidden, g.Concat([1, 1], net.tokens, [1], axis=0))]
    if net.cached:
        inputs += [None] * (16 - len(inputs)) + [g.Cast(g.Expand(net.tokens, g.Shape(x, end=1)), to=INT32)]
    y, *presents = g.GroupQueryAttention(*inputs, num_heads=HEADS, kv_num_heads=HEADS, outputs=3, **MICROSOFT)
    net.presents += presents if net.cached else []
    return g.Add(x, y)


def by_branch(net, g, x):
    branches = {}
    for name, op in (("then_branch", "Tanh"), ("else_branch", "Relu")):
        body = moe.Body(g)
        body.prefix += name
        branches[name] = body.graph([], [(getattr(body, op)(f"outer.{x}"), FLOAT)])
    return g.If(g.Greater(g.ReduceSum("input_ids", keepdims=0), 9), **branches)


def centred(g, rows, *_):
    return g.Sub(rows, g.ReduceMean(rows, [0]))


def count(g, rows):
    return g.Cast(g.Shape(rows, end=1), to=FLOAT)


def unreadable(g, x):
    return g.ReverseSequence(x, g.ReduceSum("attention_mask", [1], keepdims=0), batch_axis=0, time_axis=1)


grouped = partial(moe.by_sorting, experts=moe.grouped)
ROUTED = {
    "index_add by dynamo": moe.looped,
    "index_add by TorchScript": partial(moe.looped, scatter="ScatterElements"),
    "rows assigned by a mask": partial(moe.assigned, how="rows"),
    "elements assigned by TorchScript": partial(moe.assigned, how="TorchScript"),
    "elements assigned by dynamo": partial(moe.assigned, how="dynamo"),
    "sorted, and scattered back": moe.by_sorting,
    "sorted, and added back": partial(moe.by_sorting, unsort=None),
    "sorted, and sorted back": partial(moe.by_sorting, unsort=moe.by_argsort),
    "sorted, and gathered by the inverse": partial(moe.by_sorting, unsort=moe.by_inverse),
    "sorted into ranges": grouped,
    "sorted into slices": partial(grouped, cut="Slice"),
    "gathered weights": moe.by_gathering,
    "all experts, then masked": moe.all_then_masked,
    "a Loop over experts": moe.in_a_loop,
    "a Scan over experts": moe.in_a_scan,
    "MoE": moe.microsoft_moe,
    "QMoE": moe.microsoft_qmoe,
}
CONTAINED = {name: flat(experts) for name, experts in ROUTED.items()} | {
    "com.microsoft ops": microsoft_ops,
    "an If": by_branch,
    "a Scan over real tokens": lambda net, g, x: g.Add(x, moe.recurrence(g, g.Mul(x, net.marks()))),
    "an attention that came fused": came_fused,
}
# For each: the experts, and the op that the miss names.
NEAR_MISSES = {
    "a capacity": (partial(moe.looped, listed=lambda g, found: g.Slice(found, [0], [9], [1])), "Slice"),
    "a mean over an expert's tokens": (partial(moe.looped, computed=centred), "ReduceMean"),
    "the same in a Loop": (partial(moe.in_a_loop, computed=centred), "Loop"),
    "a running sum over them": (partial(moe.looped, computed=lambda g, rows, _: g.CumSum(rows, 0)), "CumSum"),
    "their number": (partial(moe.looped, computed=lambda g, rows, _: g.Div(rows, count(g, rows))), "Cast"),
    "their number as a sum of ones": (
        partial(moe.looped, computed=lambda g, rows, _: g.Div(rows, g.ReduceSum(g.Expand(0.01, g.Shape(rows))))),
        "ReduceSum",
    ),
    "their rows in reverse": (
        partial(moe.looped, computed=lambda g, rows, _: g.Slice(rows, [-1], [-END], [0], [-1])),
        "Slice",
    ),
    "back by the pick": (partial(moe.looped, target=lambda g, token, pick, x: pick), "ScatterND"),
    "back to the next token": (
        partial(moe.looped, target=lambda g, token, pick, x: g.Mod(g.Add(token, 1), g.Shape(x, end=1))),
        "ScatterND",
    ),
    "back to half the index": (partial(moe.looped, target=lambda g, token, pick, x: g.Div(token, 2)), "ScatterND"),
    "never unsorted": (partial(moe.by_sorting, unsort=moe.same), "Reshape"),
    "sorted once more": (partial(moe.by_sorting, unsort=lambda g, rows, order: g.Gather(rows, order)), "Gather"),
    "a factor for each sorted position": (
        partial(
            moe.by_sorting,
            computed=lambda g, rows: g.Mul(rows, g.Unsqueeze(g.Cast(moe.positions(g, rows), to=FLOAT), [1])),
        ),
        "Mul",
    ),
    "an expert's rows sorted": (
        partial(moe.looped, computed=lambda g, rows, _: g.TopK(rows, g.Shape(rows, end=1), axis=0, outputs=2)[0]),
        "TopK",
    ),
    "runs joined in another order": (partial(grouped, order=(1, 0, 2)), "Concat"),
    "runs cut by other counts": (partial(grouped, bins=lambda g, bins: g.Sub(2, bins)), "ScatterElements"),
}
UNREAD = {
    "ReverseSequence": lambda net, g, x: unreadable(g, x),
    "Scan": lambda net, g, x: moe.recurrence(g, x),
    "GroupQueryAttention": partial(came_fused, bias=False, counted=True),
    "Pad": flat(partial(moe.looped, computed=lambda g, rows, _: g.Pad(rows, [0, 1, 0, -1]))),
}


@pytest.mark.parametrize("name", CONTAINED)
def test_rows_that_stay_with_their_token_leave_every_attention_plain(name):
    net = decoder(CONTAINED[name], cached="Scan over real" not in name)
    entries = net.optimize()
    assert [(entry["status"], entry["facts"]["bias"]) for entry in entries] == [("fused", "key padding")] * 2
    assert all("reach no real token" in entry["proved"][-1] for entry in entries)
    assert not any(UNPADDED in entry["requires"] for entry in entries)
    net.assert_same()


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_routing_that_mixes_tokens_is_a_miss(name, monkeypatch):
    experts, op = NEAR_MISSES[name]
    net = after_attention(flat(experts))
    (entry,) = net.optimize()
    assert entry["status"] == "missed"
    assert entry["reason"].startswith(op)
    monkeypatch.setattr(ContainPadding, "run", lambda self: ())
    net.optimize()
    assert relative_error(net.logits(net.fused, MUCH_PADDING), net.logits(net.model, MUCH_PADDING)) > 1e-3


def test_an_attention_that_came_fused_without_a_bias_shows_padding():
    net = after_attention(partial(came_fused, bias=False))
    (entry,) = net.optimize()
    assert (entry["status"], entry["reason"].split()[0]) == ("missed", "GroupQueryAttention")


@pytest.mark.parametrize("op", UNREAD)
def test_a_node_that_cannot_be_read_makes_the_model_refuse_padding(op):
    net = after_attention(UNREAD[op])
    (entry,) = net.optimize()
    assert (entry["status"], entry["facts"]["bias"]) == ("fused", "key padding")
    assert UNPADDED in entry["requires"]
    assert not any("reach no real token" in claim for claim in entry["proved"])
    (note,) = (entry for entry in net.result.log if entry["pass"] == "padding")
    assert f"cannot follow the rows of padding tokens into {op} node {note['anchor']!r}" in note["reason"]
    assert any(
        note["anchor"] in line and "--skip gqa,dsa" in line for line in summary(net.result.model, net.result.log)
    )
    assert not Interface.read(net.result.model).honours_padding
    net.assert_same(np.ones_like(MARKS))


def test_an_exact_form_comes_before_the_premise():
    net = after_attention(UNREAD["Scan"], own_key=True)
    (entry,) = net.optimize()
    assert (entry["status"], entry["facts"]["bias"]) == ("fused", "general")
    assert UNPADDED not in entry["requires"]
    net.assert_same()


def test_a_leak_that_is_shown_stays_a_miss_beside_one_that_is_not():
    net = after_attention(lambda net, g, x: convolved(net, g, g.Add(x, unreadable(g, x))))
    (entry,) = net.optimize()
    assert (entry["status"], entry["reason"].split()[0]) == ("missed", "Conv")
    net.assert_same()


def test_a_scale_for_all_tokens_makes_the_model_refuse_padding():
    def quantized(net, g, x):
        codes, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
        product = g.MatMulInteger(codes, net.random.integers(0, 9, (WIDTH, WIDTH), np.uint8), zero)
        return g.Mul(g.Cast(product, to=FLOAT), scale)

    (entry,) = after_attention(quantized).optimize()
    assert UNPADDED in entry["requires"]


def test_a_batch_is_never_padded_for_a_model_that_refuses_it(monkeypatch):
    """Each token reads its request's tokens alone here, so only the premise keeps the prompts apart."""
    monkeypatch.setattr("passes.padding.spread.MIXING_OPS", ("Tanh",))
    monkeypatch.setattr("passes.padding.stage.MIXING_OPS", ("Tanh",))
    net = after_attention(lambda net, g, x: g.Tanh(x), cached=True)
    assert UNPADDED in net.optimize()[0]["requires"]
    interface = Interface.read(net.result.model)
    assert (interface.independence.row_lengths.holds, interface.honours_padding) == (True, False)
    generator = runtime.Generator(net.fused.SerializeToString(), "cpu")
    prompts = [[1, 2, 3], [4], [5, 6, 7]]
    assert generator.generate_batch(prompts, 2) == [list(generator.generate(prompt, 2)) for prompt in prompts]


@pytest.mark.parametrize(("name", "status"), [("ReverseSequence", "fused"), ("Conv", "missed")])
def test_a_merged_decoder_follows_the_same_rules(name, status):
    branches = {}
    for key in ("then_branch", "else_branch"):
        net = after_attention(UNREAD.get(name, convolved))
        body = moe.Body(net.g)
        body.prefix = key
        body.nodes = net.g.nodes
        branches[key] = body.graph([], [(net.model.graph.output[0].name, FLOAT)])
    g = Graph()
    g.inputs = net.g.inputs
    g.weights = net.g.weights
    net.model = g.model(g.If(g.input("use_cache_branch", np.bool_, [1]), **branches))
    entries = net.optimize()
    assert [entry["status"] for entry in entries] == [status] * 2
    assert all((UNPADDED in entry.get("requires", ())) == (status == "fused") for entry in entries)
