"""Embeddings against the original graph, pooled by hand."""

import json

import numpy as np
import onnx
import pytest

pytest.importorskip("fastapi", reason="the serve extra is not installed")
pytest.importorskip("openai", reason="the test-serve extra is not installed")

import openai

from runtime.errors import ModelError
from runtime.serving.pooling import read_pooling
from tests import support
from tests.runtime.serving.rig import HELLO, serving

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]


def describe(folder, pooling, modules=MODULES):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling), "utf-8-sig")
    (folder / "modules.json").write_text(json.dumps(modules), "utf-16")


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    """A folder with BERT, not optimized, whose output is taken for its tokens' states."""
    model = support.export("bert-dynamo-sdpa-op18")
    model.graph.node.append(onnx.helper.make_node("Identity", ["logits"], ["last_hidden_state"]))
    model.graph.output[0].name = "last_hidden_state"
    folder = tmp_path / "bert"
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    monkeypatch.chdir(folder)
    support.save_tokenizer()
    return folder


def states(folder, tokens):
    ids = np.array([tokens])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return support.on_onnxruntime(folder / "model.onnx", feeds)[0][0]


def embed(server, given, **fields):
    return server.client.embeddings.create(model="any", input=given, **fields)


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def test_without_pooling_files_it_is_the_mean(encoder):
    random = np.random.default_rng(0)
    inputs = [random.integers(0, 128, length).tolist() for length in (3, 256, 1, 5, *random.integers(150, 256, 40))]
    texts = [" ".join(f"w{token}" for token in each) for each in inputs]
    wanted = np.array([states(encoder, each).mean(0) for each in inputs])
    with serving(encoder) as server:
        assert "is not optimized; optimizing it" in server.log and "its tokens' mean" in server.log
        reply = embed(server, texts)
        assert reply.usage.prompt_tokens == sum(map(len, inputs))
        np.testing.assert_allclose(vectors(reply), wanted, atol=1e-5)
        for given in (texts[0], inputs[0], inputs[:1]):
            np.testing.assert_allclose(vectors(embed(server, given, encoding_format="float")), wanted[:1], atol=1e-5)
        for bad in ("", [], [[]], ["w1", " "], [1] * 257, [128], ["w1"] * 2049, 7):
            with pytest.raises(openai.BadRequestError) as caught:
                embed(server, bad)
            assert caught.value.param == "input"
        with pytest.raises(openai.BadRequestError, match="serves only /v1/embeddings"):
            server.client.chat.completions.create(model="any", messages=HELLO)


def test_the_folder_says_how_to_pool(encoder):
    describe(encoder, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    (encoder / "sentence_bert_config.json").write_text('{"max_seq_length": 4, "do_lower_case": true}')
    first = states(encoder, [5, 6, 7])[0]
    with serving(encoder) as server:
        for wanted, fields in ((first, {}), (first[:9], {"dimensions": 9})):
            found = vectors(embed(server, ["W5 w6 w7", "w1 w2 w3 w4"], **fields))[0]
            np.testing.assert_allclose(found, wanted / np.linalg.norm(wanted), atol=1e-5)
        with pytest.raises(openai.BadRequestError, match="it has 5 tokens, and the model takes 4"):
            embed(server, "w1 " * 5)
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            embed(server, "w1", dimensions=129)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [8, 4]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [8]),
        ({"pooling_mode_weightedmean_tokens": True}, [(1 + 16 + 15 + 8) / 10]),
        ({"pooling_mode": "lasttoken"}, [2]),
        ({"pooling_mode": ["mean", "cls"]}, [4, 1]),
    ],
)
def test_each_kind_of_pooling(config, wanted, tmp_path):
    describe(tmp_path, config)
    pooling = read_pooling(tmp_path / "onnx/model.onnx")
    assert pooling.pool(np.array([[1.0], [8.0], [5.0], [2.0]])).tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("config", "modules", "message"),
    [
        ({}, MODULES, "must choose its pooling"),
        ({"pooling_mode": "median"}, MODULES, "must choose its pooling"),
        ({"pooling_mode": "cls"}, [*MODULES, {"path": "3_Dense", "type": "x.Dense"}], "has a Dense module"),
        ({"pooling_mode": "cls"}, [{"path": "9_Pooling", "type": "x.Pooling"}], "is missing"),
        ({"pooling_mode": "cls"}, [{"path": "../1_Pooling", "type": "x.Pooling"}], "a folder beside it"),
        ({"pooling_mode": "cls"}, {"a": 1}, "is not a list of modules"),
    ],
)
def test_pooling_that_cannot_be_followed_is_refused(config, modules, message, tmp_path):
    describe(tmp_path, config, modules)
    with pytest.raises(ModelError, match=message):
        read_pooling(tmp_path / "model.onnx")
