"""The commands as users run them: what they print, their exit status, and the files that they leave."""

import json
import os

import numpy as np
import onnx
import pytest

from tests import support
from tests.support import LLAMA, save_tokenizer


def save_external(folder):
    folder.mkdir()
    onnx.save(support.export(LLAMA), folder / "model.onnx", save_as_external_data=True, location="weights.bin")


def test_optimize_inspect_verify(cli, tmp_path):
    onnx.save(support.export(LLAMA), "model.onnx")
    assert cli("compiler inspect model.onnx --missed")[1].startswith("model.onnx is not optimized")
    status, out, _ = cli("compiler optimize model.onnx --require-fused --route gqa=generic --max-context 100")
    assert status == 0 and "212 nodes became" in out and "fused 2 of 2 GroupQueryAttention" in out
    assert sorted(os.listdir()) == ["model.onnx", "model.opt.onnx", "model.opt.rewrites.jsonl"]
    layer = json.loads(cli("compiler inspect model.opt.onnx --json")[1])["layers"][0]
    assert (layer["facts"]["kv_heads"], layer["route"]["pinned"]) == (2, "generic")
    assert layer["recipe"]["backends"]["cuda"]["routes"]["generic"]["bound"] == 100 * 64 * 4
    assert "not flash_prefill: tensor cores need float16" in cli("compiler inspect model.opt.onnx")[1]
    assert cli("compiler inspect model.opt.onnx --missed")[1] == "nothing was missed\n"
    status, out, _ = cli("compiler verify model.onnx model.opt.onnx --backend cpu")
    assert status == 0 and "padded decode" in out and "present.1.value" in out


def test_a_miss_is_explained(cli):
    onnx.save(support.export("trap-prefixlm-dynamo-sdpa-op18"), "model.onnx")
    status, out, err = cli("compiler optimize model.onnx --require-fused")
    assert status == 1 and "fused 0 of 2" in out and "see later keys" in out and "2 layers" in err
    missed = cli("compiler inspect model.opt.onnx --missed")[1]
    assert missed.count("hint: ") == 1 and "GroupQueryAttention missed 2 times" in missed
    assert len(json.loads(cli("compiler inspect model.opt.onnx --missed --json")[1])["layers"]) == 2


def test_verify_fails_on_other_weights(cli, model):
    other = onnx.load(model)
    weight = max(other.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) + np.float32(0.01)).tobytes()
    onnx.save(other, "other.onnx")
    status, out, _ = cli("compiler verify other.onnx model.opt.onnx --backend cpu")
    assert status == 1 and "FAILED" in out


def test_names_stay_text(cli):
    hostile, proto = "<script>alert(1)</script>\x1b[2J", support.export(LLAMA)
    for node in proto.graph.node:
        node.name += hostile
    onnx.save(proto, "model.onnx")
    cli("compiler optimize model.onnx")
    status, out, _ = cli("compiler inspect model.opt.onnx --html page.html")
    assert status == 0 and "\x1b" not in out and "alert(1)" in out
    with open("page.html") as file:
        page = file.read()
    assert "<script>alert" not in page and "&lt;script&gt;alert" in page and page.count("<svg") == 2


def test_external_weights_stay_external_and_movable(cli, tmp_path):
    save_external(tmp_path / "in")
    assert cli("compiler optimize in/model.onnx -o out/m.onnx")[0] == 0
    assert sorted(os.listdir("out")) == ["m.onnx", "m.onnx.data", "m.rewrites.jsonl"]
    os.rename("out", "moved")
    assert cli("compiler verify in/model.onnx moved/m.onnx --backend cpu")[0] == 0


def test_a_hub_cache_with_links(cli, tmp_path):
    save_external(tmp_path / "blobs")
    os.mkdir("snapshot")
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        os.rename(f"blobs/{name}", f"blobs/{blob}")
        os.symlink(f"../blobs/{blob}", f"snapshot/{name}")
    assert cli("compiler optimize snapshot/model.onnx")[0] == 0


@pytest.mark.parametrize(
    ("damage", "message"), [(os.remove, "is missing"), (lambda path: os.truncate(path, 5000), "too short")]
)
def test_damaged_weights(damage, message, cli, tmp_path):
    save_external(tmp_path / "in")
    damage("in/weights.bin")
    status, _, err = cli("compiler optimize in/model.onnx")
    assert status == 2 and message in err and "weights.bin" in err


@pytest.mark.parametrize("contents", [b"", b"hello", b"version https://git-lfs.github.com/spec/v1\n", "half"], ids=str)
@pytest.mark.parametrize("command", ["compiler optimize", "compiler inspect", "runtime run"])
def test_a_file_that_is_not_a_model(command, contents, cli, model):
    model.write_bytes(model.read_bytes()[:50_000] if contents == "half" else contents)
    status, out, err = cli(f"{command} model.onnx")
    assert (status, out, err.count("\n")) == (2, "", 1) and "model.onnx is" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compiler optimize absent.onnx", "does not exist"),
        ("compiler optimize model.onnx -o model.onnx", "would be overwritten"),
        ("compiler optimize model.onnx --skip attention", "gqa, dsa, gdn"),
        ("compiler optimize model.onnx --route gqa=fast", "no route 'fast'"),
        ("compiler optimize model.onnx --route gqa=flash_prefill", "float16 or bfloat16"),
        ("compiler optimize model.onnx --role ids=tokens", "the inputs are input_ids"),
        ("compiler inspect model.opt.onnx --html model.opt.onnx", "would be overwritten"),
        ("runtime run model.opt.onnx --outputs model.opt.onnx", "would be overwritten"),
        ("runtime run model.opt.onnx --trace model.opt.onnx", "would be overwritten"),
        ("runtime run model.opt.onnx --inputs model.onnx", "numpy.savez"),
        ("runtime generate model.opt.onnx --prompt hello", "tokenizer.json is missing"),
    ],
)
def test_bad_usage_changes_nothing(line, message, cli, model):
    before = {path: path.read_bytes() for path in model.parent.iterdir()}
    status, _, err = cli(line)
    assert status == 2 and message in err
    assert {path: path.read_bytes() for path in model.parent.iterdir()} == before


def test_a_failed_save_leaves_the_earlier_files(cli, model, monkeypatch):
    before = {path: path.read_bytes() for path in model.parent.iterdir()}

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    assert cli("compiler optimize model.onnx --skip gqa")[0] == 2
    assert {path: path.read_bytes() for path in model.parent.iterdir()} == before


def test_run_saves_its_outputs(cli, model, backend):
    status, out, _ = cli(f"runtime run model.opt.onnx --outputs out.npz --profile --backend {backend}")
    assert status == 0 and f"backend {backend}" in out
    assert np.load("out.npz")["logits"].shape == (1, 8, 128)


@pytest.mark.parametrize(("command", "tracks"), [("run", 1), ("generate --raw --prompt w5,w6 --max-new-tokens 3", 2)])
def test_a_trace_has_every_launch(command, tracks, cli, model, gpu):
    save_tokenizer()
    status, out, err = cli(f"runtime {command} model.opt.onnx --backend {gpu} --trace trace.json")
    assert status == 0 and "of limit" in out + err
    events = json.loads((model.parent / "trace.json").read_text())["traceEvents"]
    attention = [event for event in events if event["name"].startswith("GroupQueryAttention (")]
    assert len({event["tid"] for event in attention}) == tracks
    assert all(event["dur"] > 0 and event["args"]["bytes"] > 0 for event in attention)


def test_a_profile_on_cpu_is_refused_before_any_token(cli, model):
    save_tokenizer()
    status, out, err = cli("runtime generate model.opt.onnx --backend cpu --raw --prompt w5 --profile")
    assert (status, out) == (2, "") and "can be profiled" in err


def test_generate_uses_the_chat_template(cli, model):
    save_tokenizer()
    template = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w9{% endif %}"
    (model.parent / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "chat_template": template}))
    line = "runtime generate model.opt.onnx --backend cpu --max-new-tokens 6 --prompt"
    status, out, err = cli(line, "w5 w6")
    assert status == 0 and len(out.split()) == 6 and "4 prompt tokens" in err and "tokens per second" in err
    assert cli(line, "w1 w5 w6 w9", "--raw")[1] == out


def test_devices(cli):
    status, out, _ = cli("runtime devices")
    assert status == 0 and [line.split()[0] for line in out.splitlines()] == ["cuda", "webgpu", "cpu", "auto"]
