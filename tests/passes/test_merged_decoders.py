"""A decoder with a past and one without, as the two branches of an If."""

import numpy as np
import onnx
import pytest
from onnx import helper

import compiler
import runtime
from runtime.graph.interface import Interface
from runtime.ops.accuracy import relative_error
from tests import support
from tests.support import on_onnxruntime


def merged(name):
    """As Optimum merges them: weights are shared, and the branch without a past ignores the one that it is fed."""
    model = support.export(name)
    graph = model.graph
    pasts = [value for value in graph.input if "past" in value.name]

    def branch(suffix, empty):
        own = {output for node in graph.node for output in node.output} | {value.name for value in pasts if empty}
        nodes = []
        for value in pasts if empty else ():
            sizes = [1, 0, value.type.tensor_type.shape.dim[3].dim_value]
            sizes[0] = value.type.tensor_type.shape.dim[1].dim_value
            name = value.name + suffix
            nodes.append(helper.make_node("Shape", ["input_ids"], [f"{name}0"]))
            for n, ints in enumerate(([0], sizes), 1):
                nodes.append(helper.make_node("Constant", [], [f"{name}{n}"], value_ints=ints))
            nodes.append(helper.make_node("Gather", [f"{name}0", f"{name}1"], [f"{name}3"]))
            nodes.append(helper.make_node("Concat", [f"{name}3", f"{name}2"], [f"{name}4"], axis=0))
            nodes.append(helper.make_node("ConstantOfShape", [f"{name}4"], [name]))
        for node in graph.node:
            nodes.append(copy := onnx.NodeProto.FromString(node.SerializeToString()))
            copy.name += suffix
            for names in (copy.input, copy.output):
                names[:] = [name + suffix * (name in own) for name in names]
        outputs = [helper.make_value_info(value.name + suffix, value.type) for value in graph.output]
        return helper.make_graph(nodes, suffix, [], outputs)

    branches = {"then_branch": branch("/with", False), "else_branch": branch("/without", True)}
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [v.name for v in graph.output], **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    return model


@pytest.fixture(scope="module", params=["llama-optimum-sdpa", "gpt2-optimum-eager"])
def paths(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    onnx.save(merged(request.param), folder / "model.onnx")
    result = compiler.optimize(folder)
    result.save(folder / "model.opt.onnx")
    onnx.checker.check_model(folder / "model.opt.onnx", full_check=True)
    assert result.log[-1]["after"]["GroupQueryAttention"] == 4 and "Softmax" not in result.log[-1]["after"]
    assert not [entry for entry in result.log if entry["status"] in ("missed", "rejected")]
    return folder / "model.onnx", folder / "model.opt.onnx", request.param


@pytest.mark.parametrize("with_past", [False, True])
@pytest.mark.sweep(every=4)
def test_both_branches_keep_their_results(with_past, paths, backend):
    session, random = runtime.InferenceSession(paths[1], backend), np.random.default_rng(0)
    past, feeds = 5 * with_past, {"use_cache_branch": np.array([with_past])}
    feeds |= {"input_ids": random.integers(0, 99, (2, 3)), "position_ids": np.tile(np.arange(3) + past, (2, 1))}
    feeds["attention_mask"] = np.ones((2, past + 3), np.int64)
    feeds["attention_mask"][0, : past // 2] = 0
    for each in session.get_inputs():
        if "past" in each.name:
            feeds[each.name] = random.standard_normal((2, each.shape[1], past or 1, each.shape[3]), np.float32)
    wanted = on_onnxruntime(paths[0], feeds)
    for results in (session.run(None, feeds), on_onnxruntime(paths[1], feeds)):
        assert max(map(relative_error, results, wanted)) < 1e-5


@pytest.mark.sweep()
def test_it_generates_what_the_plain_decoder_does(paths, backend, exports):
    ours, plain = (runtime.Generator(path, backend, 64) for path in (paths[1], exports(paths[2])[1]))
    assert ours.generate_batch([[1, 17, 5], [9]], 6) == plain.generate_batch([[1, 17, 5], [9]], 6)


def test_optimizing_twice_changes_nothing(paths, tmp_path):
    compiler.optimize(paths[1]).save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == paths[1].read_bytes()


def test_a_node_that_mixes_tokens_after_the_branches_keeps_their_attention_unfused():
    model = merged("gpt2-optimum-eager")
    choice = model.graph.node[0]
    logits = choice.output[0]
    choice.output[0] = "unmixed"
    model.graph.node.append(helper.make_node("Softmax", ["unmixed"], [logits], "mixer", axis=1))
    entries = [entry for entry in compiler.optimize(model).log if entry["pass"] == "attention"]
    assert [entry["status"] for entry in entries] == ["missed"] * 4
    assert all("Softmax node 'mixer'" in entry["reason"] for entry in entries)


def test_each_branch_may_hold_its_own_embedding():
    model = merged("llama-optimum-sdpa")
    for attribute in model.graph.node[0].attribute:
        lookup = next(node for node in attribute.g.node if node.op_type == "Gather" and node.input[1] == "input_ids")
        own = attribute.g.initializer.add()
        own.CopyFrom(next(tensor for tensor in model.graph.initializer if tensor.name == lookup.input[0]))
        own.name = lookup.input[0] = f"{own.name} of {attribute.name}"
    result = compiler.optimize(model)
    assert result.log[-1]["after"]["GroupQueryAttention"] == 4
    assert Interface.read(result.model).vocabulary == 128
