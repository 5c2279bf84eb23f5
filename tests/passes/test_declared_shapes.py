"""Real exports whose dimensions are declared otherwise: each under a name of its own, or all fixed."""

from itertools import product

import numpy as np
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.graph.interface import Interface, step_feeds
from runtime.ops.accuracy import relative_error
from tests import support
from tests.support import on_onnxruntime

OPTIMUM = "llama-optimum-sdpa"
NEOX = "gptneox-torchscript-eager-op17"
GPT2 = "gpt2-optimum-eager"
PAST = 16
TOKENS = 8
MASK = np.arange(PAST + TOKENS) >= np.array([[0], [5], [19]])


def declared(name, declare):
    """`declare` gives a dynamic axis of an input its size or its name."""
    model = ir.from_proto(support.export(name))
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value in model.graph.inputs:
        dims = [dim if isinstance(dim, int) else declare(value.name, axis) for axis, dim in enumerate(value.shape)]
        value.shape = ir.Shape(dims)
    return ir.to_proto(model)


def own_name(name, axis):
    """As `torch.onnx.export` does when `dynamic_axes` lists the axes."""
    return f"{name}_dynamic_axes_{axis}"


def own_length(name, axis):
    return own_name(name, axis) if axis else "batch"


def fixed_size(name, axis):
    return len(MASK) if axis == 0 else PAST if axis == 2 else PAST + TOKENS if "mask" in name else TOKENS


def padded_feeds(paths):
    model = ir.load(paths[1])
    interface = Interface.read(model)
    random = np.random.default_rng(0)
    feeds = step_feeds(model, interface, random.integers(0, 100, (len(MASK), TOKENS)), MASK, {})
    return feeds | {name: random.standard_normal(feeds[name].shape, np.float32) for name in interface.state}


def attentions(result):
    return [entry for entry in result.log if entry.get("op") == "GroupQueryAttention"]


@pytest.mark.parametrize(
    ("name", "declare"),
    [*product([OPTIMUM, NEOX], [own_name, own_length, fixed_size]), (GPT2, own_length), (GPT2, fixed_size)],
)
def test_every_layer_fuses_with_a_plain_mask(name, declare, exports):
    original = declared(name, declare)
    result = compiler.optimize(original)
    assert [(entry["status"], entry["facts"]["bias"]) for entry in attentions(result)] == [("fused", "key padding")] * 2
    feeds = padded_feeds(exports(name))
    logits = runtime.InferenceSession(result.model, "cpu").run(None, feeds)[0]
    is_real = MASK[:, PAST:]
    assert relative_error(logits[is_real], on_onnxruntime(original, feeds)[0][is_real]) < 2e-5


def test_shapes_with_which_the_original_reads_its_mask_otherwise_are_refused(exports):
    original = declared(OPTIMUM, own_name)
    session = runtime.InferenceSession(compiler.optimize(original).model, "cpu")
    feeds = padded_feeds(exports(OPTIMUM))
    across_rows = {"attention_mask": np.ones((4, 20), np.int64)}
    shorter_cache = {name: feed[:, :, 1:] for name, feed in feeds.items() if ".1." in name}
    for changed, message in ((across_rows, r"attention_mask\.shape\[1\]"), (shorter_cache, r"1\.key\.shape\[2\]")):
        assert on_onnxruntime(original, feeds | changed)[0].shape[:2] == (len(MASK), TOKENS)
        with pytest.raises(runtime.FeedError, match=message):
            session.run(None, feeds | changed)


def test_caches_of_unequal_length_are_refused_where_padding_would_reach_real_tokens(exports):
    session = runtime.InferenceSession(compiler.optimize(declared(GPT2, own_length)).model, "cpu")
    feeds = padded_feeds(exports(GPT2))
    shorter_cache = {name: feed[:, :, 1:] for name, feed in feeds.items() if ".1." in name}
    with pytest.raises(runtime.FeedError, match=r"1\.key\.shape\[2\] must equal"):
        session.run(None, feeds | shorter_cache)


def test_a_mask_that_is_not_tied_to_the_batch_gets_a_hint():
    missed = attentions(compiler.optimize(declared(GPT2, own_name)))
    assert [entry["status"] for entry in missed] == ["missed"] * 2
    assert all("one name for the batch axis" in entry["hint"] for entry in missed)
