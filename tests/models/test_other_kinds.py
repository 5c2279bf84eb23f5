"""`export` of encoder-decoders and image encoders: the files give what transformers does, at other sizes too."""

import numpy as np
import onnxruntime
import pytest

torch = pytest.importorskip("torch", reason="the export extra is not installed")
transformers = pytest.importorskip("transformers", reason="the export extra is not installed")

HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 2}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
SIZES = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.3, **HEADS, **TOKENS}
CONFIGS = {
    "t5": {"d_model": 16, "d_kv": 12, "d_ff": 16, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 2, **TOKENS},
    "whisper": SIZES | {"num_mel_bins": 12, "max_source_positions": 9, "begin_suppress_tokens": None},
    "bart": SIZES,
}


def exported(model, tmp_path):
    from models.export import export

    model.save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "preprocessor_config.json").write_text("{}")
    return export(str(tmp_path / "source"), tmp_path / "out")


def run(path, **offered):
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {port.name: np.asarray(offered[port.name]) for port in session.get_inputs()})
    names = (port.name.replace("present", "past_key_values") for port in session.get_outputs())
    return dict(zip(names, results, strict=True))


@pytest.mark.parametrize("family", ["t5", "whisper", pytest.param("bart", marks=pytest.mark.all_families)])
def test_an_encoder_decoder(family, tmp_path):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **CONFIGS[family])).eval()
    folder = exported(model, tmp_path)
    assert (folder / "generation_config.json").exists()
    assert (folder / "preprocessor_config.json").exists() == (family == "whisper")
    for batch, length, calls in ((3, 40, (4, 1, 2, 30)), (1, 1, (1, 1, 1))):
        mask = (torch.arange(length) < length - 9 * torch.arange(batch)[:, None]).long()
        source = {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}
        if family == "whisper":
            source = {"input_features": torch.randn(batch, 12, 18)}
        target = torch.randint(3, 50, (batch, sum(calls)))
        with torch.no_grad():
            wanted = model(**source, decoder_input_ids=target).logits
        states = run(folder / "encoder_model.onnx", **source)["last_hidden_state"]
        held = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        file = "decoder_model.onnx"
        for tokens, logits in zip(target.split(calls, 1), wanted.split(calls, 1), strict=True):
            held |= run(folder / file, input_ids=tokens, **held)
            np.testing.assert_allclose(held["logits"], logits, rtol=0, atol=1e-4)
            file = "decoder_with_past_model.onnx"


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("ViTForImageClassification", "logits"),
        pytest.param("ViTModel", "last_hidden_state", marks=pytest.mark.all_families),
    ],
)
def test_an_image_encoder(kind, output, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.ViTConfig(image_size=(8, 12), patch_size=4, initializer_range=0.3, **sizes)
    model = getattr(transformers, kind)(config).eval()
    pixels = torch.randn(3, 3, 8, 12)
    found = run(exported(model, tmp_path), pixel_values=pixels)
    with torch.no_grad():
        np.testing.assert_allclose(found[output], model(pixels)[output], rtol=0, atol=1e-4)
