"""A model that is damaged or oversized gets one clear message, and none of its text reaches a kernel."""

import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import compiler
import runtime
from tests import support
from tests.support import LLAMA, Graph, save_tokenizer


def small():
    g = Graph()
    return g.model(g.Neg(g.Add(g.input("x", np.float32, [4]), np.ones(4, np.float32))))


def cycle(proto):
    proto.graph.node[0].input[0] = proto.graph.node[1].output[0]


def undefined(proto):
    proto.graph.node[0].input[0] = "absent"


def unknown_op(proto):
    proto.graph.node[1].op_type = "Frobnicate"


def unknown_domain(proto):
    proto.graph.node[1].domain = "com.example"
    proto.opset_import.append(helper.make_opsetid("com.example", 1))


def unknown_opset(proto):
    proto.opset_import[0].version = 999


def no_opset(proto):
    del proto.opset_import[:]


def short_weight(proto):
    proto.graph.initializer[0].raw_data = bytes(7)


def missing_operand(proto):
    del proto.graph.node[0].input[1]


def weights_in(location, contents):
    def change(proto):
        Path("in", location).write_bytes(contents)
        weight = proto.graph.initializer[0]
        weight.ClearField("raw_data")
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=location)

    return change


def functions(count, calls, last="Neg"):
    """Each calls the next, `calls` times."""

    def change(proto):
        proto.opset_import.append(helper.make_opsetid("local", 1))
        for n in range(count):
            op = f"F{n + 1}" if n + 1 < count else last
            nodes = [
                helper.make_node(op, [f"v{k}"], [f"v{k + 1}"], domain="local" * (op != "Neg")) for k in range(calls)
            ]
            proto.functions.append(
                helper.make_function("local", f"F{n}", ["v0"], [f"v{calls}"], nodes, proto.opset_import)
            )
        proto.graph.node[1].domain, proto.graph.node[1].op_type = "local", "F0"

    return change


@pytest.mark.parametrize("command", ["compiler optimize", "runtime run --backend cpu", "runtime run --backend webgpu"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cycle, "cycle"),
        (undefined, "nothing defines 'absent'"),
        (unknown_op, "'Frobnicate'"),
        (unknown_domain, "'com.example'"),
        (unknown_opset, "opset 999"),
        (no_opset, "no opset"),
        (short_weight, "does not fit its shape"),
        (missing_operand, "Add"),
        (weights_in("../outside.bin", bytes(16)), "outside the model's folder"),
        (weights_in("w.bin", b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (functions(25, 2), "the limit is 1,000,000"),
        (functions(40, 1), "more than 30 deep"),
        (functions(2, 1, "F0"), "calls itself"),
    ],
)
def test_it_is_refused_quickly(damage, message, command, cli, request):
    if "webgpu" in command:
        request.getfixturevalue("webgpu")
    Path("in").mkdir()
    damage(proto := small())
    Path("in/model.onnx").write_bytes(proto.SerializeToString())
    started = time.process_time()
    status, out, err = cli(f"{command} in/model.onnx")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert time.process_time() - started < 5 and not Path("in/model.opt.onnx").exists()


def test_huge_constants_are_not_folded():
    g = Graph()
    made = [g.ConstantOfShape([10**6, 10**6]), g.Expand(1.0, [10**12]), g.Range(0, 10**12, 1), g.Tile([1.0], [10**12])]
    made.append(g.Mul(np.ones((9000, 1), np.float32), np.full((1, 9000), 2, np.float32)))
    assert len(compiler.optimize(g.model(*map(g.Neg, made))).model.graph) == 10


def test_no_text_of_a_model_reaches_a_kernel(described):
    card, proto, mark = described(90), support.export(LLAMA), "{{ 7 * 7 }}*/marked"
    for node in proto.graph.node:
        node.name += mark
        for names in (node.input, node.output):
            names[:] = [name and name + mark for name in names]
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.name += mark
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param.isidentifier():
                dim.dim_param += "marked"
    for tensor in proto.graph.initializer:
        tensor.name += mark
    list(runtime.Generator(compiler.optimize(proto).model).generate([1, 2, 3], 2))
    sources = [getattr(launch, "source", "") for plan in card.plans for launch in plan]
    assert len(sources) > 20 and not any("marked" in source for source in sources)


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ 'a' * 10**12 }}", "{{ range(99999999) }}", "{{ 1 / 0 }}", "{%"]
)
def test_a_chat_template_is_sandboxed(template, cli, model):
    save_tokenizer()
    Path("chat_template.jinja").write_text(template)
    status, _, err = cli("runtime generate . --backend cpu --prompt w5")
    assert status == 2 and "the chat template fails" in err
