"""Damaged models, logs and metadata get exit status 2 and one line that names the cause, from every command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import compiler
from tests.compiler import fuzzing
from tests.compiler.fuzzing import ESTIMATE, INSPECT, OPTIMIZE, RUN, check
from tests.support import Graph, on_onnxruntime

VERIFY = "verify m.onnx m.onnx --backend cpu"
EVERY_COMMAND = (OPTIMIZE, *INSPECT, ESTIMATE, RUN, VERIFY)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small_model():
    g = Graph()
    rows = g.Gather(np.ones((50, 8), np.float32), g.input("ids", np.int64, ["b", "s"]))
    return g.model(g.Cast(g.Softmax(g.Add(rows, 1.0), axis=-1), to=1))


def attribute(index, name, value):
    return lambda model: model.graph.node[index].attribute[0].CopyFrom(helper.make_attribute(name, value))


def dimension(size):
    return lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[1], "dim_value", size)


def external(key, value):
    def damage(model):
        fuzzing.make_external(model)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value

    return damage


def operand(name):
    return lambda model: model.graph.node[1].input.__setitem__(1, name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (attribute(2, "axis", 7), "axis 7 does not exist"),
        (attribute(2, "axis", "last"), "STRING for its attribute axis"),
        (attribute(3, "to", 99), "unknown type 99"),
        (attribute(3, "too", 1), "lacks its attribute to"),
        (dimension(0), "always empty"),
        (dimension(2**31), "most elements"),
        (external("offset", "-8"), "offset '-8'"),
        (external("length", "-8"), "length '-8'"),
        (external("length", "8"), "does not fit its shape"),
        (external("offset", "8"), "too short"),
        (operand(""), "lacks its input B"),
        (operand("ids"), "mixes float and int64"),
        (lambda model: setattr(model.graph.initializer[0], "data_type", 99), "unknown type 99"),
    ],
)
def test_a_damaged_model(damage, message):
    model = small_model()
    damage(model)
    Path("m.onnx").write_bytes(model.SerializeToString())
    for command in EVERY_COMMAND:
        assert message in check(command), command


def test_a_name_that_is_not_text():
    Path("m.onnx").write_bytes(small_model().SerializeToString().replace(b"Softmax2", b"Softmax\xff"))
    assert all("not UTF-8" in check(command) for command in EVERY_COMMAND)


def test_onnx_ir_adds_no_lines_of_its_own():
    model = small_model()
    operand("absent")(model)
    onnx.save(model, "m.onnx")
    words = [sys.executable, "-m", "compiler", "inspect", Path("m.onnx").absolute()]
    done = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "nothing defines 'absent'" in done.stderr


def test_an_inputs_shape_may_be_read_as_data():
    g = Graph()
    model = g.model(g.Gather(g.Shape(g.input("ids", np.int64, ["b", "s"])), "ids"))
    optimized = ir.to_proto(compiler.optimize(model).model)
    assert on_onnxruntime(optimized, {"ids": np.array([[0, 1, 1]])})[0].tolist() == [[1, 3, 3]]


def test_a_cache_may_be_declared_empty():
    g = Graph()
    new = g.input("new", np.float32, [1, 2, "s", 8])
    compiler.optimize(g.model(g.Concat(g.input("past", np.float32, [1, 2, 0, 8]), new, axis=2)))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("op", ["x"]),
        ("status", "done"),
        ("reason", 3),
        ("error", "small"),
        ("error", 10**400),
        ("facts", []),
        ("replaced", 5),
        ("node", {}),
        ("proved", "all"),
        ("requires", ["x"]),
        ("before", {"Add": "1"}),
        ("picture", {"before": [["Add", "a", [0]]]}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_log_with_a_wrong_type(field, value):
    onnx.save(small_model(), "m.onnx")
    record = {"version": 1, "pass": "attention", "status": "fused", "op": "Add", "anchor": None, "reason": ""}
    Path("m.rewrites.jsonl").write_text(json.dumps(record | {field: value}))
    assert all(f"damaged field {field!r}" in check(command) for command in INSPECT)


@pytest.mark.parametrize(("field", "value"), [("vocabulary", "50"), ("max_context", -1), ("symbols", [])])
def test_an_interface_with_a_wrong_value(field, value):
    result = compiler.optimize(small_model())
    fields = json.loads(result.model.metadata_props["fusewright.io"])
    result.model.metadata_props["fusewright.io"] = json.dumps(fields | {field: value})
    result.save("m.onnx")
    assert all("fusewright.io is damaged" in check(command) for command in (ESTIMATE, RUN, VERIFY))
    assert not check(OPTIMIZE)


@pytest.mark.parametrize("seed", range(40))
def test_seeded_damage(seed):
    _, commands = fuzzing.write_case(seed)
    for command in commands:
        check(command)
