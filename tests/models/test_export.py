"""`models`: through PyTorch's real exporter, and on to generated tokens."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import compiler
import runtime
from compiler.verify import compare
from models.__main__ import main
from models.errors import ExportError
from models.shapes import SHAPES, build, config_of
from runtime.generation.engine.limits import CHUNKS

torch = pytest.importorskip("torch", reason="the export extra is not installed")
transformers = pytest.importorskip("transformers", reason="the export extra is not installed")


def test_an_export_generates_what_transformers_does(tmp_path):
    from models.export import export

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 50,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes))
    model.save_pretrained(tmp_path / "source")
    path = export(str(tmp_path / "source"), tmp_path / "out")
    assert str(tmp_path).encode() not in path.read_bytes() and b".py" not in path.read_bytes()[:5000]
    compiler.optimize(path).save(path.with_name("model.opt.onnx"))
    wanted = model.eval().generate(torch.tensor([[1, 7, 9]]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
    assert list(runtime.Generator(path.with_name("model.opt.onnx"), "cpu").generate([1, 7, 9], 8)) == wanted
    with pytest.raises(ValueError, match="already exists"):
        export(str(tmp_path / "source"), tmp_path / "out")


def test_a_repeated_layer_in_bfloat16(tmp_path):
    path = build(SHAPES["tiny"], tmp_path, dtype="bfloat16")
    result = compiler.optimize(path)
    result.save(tmp_path / "model.opt.onnx")
    assert result.log[-1]["after"]["GroupQueryAttention"] == 3
    matrices = [v.const_value.numpy() for v in result.model.graph.initializers.values() if v.const_value.size > 1000]
    assert len({np.asarray(matrix).tobytes() for matrix in matrices}) >= 1 + 3 * 7
    assert compare(path, tmp_path / "model.opt.onnx", backend="cpu", inputs=None, tolerance=None).passed


@pytest.mark.all_families
def test_experts_in_bfloat16_are_valid_onnx_and_fuse(tmp_path):
    shape = replace(SHAPES["gpt-oss-20b"], layers=4, hidden=96, intermediate=96, vocabulary=256, heads=8, kv_heads=2)
    path = build(shape, tmp_path, dtype="bfloat16")
    onnx.checker.check_model(path, full_check=True)
    result = compiler.optimize(path)
    result.save(tmp_path / "model.opt.onnx")
    assert result.log[-1]["after"]["MoE"] == result.log[-1]["after"]["GroupQueryAttention"] == 4
    assert compare(path, tmp_path / "model.opt.onnx", backend="cpu", inputs=None, tolerance=None).passed


def test_a_sparse_latent_layer_decodes_in_14_launches(tmp_path, described):
    card = described(90)
    full = SHAPES["deepseek-v3.2"]
    latent = replace(full.latent, query_rank=256)
    shape = replace(full, layers=2, hidden=512, intermediate=256, heads=16, vocabulary=256, latent=latent)
    compiler.optimize(build(shape, tmp_path)).save(tmp_path / "model.opt.onnx")
    list(runtime.Generator(tmp_path / "model.opt.onnx", max_context=32768, strict=True).generate([1, 2, 3], 2))
    first, second = (at for at, launch in enumerate(card.plans[-1]) if launch.label == "Indexer (select, list)")
    assert second - first <= 14


@pytest.mark.parametrize(("name", "layers"), [("tiny", 0), ("tiny", 4), ("qwen3.5-0.8b", 3)])
def test_a_shape_refuses_layers_that_it_does_not_have(name, layers, tmp_path, capsys):
    assert main(["shape", name, "--layers", str(layers), "-o", str(tmp_path)]) == 2
    assert "--layers must be from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "billions"),
    [("qwen3-30b-a3b", 30.5), ("gpt-oss-20b", 20.9), ("deepseek-v2-lite", 15.7), ("deepseek-v3.2", 671.9)],
)
def test_a_shape_has_the_published_number_of_weights(name, billions):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(SHAPES[name], SHAPES[name].layers))
    assert round(model.num_parameters() / 1e9, 1) == billions


TINY = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
JAMBA = {"num_key_value_heads": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}


def test_an_encoder_keeps_its_pooling_files(tmp_path):
    from models.export import export

    source = tmp_path / "source"
    transformers.BertModel(transformers.BertConfig(**TINY | {"num_hidden_layers": 1})).save_pretrained(source)
    files = {
        "modules.json": '[{"path": "", "type": "x.Transformer"}, {"path": "1_Pooling", "type": "x.Pooling"}]',
        "sentence_bert_config.json": '{"max_seq_length": 9}',
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    }
    (source / "1_Pooling").mkdir()
    for name, text in files.items():
        (source / name).write_text(text)
    export(str(source), tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


def multimodal_hybrid():
    """Qwen3.5 with a vision tower and a tied head. The decay is slow, so that early tokens reach late logits."""
    text = TINY | {
        "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
        "initializer_range": 0.2,
        "eos_token_id": 2,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.model.language_model.layers[0].linear_attn.A_log.data.uniform_(-5, -1)
    return model


def test_a_hybrid_export_is_right_at_any_length(tmp_path):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from models.export import export
    from runtime.generation.settings import end_tokens

    model, before = multimodal_hybrid(), dict(vars(modeling_qwen3_5))
    model.save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "generation_config.json").unlink()
    path = export(str(tmp_path / "source"), tmp_path / "out")
    assert all(getattr(modeling_qwen3_5, name) is value for name, value in before.items())
    assert end_tokens(path) == {2} and b".py" not in onnx.printer.to_text(onnx.load(path)).encode()
    assert [len(node.input) for node in onnx.load(path).graph.node if node.op_type == "Scan"] == [1 + 5]
    session = onnxruntime.InferenceSession(path)
    shapes = {port.name: port.shape for port in session.get_inputs()[3:]}
    assert shapes == {
        "past_key_values.0.conv": ["batch", 96, 3],
        "past_key_values.0.recurrent": ["batch", 4, 8, 16],
        "past_key_values.1.key": ["batch", 1, "past", 32],
        "past_key_values.1.value": ["batch", 1, "past", 32],
    }
    for padding, lengths in (([0], [1, 70, 1, 130, 2]), ([0, 3, 80], [130, 1, 70])):
        mask = (torch.arange(sum(lengths)) >= torch.tensor(padding)[:, None]).long()
        ids, positions = torch.randint(3, 50, mask.shape), (mask.cumsum(1) - 1).clamp_min(0)
        with torch.no_grad():
            wanted = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits.numpy()
        sizes = {"batch": len(padding), "past": 0}
        state = {name: np.zeros([sizes.get(dim, dim) for dim in shape], np.float32) for name, shape in shapes.items()}
        for length, end in zip(lengths, np.cumsum(lengths), strict=True):
            new = np.s_[:, end - length : end]
            feeds = {"input_ids": ids[new], "attention_mask": mask[:, :end], "position_ids": positions[new]}
            logits, *presents = session.run(None, {name: feed.numpy() for name, feed in feeds.items()} | state)
            state, real = dict(zip(state, presents, strict=True)), mask[new].bool().numpy()
            np.testing.assert_allclose(logits[real], wanted[new][real], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("speech_to_text", {}, "only text models, Whisper and image encoders"),
        ("wav2vec2", {}, "only text models, Whisper and image encoders"),
        ("mamba", TINY, "has no attention layer"),
        ("rwkv", {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}, "puts no keys and values"),
        ("recurrent_gemma", TINY | {"num_hidden_layers": 3, "lru_width": 32}, "keeps a state outside"),
        ("jamba", TINY | JAMBA, "neither a gated delta rule nor Mamba-2"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, model_type, options, message):
    from models.export import export

    transformers.AutoConfig.for_model(model_type, **options).save_pretrained(tmp_path / "source")
    with pytest.raises(ExportError, match=message):
        export(str(tmp_path / "source"), tmp_path / "new" / "out", random_weights=True)
    assert not (tmp_path / "new").exists()


def test_a_damaged_source_is_refused(tmp_path):
    from models.export import export

    source = tmp_path / "source"

    def refused(message):
        with pytest.raises(ExportError, match=message):
            export(str(source), tmp_path / "out")
        assert not (tmp_path / "out").exists()

    refused("is not a folder")
    source.mkdir()
    refused("holds no config.json")
    (source / "config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    refused("is invalid: .*hidden_size")
    transformers.LlamaConfig(**TINY).save_pretrained(source)
    refused("--random-weights")
    (source / "model.safetensors").write_bytes(b"cut short")
    refused("cannot load")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(source)
    for change in ({"num_hidden_layers": 3}, {"intermediate_size": 48}):
        transformers.LlamaConfig(**TINY | change).save_pretrained(source)
        refused("missing or of another shape")


def longrope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 12}
    config = transformers.Phi3Config(
        **TINY,
        max_position_embeddings=64,
        original_max_position_embeddings=12,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.Phi3ForCausalLM(config)


def dynamic_ntk():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    config = transformers.LlamaConfig(
        **TINY, max_position_embeddings=12, rope_parameters=rope, initializer_range=0.3, eos_token_id=None
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("make", [longrope, dynamic_ntk])
def test_a_rotary_table_that_changes_with_the_length(make, tmp_path, monkeypatch):
    from models.export import export

    monkeypatch.setitem(CHUNKS, "cpu", 16)
    torch.manual_seed(0)
    model = make().eval()
    model.save_pretrained(tmp_path / "source")
    path = export(str(tmp_path / "source"), tmp_path / "out")
    compiler.optimize(path).save(path.with_name("model.opt.onnx"))
    prompts = [np.random.default_rng(length).integers(1, 50, length).tolist() for length in (5, 12, 13, 40)]
    wanted = [
        deepcopy(model).generate(torch.tensor([prompt]), max_new_tokens=14, do_sample=False)[0, -14:].tolist()
        for prompt in prompts
    ]
    assert runtime.Generator(path.with_name("model.opt.onnx"), "cpu").generate_batch(prompts, 14) == wanted
