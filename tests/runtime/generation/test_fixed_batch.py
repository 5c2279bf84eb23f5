"""An export whose batch is fixed above 1 gives the tokens of the same model with a dynamic batch."""

import pytest

import compiler
import runtime
from runtime.generation.engine.limits import CHUNKS
from tests import support
from tests.support import LLAMA

PROMPTS = [list(range(3, 40)), [7]]


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    model = support.export(LLAMA)
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param == batch:
                dim.dim_value = 3
    folder = tmp_path_factory.mktemp("fixed")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    compiler.optimize(folder / "model.onnx").save(folder / "model.opt.onnx")
    return folder


def test_a_fixed_batch_generates_as_a_dynamic_one(fixed, backend, exports, monkeypatch):
    monkeypatch.setitem(CHUNKS, backend, 16)  # so that a chunk fills the buffer of its tokens
    wanted = runtime.Generator(exports(LLAMA)[1], "cpu", 48).generate_batch(PROMPTS, 6, end_tokens=())
    generator = runtime.Generator(fixed, backend, 48)
    assert generator.generate_batch(PROMPTS, 6, end_tokens=()) == wanted
    assert generator.report()["fallback"] is None
    with runtime.Engine(fixed, backend, max_context=48, max_requests=2) as engine:
        replies = [engine.submit(prompt, max_new_tokens=6, end_tokens=()) for prompt in PROMPTS]
        assert [list(reply.result(timeout=300).tokens) for reply in replies] == wanted


def test_verify_generates_from_a_fixed_batch(fixed, cli):
    status, output, _ = cli("compiler verify --backend cpu", str(fixed / "model.onnx"), str(fixed / "model.opt.onnx"))
    assert status == 0
    assert "in the choice of tokens" in output
