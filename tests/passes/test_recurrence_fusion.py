"""The delta rule in real exports and in other spellings: what fuses, and that results stay."""

from itertools import product

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

import compiler
import runtime
from compiler.log_file import read_log
from compiler.result import log_path
from runtime.ops.accuracy import relative_error
from tests.runtime.generation.test_generator import PROMPTS, is_greedy
from tests.support import Graph, on_onnxruntime

HEADS, SIZE = 3, 8  # square states, in which a missing transposition raises no error
EXPORTS = {
    "gdn-kimi-decode-step": (2, {"form": "one step", "decay": "per key"}),
    "gdn-olmo-loop": (2, {"form": "Loop"}),
    "gdn-qwen35-chunked-dynamic": (1, {"form": "unrolled"}),
    "gdn-qwen35-chunked-static": (1, {"form": "unrolled"}),
    "gdn-qwen35-genai": (3, {"form": "LinearAttention", "key_heads": 2, "heads": 6}),
    "gdn-qwen35-mobius-function": (3, {"key_heads": 2}),
    "gdn-qwen35-scan": (3, {"form": "Scan", "key_heads": 2, "scale": 0.25}),
    "gdn-qwen3next-opset27": (2, {"form": "LinearAttention", "key_heads": 2}),
    "gdn-trap-value-decay": (0, {}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_what_is_fused(name, exports):
    log, (count, facts) = read_log(log_path(exports(name)[1])), EXPORTS[name]
    entries = [entry for entry in log if entry["pass"] == "recurrence"]
    assert [entry["status"] for entry in entries] == (["fused"] * count or ["missed"] * 2)
    assert facts.items() <= entries[0].get("facts", {}).items()
    ours = [entry for entry in log if entry["op"] in ("GatedDeltaNet", "CausalConvWithState", "GatedRMSNorm")]
    assert all(entry["proved"] for entry in ours if entry["status"] == "fused")
    assert [log[-1]["after"].get(op, 0) for op in ("CausalConvWithState", "GatedRMSNorm")] == [count] * 2
    assert not any(entry["pass"] in ("shapes", "interface") for entry in log)


@pytest.mark.parametrize("name", ["gdn-qwen35-scan", "gdn-qwen35-genai", "gdn-qwen35-mobius-function"])
@pytest.mark.sweep(only="genai")
def test_generation(name, backend, exports):
    generator = runtime.Generator(exports(name)[1], backend, max_context=24, strict=True)
    alone = [list(generator.generate(prompt, 6)) for prompt in PROMPTS]
    assert all(is_greedy(exports(name), prompt, tokens) for prompt, tokens in zip(PROMPTS, alone, strict=True))
    assert generator.generate_batch([*PROMPTS, PROMPTS[0]], 6) == [*alone, alone[0]]
    assert generator.report()["replay"] == (backend != "cpu")


def step(g, state, q, k, v, decay, beta, *, rule="gated_delta", how="sum", values_first=False, twist=None):
    """One token, on tensors of shape `[batch, heads, ...]`."""
    key_axis, value_axis = (3, 2) if values_first else (2, 3)

    def read(state, x):
        if how == "einsum":
            return g.Einsum(state, x, equation="bhvk,bhk->bhv" if values_first else "bhkv,bhk->bhv")
        if how == "matmul":
            x = g.Unsqueeze(x, [key_axis])
            return g.Squeeze(g.MatMul(state, x) if values_first else g.MatMul(x, state), [key_axis])
        return g.ReduceSum(g.Mul(state, g.Unsqueeze(x, [value_axis])), [key_axis], keepdims=0)

    before = state
    if "gated" in rule:
        state = g.Mul(state, g.Unsqueeze(g.Exp(g.Max(decay, -2.0) if twist == "decay is clamped" else decay), [2, 3]))
    if "delta" in rule:
        v = g.Mul(g.Sub(v, read(before if twist == "retrieves before decay" else state, k)), g.Unsqueeze(beta, [2]))
    after = g.Add(state, g.Mul(g.Unsqueeze(k, [value_axis]), g.Unsqueeze(v, [key_axis])))
    return after, g.Mul(read(state if twist == "reads before writing" else after, q), 0.3)


def body_of(g, prefix, inputs, build):
    """A subgraph that shares the weights of `g`. `inputs` maps names to types."""
    outer, g.nodes = g.nodes, [None] * (1000 * len(prefix))  # which keeps its names apart
    outputs = build(*inputs)
    nodes, g.nodes = [node for node in g.nodes if node], outer
    declared = [
        kind if not isinstance(kind, int) else helper.make_tensor_type_proto(kind, None if kind == 1 else [])
        for kind in inputs.values()
    ]
    return helper.make_graph(
        nodes,
        prefix,
        list(map(helper.make_value_info, inputs, declared)),
        list(map(helper.make_empty_tensor_value_info, outputs)),
    )


def recurrence(form, **options):
    g, rule = Graph(), options.get("rule", "gated_delta")
    names = ["q", "k", "v", *["decay"] * ("gated" in rule), *["beta"] * ("delta" in rule)]
    for name in names:
        g.input(name, np.float32, ["b", 1 if form == "step" else "s", HEADS, *[SIZE] * (name in "qkv")])
    g.input("state", np.float32, ["b", HEADS, SIZE, SIZE])

    def advance(state, tensors):
        given = dict(zip(names, tensors, strict=True))
        return step(g, state, *map(given.get, ("q", "k", "v", "decay", "beta")), **options)

    def single():
        state, output = advance("state", [g.Gather(name, 0, axis=1) for name in names])
        return state, g.Unsqueeze(output, [1])

    def loop():
        def turn(t, go, state, found):
            state, output = advance(state, [g.Gather(name, t, axis=1) for name in names])
            return g.Identity(go), state, g.SequenceInsert(found, output)

        listed = helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))
        body = body_of(g, "loop", {"t": 7, "go": 9, "carried": 1, "found": listed}, turn)
        state, found = g.Loop(g.Gather(g.Shape("q"), 1), np.True_, "state", g.SequenceEmpty(), outputs=2, body=body)
        return state, g.ConcatFromSequence(found, axis=1, new_axis=1)

    if form == "scan":
        body = body_of(
            g,
            "scan",
            dict.fromkeys([f"one_{name}" for name in ("state", *names)], 1),
            lambda state, *rest: advance(state, rest),
        )
        return g.model(
            *g.Scan(
                "state",
                *names,
                outputs=2,
                body=body,
                num_scan_inputs=len(names),
                scan_input_axes=[1] * len(names),
                scan_output_axes=[1],
            )
        )
    if form == "if":
        branches = {"then_branch": body_of(g, "a", {}, single), "else_branch": body_of(g, "bb", {}, loop)}
        return g.model(*g.If(g.Equal(g.Gather(g.Shape("q"), 1), 1), outputs=2, **branches))
    return g.model(*(single() if form == "step" else loop()))


def optimized_alike(model):
    result, random = compiler.optimize(model), np.random.default_rng(0)
    sizes = {
        value.name: [d.dim_value or {"b": 2, "s": 5}[d.dim_param] for d in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }
    feeds = {
        name: random.uniform(-3 if name == "decay" else -0.5, 0.5, shape).astype(np.float32)
        for name, shape in sizes.items()
    }
    for actual, wanted in zip(
        on_onnxruntime(ir.to_proto(result.model), feeds), on_onnxruntime(model, feeds), strict=True
    ):
        assert relative_error(actual, wanted) < 1e-5
    (entry,) = (entry for entry in result.log if entry["pass"] == "recurrence")
    return entry


@pytest.mark.parametrize(
    ("form", "how", "values_first"),
    [*product(["step", "scan", "loop", "if"], ["sum", "matmul", "einsum"], [False, True])],
)
def test_a_spelling_fuses(form, how, values_first):
    entry = optimized_alike(recurrence(form, how=how, values_first=values_first))
    assert entry["status"] == "fused", entry["reason"]


@pytest.mark.parametrize(("form", "rule"), [*product(["step", "scan"], ["linear", "gated", "delta"])])
def test_the_simpler_rules(form, rule):
    assert optimized_alike(recurrence(form, rule=rule))["facts"]["rule"] == rule


def test_mamba_2_whose_step_size_scales_both_value_and_decay():
    g = Graph()
    q, k, x = (g.input(name, np.float32, ["b", "s", HEADS, SIZE]) for name in "qkx")
    size = g.Softplus(g.input("step_size", np.float32, ["b", "s", HEADS]))
    state = g.input("state", np.float32, ["b", HEADS, SIZE, SIZE])
    by_token = [q, k, g.Mul(x, g.Unsqueeze(size, [3])), g.Mul(size, np.float32([-0.5, -1, -2]))]
    names = dict.fromkeys(["one_state", "one_q", "one_k", "one_v", "one_decay"], 1)
    body = body_of(g, "scan", names, lambda *tensors: step(g, *tensors, None, rule="gated", values_first=True))
    outputs = g.Scan(
        state, *by_token, outputs=2, body=body, num_scan_inputs=4, scan_input_axes=[1] * 4, scan_output_axes=[1]
    )
    assert optimized_alike(g.model(*outputs))["facts"]["rule"] == "gated"


@pytest.mark.parametrize("twist", ["decay is clamped", "retrieves before decay", "reads before writing"])
def test_a_near_miss_stays(twist):
    assert optimized_alike(recurrence("scan", twist=twist))["status"] in ("missed", "rejected")


@pytest.mark.parametrize(
    ("query_heads", "per_key", "betas"), [(1, False, 2), (2, True, 1), (6, False, 2), (4, True, 2)]
)
def test_linear_attention(query_heads, per_key, betas):
    g = Graph()
    widths = {
        "q": query_heads * 8,
        "k": min(query_heads, 2) * 8,
        "v": 2 * 4,
        "decay": 2 * 8 if per_key else 2,
        "beta": betas,
    }
    q, k, v, decay, beta = (g.input(name, np.float32, ["b", "s", width]) for name, width in widths.items())
    state = g.input("state", np.float32, ["b", 2, 8, 4])
    outputs = g.LinearAttention(
        q, k, v, state, decay, beta, outputs=2, domain="com.microsoft", q_num_heads=query_heads, kv_num_heads=2
    )
    entry = optimized_alike(g.model(*outputs))
    assert entry["status"] == "fused", entry["reason"]
