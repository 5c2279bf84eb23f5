"""Models, feeds, prompts and tokenizers as people have them."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import compiler
import runtime
from compiler.result import log_path
from runtime.cli.optimizing import optimized_path
from runtime.graph.loading import load
from runtime.io.folders import model_file
from runtime.ops.accuracy import relative_error
from runtime.session.sample_feeds import sample_feeds
from tests import support
from tests.support import LLAMA, Graph, on_onnxruntime, save_tokenizer

GENERATE = "runtime generate . --backend cpu --max-new-tokens 4"


def unnamed(proto):
    for node in proto.graph.node:
        node.name = ""


def same_names(proto):
    for node in proto.graph.node:
        node.name = "node"


def weights_as_inputs(proto):
    proto.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in proto.graph.initializer
    )


def no_shapes(proto):
    del proto.graph.value_info[:]
    for value in proto.graph.output:
        value.type.tensor_type.ClearField("shape")


def in_a_function(proto):
    graph = proto.graph
    inputs, outputs = [each.name for each in (*graph.input, *graph.initializer)], [each.name for each in graph.output]
    proto.functions.append(helper.make_function("local", "All", inputs, outputs, graph.node, proto.opset_import))
    proto.opset_import.append(helper.make_opsetid("local", 1))
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("All", inputs, outputs, domain="local"))


@pytest.mark.parametrize(
    "form", [unnamed, same_names, weights_as_inputs, no_shapes, in_a_function, "one file", "a file each"]
)
def test_forms_of_a_model(form, cli, exports):
    proto, folder = support.export(LLAMA), Path("mes modèles (2)")
    folder.mkdir()
    if isinstance(form, str):  # shape constants too
        how = {"all_tensors_to_one_file": form == "one file", "location": "poids é.pb", "convert_attribute": True}
        onnx.save(proto, folder / "déjà vu.onnx", save_as_external_data=True, size_threshold=0, **how)
    else:
        form(proto)
        onnx.save(proto, folder / "déjà vu.onnx")
    assert cli("compiler optimize --require-fused", str(folder))[0] == 0
    moved = Path(shutil.copytree(folder, "moved", ignore=lambda _, names: [n for n in names if ".opt." not in n]))
    feeds = sample_feeds(load(moved))
    logits = runtime.InferenceSession(moved, "cpu").run(None, feeds)[0]
    assert relative_error(logits, on_onnxruntime(exports(LLAMA)[0], feeds)[0]) < 1e-5


def test_a_folder_as_the_hub_lays_it_out(cli, exports):
    Path("onnx").mkdir()
    for name in ("model.onnx", "model_fp16.onnx"):
        shutil.copy(exports(LLAMA)[0], f"onnx/{name}")
    save_tokenizer()
    assert cli("compiler optimize .")[0] == cli("compiler verify . . --backend cpu")[0] == 0
    assert cli("compiler inspect .")[0] == cli("compiler estimate . --backend cuda")[0] == 0
    first = cli(f"{GENERATE} --prompt w5")[1].split()[0]
    Path("config.json").write_text(json.dumps({"text_config": {"eos_token_id": [int(first[1:])]}}), "utf-16")
    assert cli(f"{GENERATE} --prompt w5")[1].split() == [first]


def test_a_folder_with_no_single_model(cli):
    assert "holds no .onnx file" in cli("compiler optimize .")[2]
    for name in ("a.onnx", "b.onnx"):
        Path(name).touch()
    assert "name one of a.onnx, b.onnx" in cli("compiler optimize .")[2]


@pytest.mark.parametrize("stem", ["model", "llama"])
def test_a_quantized_copy_does_not_stand_in_for_its_original(stem, cli, exports):
    shutil.copy(exports(LLAMA)[0], f"{stem}.onnx")
    shutil.copy(exports(LLAMA)[1], f"{stem}.int4.opt.onnx")  # as `chat` leaves it, whatever its weights
    shutil.copy(log_path(exports(LLAMA)[1]), f"{stem}.int4.opt.rewrites.jsonl")
    assert f"wrote {stem}.int8.onnx" in cli("compiler quantize . --weights int8 --calibration none")[1]
    assert not any(entry["pass"] == "attention" for entry in compiler.quantize(".", calibration="none").log)
    assert model_file(Path()).name == f"{stem}.int4.opt.onnx"  # the only one that a `Generator` can run
    assert optimized_path(Path()).name == model_file(Path()).name == f"{stem}.opt.onnx"


def test_a_read_only_folder(cli, exports, monkeypatch):
    shutil.copytree(exports(LLAMA)[0].parent, "fixed")
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "fixed")  # permissions do not bind root
    status, _, err = cli("compiler optimize fixed")
    assert status == 2 and "read-only" in err
    assert cli("compiler optimize fixed -o out/m.onnx")[0] == 0


def test_a_model_over_2_gb(cli):
    g = Graph()
    proto = g.model(g.Gather("table", g.input("ids", np.int64, ["n"])))
    table = proto.graph.initializer.add(name="table", data_type=1, dims=[2**19 + 1, 1024], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    Path("model.onnx").write_bytes(proto.SerializeToString())
    with open("table.bin", "wb") as file:
        file.seek(2**31)
        file.write(np.arange(1024, dtype=np.float32).tobytes())
    assert cli("compiler optimize model.onnx")[0] == 0
    (rows,) = runtime.InferenceSession("model.opt.onnx", "cpu").run(None, {"ids": [2**19]})
    os.remove("model.opt.onnx.data")
    assert rows[0].tolist() == list(range(1024))


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_save_that_is_cut_short_changes_nothing(fault, earlier, tmp_path, monkeypatch):
    g = Graph()
    proto = g.model(g.Add(g.input("x", np.float32, [999]), np.arange(999, dtype=np.float32)))
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True)
    for name in ("out.onnx", "out.onnx.data", "out.rewrites.jsonl") * earlier:
        (tmp_path / name).write_text(name)
    before, result = {path: path.read_bytes() for path in tmp_path.iterdir()}, compiler.optimize(tmp_path / "in.onnx")
    for moves in range(5 if earlier else 3):
        turns = iter(range(99))

        def replace(source, target, moves=moves, turns=turns):
            if next(turns) == moves:
                raise fault
            os.rename(source, target)

        monkeypatch.setattr(os, "replace", replace)
        with pytest.raises(fault):
            result.save(tmp_path / "out.onnx")
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("form", ["int32.npz", "tokens.npy", "tokens.json", "utf-8-sig", "utf-16"])
def test_forms_of_feeds(form, cli, model):
    feeds = sample_feeds(load("model.opt.onnx"))
    if form == "int32.npz":
        np.savez(form, **{name: array.astype(np.int32) for name, array in feeds.items()})
    elif form == "tokens.npy":
        np.save(form, feeds["input_ids"][0].astype(">u2"))
    elif form == "tokens.json":
        Path(form).write_text(str(feeds["input_ids"][0].tolist()))
    else:
        Path(form).write_text(json.dumps({name: array.tolist() for name, array in feeds.items()}, indent=1), form)
    assert cli(f"runtime run . --backend cpu --inputs {form} --outputs out.npz")[0] == 0
    assert relative_error(np.load("out.npz")["logits"], on_onnxruntime(model, feeds)[0]) < 1e-5
    assert cli(f"compiler verify . . --backend cpu --inputs {form}")[0] == 0


@pytest.mark.parametrize(
    ("dtype", "feed", "fits"),
    [
        (np.float16, [0.1, float("inf")], True),
        (np.float16, [1e6], False),
        (np.float32, np.array([0.5, np.nan]), True),
        (np.float32, np.array([0.1]), False),
        (np.float32, np.array([2**24 + 1]), False),
        (np.int32, [2**31], False),
        (np.int64, np.array([2**63], np.uint64), False),
        (np.int64, [1.0], True),
        (np.int64, [1.5], False),
        (np.int64, [float("nan")], False),
        (np.int64, ["1"], False),
        (np.int64, [[1], [2, 3]], False),
        (np.bool_, [0, 1], True),
        (np.bool_, [2], False),
    ],
)
def test_only_lossless_casts_are_made(dtype, feed, fits):
    g = Graph()
    session = runtime.InferenceSession(g.model(g.Identity(g.input("x", dtype, ["n"]))), "cpu")
    if fits:
        np.testing.assert_array_equal(session.run(None, {"x": feed})[0], np.array(feed, dtype), strict=True)
    else:
        with pytest.raises(ValueError, match="input 'x'"):
            session.run(None, {"x": feed})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_forms_of_a_prompt(encoding, cli, model, monkeypatch):
    seen, raw = [], "w5 café\r\nw6\rw7\r\n".encode(encoding)
    save_tokenizer()
    Path("prompt.txt").write_bytes(raw)
    monkeypatch.setattr("runtime.cli.commands.Text.encode", lambda _, prompt, chat: seen.append(prompt) or [1])
    for option in ("--prompt-file prompt.txt", "--prompt -", ""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(raw)))
        status, _, err = cli(f"{GENERATE} {option}")
        assert status == 0 and ("Windows-1252" in err) == (encoding == "cp1252")
    assert seen == ["w5 café\nw6\nw7"] * 3


@pytest.mark.parametrize(("raw", "message"), [(b"\n", "is empty"), (b"\x89PNG\0\0\0\0\x81", "not text")])
def test_a_file_that_is_no_prompt(raw, message, cli, model):
    save_tokenizer()
    Path("prompt.txt").write_bytes(raw)
    status, _, err = cli(f"{GENERATE} --prompt-file prompt.txt")
    assert status == 2 and message in err


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_forms_of_a_chat_template(file, cli, model):
    template = "w1 {{ messages[0].content }} {% generation %}w2 {%- endgeneration %} w3"
    save_tokenizer()
    listed = [{"name": "tools", "template": ""}, {"name": "default", "template": template}]
    fields = {"chat_template": listed if "config" in file else template}
    Path(file).write_text(json.dumps(fields) if file.endswith(".json") else template)
    assert "4 prompt tokens" in cli(f"{GENERATE} --prompt w5")[2]


@pytest.mark.parametrize(
    "setting",
    [
        {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}},
        {"padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "w0"}},
    ],
)
def test_a_tokenizer_file_neither_cuts_nor_pads_a_prompt(setting, cli, model):
    save_tokenizer()
    path = Path("tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    assert "4 prompt tokens" in cli(GENERATE, "--prompt", "w5 w6 w7 w8")[2]
