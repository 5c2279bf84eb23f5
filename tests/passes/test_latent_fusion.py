"""Dense latent attention, and heads whose keys and values differ in size."""

import json
from dataclasses import replace
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import compiler
import runtime
from runtime.graph.facts import FOLD_LIMIT
from runtime.graph.interface import Interface
from runtime.ops.accuracy import relative_error
from runtime.ops.gqa import OP_TYPE, Slot
from runtime.ops.independence import derive_independence
from tests.passes.latent_spellings import HEADS, Decoder, Spelling
from tests.support import Graph, on_onnxruntime

MARKS = np.array([[1] * 10, [0] * 3 + [1] * 7, [1, 1, 0, 0, 1, 1, 1, 0, 1, 1]])  # none, on the left, and holes
CUTS = [5, 9, 10]
# For each twist: the spelling that has it, and how the log begins to say why the heads stay expanded.
TWISTS = {
    "a bias": (Spelling(), "the values come from Add"),
    "an activation on the values": (Spelling(), "the values come from Relu"),
    "a norm on the keys": (Spelling(), "each head has key channels of its own from RMSNormalization"),
    "rotary keys for each head": (Spelling(key="two products"), "each head has key channels of its own from Concat"),
    "a latent for the keys alone": (Spelling(), "each head has key channels of its own from MatMul"),
    "one part of the keys is scaled": (Spelling(), "the parts of a key are scaled differently"),
    "the keys are written in reverse": (Spelling(key="indexed"), "each head has key channels of its own from Scatter"),
}


def optimized_alike(decoder):
    """The result, and the records of its attentions."""
    result = compiler.optimize(decoder.model)
    models = (ir.to_proto(result.model), decoder.model)
    actual, wanted = (decoder.outputs(partial(on_onnxruntime, each), MARKS, CUTS) for each in models)
    assert max(map(relative_error, actual, wanted)) < 1e-5
    return result, [entry for entry in result.log if entry["pass"] == "attention"]


def attentions(model):
    return [node for node in model.graph if node.op_type == OP_TYPE]


def head_weights(model):
    products = [node for node in model.graph if node.op_type == "MatMul" and len(node.inputs[1].shape) == 3]
    return [node.inputs[1] for node in products]


@pytest.mark.parametrize("seed", range(24))
def test_a_respelling_fuses(seed):
    how = Spelling.drawn(seed)
    if how.is_absorbed:  # without shared keys it is plain multi-query attention
        how = replace(how, shared=8)
    result, entries = optimized_alike(Decoder(how))
    assert [entry["status"] for entry in entries] == ["fused"] * 2, how
    facts = entries[1]["facts"]
    is_latent = how.caches_latents or how.is_absorbed
    assert (facts["latent"], facts["kv_heads"]) == ((how.latent, 1) if is_latent else (None, HEADS)), how
    assert facts["cache"] == ("static" if how.is_static else "growing" if how.cache else "none"), how
    interface = Interface.read(result.model)
    assert interface.honours_padding, how
    assert interface.independence.batch.holds
    assert interface.independence.chunks.holds == bool(how.cache), how


@pytest.mark.parametrize("cache", ["two", "one"])
def test_all_heads_share_the_rows_that_the_graph_caches(cache):
    result, entries = optimized_alike(Decoder(Spelling(cache=cache), layers=1))
    (node,) = attentions(result.model)
    assert node.inputs[Slot.KEY] is node.inputs[Slot.VALUE]
    past = node.inputs[Slot.PAST_KEY]
    assert past is node.inputs[Slot.PAST_VALUE]
    pasts = [value for value in result.model.graph.inputs if value.name.startswith("past.")]
    assert ([past] if cache == "one" else list(past.producer().inputs)) == pasts
    assert [value.producer().inputs[0] for value in result.model.graph.outputs[1:]] == pasts
    assert not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    sizes = {"head_size": 40, "key_head_size": 24, "value_head_size": 8, "latent": 32}
    assert sizes.items() <= entries[0]["facts"].items()


@pytest.mark.parametrize("projection", ["packed", "transposed", "DequantizeLinear", "MatMulNBits"])
def test_a_large_projection_becomes_one_constant_for_each_side(projection, tmp_path):
    decoder = Decoder(Spelling(projection=projection, latent=128, plain=40, value=48), layers=1)
    onnx.save(decoder.model, tmp_path / "model.onnx", save_as_external_data=True)
    compiler.optimize(tmp_path / "model.onnx").save(tmp_path / "model.opt.onnx")
    saved = ir.load(tmp_path / "model.opt.onnx")
    large = [value for value in saved.graph.initializers.values() if value.const_value.size > FOLD_LIMIT]
    assert {tuple(value.shape) for value in large} == {(HEADS, 40, 128), (HEADS, 128, 48)}
    assert set(head_weights(saved)) == set(large)
    paths = (tmp_path / "model.opt.onnx", tmp_path / "model.onnx")
    actual, wanted = (decoder.outputs(partial(on_onnxruntime, each), MARKS, CUTS) for each in paths)
    assert max(map(relative_error, actual, wanted)) < 1e-5


def test_a_projection_that_can_be_fed_is_not_folded():
    decoder = Decoder(Spelling(), layers=1)
    (weight,) = (each for each in decoder.model.graph.initializer if list(each.dims) == [32, HEADS * 24])
    decoder.model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    result, (entry,) = optimized_alike(decoder)
    assert entry["facts"]["latent"] == 32
    fed = {weight.name: decoder.normal(*weight.dims)}
    models = (ir.to_proto(result.model), decoder.model)
    actual, wanted = (decoder.outputs(lambda feeds, m=m: on_onnxruntime(m, feeds | fed), MARKS, CUTS) for m in models)
    assert relative_error(actual[0], wanted[0]) < 1e-5


@pytest.mark.parametrize("twist", TWISTS)
def test_a_near_miss_stays_expanded(twist):
    how, reason = TWISTS[twist]
    _, (entry,) = optimized_alike(Decoder(how, twist, layers=1))
    assert (entry["facts"]["latent"], entry["facts"]["kv_heads"]) == (None, HEADS)
    assert entry["facts"]["expanded_because"].startswith(reason)


def test_a_near_miss_over_a_static_cache_is_missed():
    _, (entry,) = optimized_alike(Decoder(Spelling(static=True), "a bias", layers=1))
    assert entry["status"] == "missed"
    assert "static cache" in entry["reason"]


def test_a_projection_that_rounds_the_latent_stays_expanded():
    decoder = Decoder(Spelling(projection="MatMulNBits"), "the latent is rounded to int8", layers=1)
    _, (entry,) = optimized_alike(decoder)
    assert entry["facts"]["latent"] is None
    assert entry["facts"]["expanded_because"].startswith("the values come from MatMulNBits")


def test_products_that_are_scaled_differently_are_joined():
    _, (entry,) = optimized_alike(Decoder(Spelling(key="two products"), "one product is scaled", layers=1))
    assert entry["facts"]["latent"] == 32


# onnxruntime refuses a MultiHeadAttention whose pasts differ in size.
@pytest.mark.parametrize(("op", "has_past"), [("Attention", True), ("Attention", False), ("MultiHeadAttention", False)])
@pytest.mark.parametrize(("key_size", "value_size"), [(24, 16), (16, 40), (12, 12), (4, 1)])
def test_an_op_that_appends_heads_of_other_sizes(op, key_size, value_size, has_past):
    g = Graph(opset=23)
    shapes = {"q": ("b", "s", 4 * key_size), "k": ("b", "s", 4 * key_size), "v": ("b", "s", 4 * value_size)}
    shapes |= {"past_k": ("b", 4, "p", key_size), "past_v": ("b", 4, "p", value_size)} if has_past else {}
    q, k, v, *past = (g.input(name, np.float32, shape) for name, shape in shapes.items())
    if op == "Attention":
        outputs = g.Attention(q, k, v, None, *past, outputs=3, is_causal=1, q_num_heads=4, kv_num_heads=4)
    else:
        attributes = {"domain": "com.microsoft", "num_heads": 4, "unidirectional": 1}
        outputs = g.MultiHeadAttention(q, k, v, None, None, None, *past, outputs=3, **attributes)
    model = g.model(*outputs)
    result = compiler.optimize(model)
    assert result.log[0]["status"] == "fused", result.log[0]["reason"]
    assert result.log[0]["facts"]["value_head_size"] == value_size
    random = np.random.default_rng(0)
    sizes = {"b": 2, "s": 5, "p": 3}
    feeds = {name: random.standard_normal([sizes.get(n, n) for n in shapes[name]], np.float32) for name in shapes}
    actual, wanted = (on_onnxruntime(each, feeds) for each in (ir.to_proto(result.model), model))
    assert max(map(relative_error, actual, wanted)) < 1e-5


def with_parts_swapped(node):
    join = node.inputs[Slot.PAST_KEY].producer()
    first, second = join.inputs
    join.replace_input_with(0, second)
    join.replace_input_with(1, first)


def with_other_rows_cached(node):
    latents, shared = (value.producer() for value in node.graph.outputs[1:])
    shared.replace_input_with(1, latents.inputs[1])


@pytest.mark.parametrize("edit", [with_parts_swapped, with_other_rows_cached])
def test_chunks_are_not_proved_if_the_past_holds_other_rows_than_the_node_was_given(edit):
    model = compiler.optimize(Decoder(Spelling(latent=8), layers=1).model).model
    interface = Interface.read(model)
    assert derive_independence(model, interface).chunks.holds
    edit(*attentions(model))
    model.graph.sort()
    assert not derive_independence(model, interface).chunks.holds


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For a spelling: the paths of the original and of the optimized model."""

    @cache
    def paths(how):
        folder = tmp_path_factory.mktemp("latent")
        onnx.save(Decoder(how).model, folder / "model.onnx")
        compiler.optimize(folder / "model.onnx").save(folder / "model.opt.onnx")
        return folder / "model.onnx", folder / "model.opt.onnx"

    return paths


def greedy(decoder, prompt, count):
    tokens = np.array([prompt])
    for _ in range(count):
        logits, *_ = decoder.outputs(
            partial(on_onnxruntime, decoder.model), np.ones_like(tokens), [tokens.size], tokens
        )
        tokens = np.append(tokens, [[logits[-1].argmax()]], 1)
    return tokens[0, -count:].tolist()


KINDS = {"latent": Spelling(), "expanded": Spelling(cache="expanded"), "static": Spelling(static=True)}


@pytest.mark.parametrize("kind", KINDS)
def test_generation_gives_the_tokens_of_the_original(kind, backend, saved):
    _, optimized = saved(KINDS[kind])
    prompts = [[7, 3, 9], [4, 8, 15, 16, 23, 42, 1]]
    decoder = Decoder(KINDS[kind])
    wanted = [greedy(decoder, prompt, 6) for prompt in prompts]
    with runtime.Engine(optimized, backend, max_context=16, max_requests=2) as engine:
        replies = [engine.submit(prompt, max_new_tokens=6) for prompt in prompts]
        assert [list(reply.result().tokens) for reply in replies] == wanted


@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_take_the_result(kind, saved, cli):
    original, optimized = saved(KINDS[kind])
    assert cli(f"compiler verify {original} {optimized}")[0] == 0
    status, output, _ = cli(f"compiler estimate {optimized} --json")
    assert status == 0
    assert json.loads(output)
    assert "value_head_size 8" in cli(f"compiler inspect {optimized}")[1]
    again = compiler.optimize(optimized)
    assert again.log[-1]["before"] == again.log[-1]["after"]
    assert Interface.read(again.model) == Interface.read(ir.load(optimized))
