"""What `inspect` and the summary of `optimize` say."""

import html
import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

from compiler.layer_text import groups
from compiler.log_file import read_log
from compiler.summary import summary
from runtime.graph.loading import load
from tests import support

ADVICE = "optimize the original model again"
RELEASED = Path(__file__).parents[1] / "released"
LOG = Path("model.opt.rewrites.jsonl")


def change_layers(change):
    log = read_log(LOG)
    for index, entry in enumerate(entry for entry in log if entry["op"] == "GroupQueryAttention"):
        change(index, entry)
    LOG.write_text("".join(f"{json.dumps(entry)}\n" for entry in log))


def test_identical_layers_are_shown_once_with_their_proofs(cli, model):
    change_layers(lambda _, entry: entry.update(requires=[{"kind": "binary", "input": "attention_mask"}]))
    out = cli("compiler inspect . --html page.html")[1]
    layers = json.loads(cli("compiler inspect . --json")[1])["layers"]
    assert len(layers) == 2 and layers[0]["proved"]
    assert "GroupQueryAttention, 2 identical layers (0-1)" in out and out.count("workspace") == 1
    lines = [f"proved: {claim}" for claim in layers[0]["proved"]]
    lines.append("requires: input 'attention_mask' holds only 0 and 1")
    page = html.unescape(Path("page.html").read_text())
    assert all(out.count(f"  {line}\n") == page.count(f"<li>{line}</li>") == 1 for line in lines)
    assert ADVICE not in out + page


def test_proofs_outlive_the_log(cli, model):
    proved = json.loads(cli("compiler inspect . --json")[1])["layers"][0]["proved"]
    LOG.unlink()
    found = json.loads(cli("compiler inspect . --json")[1])
    assert (found["layers"][0]["proved"], found["advice"]) == (proved, None)


def test_reasons_are_lines_of_their_own(cli, model):
    change_layers(lambda i, entry: entry["facts"].update(rotary_outside=f"node 'mul_{i}'", bias_because="it is ALiBi"))
    out = cli("compiler inspect .")[1]
    assert "  the rotary embedding stays outside: node 'mul_0'\n  the mask is passed as a bias: it is ALiBi\n" in out
    assert "2 identical layers" in out and "bias_because" not in out


def test_a_requirement_on_sizes_is_a_formula(cli, model):
    premise = {"kind": "at_least", "size": ["mask", 1], "other": ["+", ["ids", 1], 2]}
    change_layers(lambda _, entry: entry.update(requires=[premise, {"kind": "newer"}]))
    out = cli("compiler inspect .")[1]
    assert "  requires: mask.shape[1] is at least ids.shape[1] + 2\n  requires: kind newer\n" in out


def test_layers_that_differ_stay_apart(cli, model):
    layer = json.loads(cli("compiler inspect . --json")[1])["layers"][0]
    windows = (8, 8, 8, 9, 8, 9)
    titles = [group.title for group in groups([layer | {"facts": {"window": size}} for size in windows])]
    assert len(titles) == 2 and "4 identical layers (0-2, 4)" in titles[0] and "2 identical layers (3, 5)" in titles[1]


@pytest.mark.parametrize("state", ["as released", "without its log", "optimized again"])
def test_advice_for_a_file_of_an_earlier_release(state, cli):
    shutil.copy(RELEASED / "version1.opt.onnx", "model.opt.onnx")
    shutil.copy(RELEASED / "version1.opt.rewrites.jsonl", LOG)
    if state == "without its log":
        LOG.unlink()
    elif state == "optimized again":
        os.rename("model.opt.onnx", "model.onnx")
        assert ADVICE in cli("compiler optimize model.onnx")[1]
    for options in ("", "--missed", "--json", "--html page.html"):
        status, out, errors = cli(f"compiler inspect model.opt.onnx {options}")
        assert (status, out.count(ADVICE), errors) == (0, 1, "")
    assert ADVICE in Path("page.html").read_text()


def test_no_advice_for_an_exporters_own_fused_nodes(cli):
    onnx.save(support.export("qwen2-genai-fp32"), "model.onnx")
    out = cli("compiler optimize model.onnx")[1]
    assert "already had" in out and ADVICE not in out + cli("compiler inspect .")[1]
    assert out.count("float32 weights rule out") == 1 and "export in float16 or bfloat16" in out


def test_16_bit_weights_get_no_note():
    assert not any("float32" in line for line in summary(load(support.export("cohere-dynamo-sdpa-op18-fp16")), []))
