"""Checkpoints that are quantized, or too large for memory."""

import json
from pathlib import Path

import pytest

from models.errors import ExportError

torch = pytest.importorskip("torch", reason="the export extra is not installed")
safetensors = pytest.importorskip("safetensors.torch", reason="the export extra is not installed")

FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def rewritten(family, folder, quantization, rewrite):
    """Save a tiny model, with `rewrite(name, weight)` giving the tensors that stand for each weight."""
    from tests.models.families import tiny

    tiny(family).save_pretrained(folder)
    weights = safetensors.load((folder / "model.safetensors").read_bytes())
    stored = {key: value for name in sorted(weights) for key, value in rewrite(name, weights[name]).items()}
    safetensors.save_file({name: value.contiguous() for name, value in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(folder, dtype=torch.float32, random_weights=False):
    from models.loading import load, read_config

    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    return load(str(folder), read_config(str(folder)), auto=auto, dtype=dtype, random_weights=random_weights)


def mxfp4(name, weight):
    """The stored tensors, and the weight that they mean."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weight}, weight
    experts, depth, rows = weight.shape
    codes = torch.randint(16, (experts, rows, depth // 32, 32), dtype=torch.uint8)
    scales = torch.randint(120, 126, codes.shape[:-1], dtype=torch.uint8)
    values = torch.tensor([*FP4, *(-each for each in FP4)])[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
    stored = {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    return stored, values.flatten(2).transpose(1, 2)


def fp8(name, weight):
    """In blocks of 24 x 48, which divide no matrix."""
    if "_proj" not in name:
        return {name: weight}, weight
    rows, columns = weight.shape
    codes = (weight * 100).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-rows // 24), -(-columns // 48)) / 50
    values = codes.float() * scales.repeat_interleave(24, 0).repeat_interleave(48, 1)[:rows, :columns]
    return {name: codes, f"{name}_scale_inv": scales}, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "quantize", "settings"),
    [
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}),
        ("qwen3_moe", fp8, {"quant_method": "fp8", "weight_block_size": [24, 48], "activation_scheme": "dynamic"}),
    ],
)
def test_a_quantized_checkpoint_gives_the_weights_that_it_means(family, quantize, settings, dtype, tmp_path):
    stored = rewritten(family, tmp_path / "a", {"quantization_config": settings}, lambda *each: quantize(*each)[0])
    plain = rewritten(family, tmp_path / "b", {}, lambda name, weight: {name: quantize(name, weight)[1]})
    model = loaded(stored, dtype)
    torch.testing.assert_close(model.state_dict(), loaded(plain, dtype).state_dict(), rtol=0, atol=0)
    assert "quantization_config" not in model.config.to_dict()


def test_a_quantized_weight_without_its_scales_is_refused(tmp_path):
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [24, 48]}}
    source = rewritten("qwen3_moe", tmp_path, settings, lambda name, weight: {name: fp8(name, weight)[0][name]})
    with pytest.raises(ExportError, match="no scales"):
        loaded(source)


def test_another_quantization_is_refused(tmp_path):
    settings = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    with pytest.raises(ExportError, match="quantized with awq"):
        loaded(rewritten("mixtral", tmp_path, settings, lambda name, weight: {name: weight}))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
@pytest.mark.parametrize("random_weights", [False, True])
def test_large_weights_lie_in_files_and_not_in_memory(random_weights, tmp_path):
    from models.weights import spilled
    from tests.models.families import tiny

    original = tiny("mixtral", intermediate_size=512)
    original.save_pretrained(tmp_path / "source")
    with spilled(tmp_path):
        weights = loaded(tmp_path / "source", random_weights=random_weights).state_dict()
    lines = Path("/proc/self/maps").read_text().splitlines()
    starts = {int(line.partition("-")[0], 16) for line in lines if str(tmp_path) in line}
    experts = [weight for name, weight in weights.items() if "experts" in name]
    assert len(experts) == 4 and all(weight.data_ptr() in starts and weight.std() > 0.1 for weight in experts)
    if not random_weights:
        torch.testing.assert_close(weights, original.state_dict(), rtol=0, atol=0)
