"""Real exports: what is fused, what is inferred about them, and that their results stay."""

import json
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest

import compiler
from compiler.log_file import read_log
from compiler.result import log_path
from compiler.verify import compare
from runtime.graph.interface import Interface
from runtime.graph.loading import load
from runtime.ops.shape_rules import analyse
from tests import support
from tests.support import EXPORT_NAMES, LLAMA

PLAIN = {"mask": "causal", "bias": "key padding", "cache": "growing", "rotary": "half", "window": None, "kv_heads": 2}
# How the first layer differs from PLAIN. None where nothing is left to fuse, or nothing can be.
FACTS = {
    "bert-dynamo-sdpa-op18": {"mask": "bidirectional", "cache": "none", "rotary": None, "kv_heads": 4},
    "cohere-dynamo-sdpa-op18-fp16": {"rotary": "interleaved", "dtype": "float16"},
    "gemma2-dynamo-eager-op18": {"window": 8, "softcap": 3.0},
    "gpt2-optimum-eager": {"rotary": None, "kv_heads": 4},
    "gptneox-torchscript-eager-op17": {"rotary_size": 16, "head_size": 32},
    "gptoss-dynamo-eager-op18": {"window": 8, "sinks": True},
    "granite-dynamo-sdpa-op18-nocache": {"cache": "none"},
    "llama-dynamo-sdpa-op18-static": {"cache": "static"},
    "llama-genai-int4": None,
    "mistral-dynamo-sdpa-op18": {"window": 8},
    "mistral-dynamo-sdpa-op18-window600": {"window": 600},
    "qwen2-genai-fp32": None,
    "trap-bloom-dynamo-eager-op18": {"bias": "general", "rotary": None, "kv_heads": 4},
    "trap-prefixlm-dynamo-sdpa-op18": None,
}
IGNORE_PADDING = ("bert", "granite", "llama-genai", "qwen2-genai", "trap")


@pytest.mark.parametrize("name", support.ATTENTION_NAMES)
def test_what_is_fused(name, exports):
    optimized = exports(name)[1]
    fused = [
        entry for entry in read_log(log_path(optimized)) if (entry["pass"], entry["status"]) == ("attention", "fused")
    ]
    assert not any(entry["pass"] in ("recurrence", "sparse") for entry in read_log(log_path(optimized)))
    facts = FACTS.get(name, {})
    assert len(fused) == (0 if facts is None else 2)
    if fused:
        assert (PLAIN | facts).items() <= fused[0]["facts"].items()
        original = {node.name for node in support.export(name).graph.node}
        assert original >= {fused[0]["anchor"], *fused[0]["replaced"]} and fused[0]["anchor"] in fused[0]["replaced"]
    model = load(optimized)
    nodes = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    assert len(nodes) == (0 if "prefixlm" in name else 2)
    assert all(
        json.loads(node.metadata_props[f"fusewright.{key}"])["version"] == 1
        for node in nodes
        for key in ("route", "recipe")
    )
    assert not analyse(model).unresolved()
    interface = Interface.read(model)
    assert interface.obstacle() is None
    assert interface.honours_padding == (not name.startswith(IGNORE_PADDING))
    for past, present in interface.state.items():
        assert past.split(".")[-2:] == present.split(".")[-2:]


@pytest.mark.parametrize("name", EXPORT_NAMES)
@pytest.mark.sweep(only=r"-(llama-dynamo-sdpa-op18|gdn-qwen35-genai)]")
def test_results_stay(name, backend, exports):
    quick = backend == "webgpu" and name not in (LLAMA, "dsa-qwen4-hybrid-gather")
    outcome = compare(*exports(name), backend=backend, inputs=None, tolerance=None, quick=quick)
    assert outcome.passed, "\n".join(outcome.lines())
    assert not any(note.startswith("on the host") for note in outcome.notes)


@pytest.mark.parametrize("name", EXPORT_NAMES)
def test_optimizing_twice_changes_nothing(name, exports, tmp_path):
    compiler.optimize(exports(name)[1]).save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == exports(name)[1].read_bytes()


@pytest.mark.parametrize("name", ["phi3-hf-sdpa", "gdn-qwen35-chunked-static"])
def test_a_guard_that_counts_visible_keys_in_floats_goes_with_the_dense_mask(name, exports):
    assert not {"GatherND", "LessOrEqual"} & {node.op_type for node in load(exports(name)[1]).graph}


def test_bytes_do_not_depend_on_the_hash_seed(exports, tmp_path, monkeypatch):
    original, optimized = exports("gptoss-dynamo-eager-op18")
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        subprocess.run([sys.executable, "-m", "compiler", "optimize", original, "-o", tmp_path / "m.onnx"], check=True)
        assert (tmp_path / "m.onnx").read_bytes() == optimized.read_bytes()
        assert (tmp_path / "m.rewrites.jsonl").read_bytes() == log_path(optimized).read_bytes()


@pytest.mark.parametrize(
    "name", [LLAMA, "gpt2-optimum-eager", "llama-dynamo-sdpa-op18-static", "qwen3-mobius", "bert-dynamo-sdpa-op18"]
)
def test_names_do_not_matter(name, exports):
    model = ir.from_proto(support.export(name))
    renamed = {}
    for index, value in enumerate((*model.graph.inputs, *model.graph.outputs)):
        renamed[value.name], value.name = f"v{index * 7 % 23}", f"v{index * 7 % 23}"
    for node in model.graph:
        node.name = None
    result, wanted = compiler.optimize(model), Interface.read(load(exports(name)[1]))
    found = Interface.read(result.model)
    assert {renamed[name]: port.role for name, port in wanted.inputs.items()} == {
        n: p.role for n, p in found.inputs.items()
    }
    assert {renamed[past]: renamed[present] for past, present in wanted.state.items()} == found.state
    assert sum(node.op_type == "GroupQueryAttention" for node in result.model.graph) == 2


def test_the_callers_model_is_not_changed():
    proto = support.export(LLAMA)
    model = ir.from_proto(proto)
    before = proto.SerializeToString(), ir.to_proto(model).SerializeToString()
    compiler.optimize(proto), compiler.optimize(model)
    assert (proto.SerializeToString(), ir.to_proto(model).SerializeToString()) == before


def test_assume_unpadded_drops_the_bias_and_says_so():
    result = compiler.optimize(support.export(LLAMA), assume_unpadded=True)
    assert all(node.inputs[10] is None for node in result.model.graph if node.op_type == "GroupQueryAttention")
    interface = Interface.read(result.model)
    assert interface.assumes_unpadded and not interface.honours_padding


def test_a_rewrite_that_differs_is_undone(monkeypatch):
    from passes.attention import emit

    monkeypatch.setattr(emit, "score_bias", lambda *_: None)
    result = compiler.optimize(support.export(LLAMA))
    entries = [entry for entry in result.log if entry["pass"] == "attention"]
    assert [entry["status"] for entry in entries] == ["rejected"] * 2
    assert "padded" in entries[0]["reason"]
    counts = result.log[-1]["after"]
    assert (counts["Softmax"], counts.get("GroupQueryAttention")) == (2, None)


def test_constants_are_compared_exactly():
    g = support.Graph()
    x = g.input("x", "float32", ["n"])
    result = compiler.optimize(g.model(g.Neg(g.Mul(g.Add(g.Mul(g.Add(x, 1e-9), 1.000005), 0.0), 1.0))))
    assert [node.op_type for node in result.model.graph] == ["Add", "Mul", "Neg"]


def test_a_branch_on_a_known_shape_is_inlined():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        main (float[n, 1] x) => (float[n] y) {
            one = Constant<value_ints = [1]>()
            width = Shape<start = 1>(x)
            narrow = Equal(width, one)
            picked = If(narrow) <
                then_branch = a () => (float[n] s) { axes = Constant<value_ints = [1]>()  s = Squeeze(x, axes) },
                else_branch = b () => (float[n] t) { t = ReduceSum<keepdims = 0>(x, one) }>
            y = Neg(picked)
        }""")
    assert [node.op_type for node in compiler.optimize(model).model.graph] == ["Squeeze", "Neg"]


@pytest.mark.parametrize("name", [LLAMA, "llama-optimum-sdpa", "gptneox-torchscript-eager-op17"])
def test_one_name_for_different_lengths(name, tmp_path):
    model = support.export(name)
    del model.graph.value_info[:]
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim[1:]:
            if dim.dim_param:
                dim.dim_param = "sequence"
    onnx.save(model, tmp_path / "model.onnx")
    result = compiler.optimize(model)
    result.save(tmp_path / "model.opt.onnx")
    assert result.log[-1]["after"]["GroupQueryAttention"] == 2
    assert compare(
        tmp_path / "model.onnx", tmp_path / "model.opt.onnx", backend="cpu", inputs=None, tolerance=None
    ).passed
