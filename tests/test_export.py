"""`models`: through PyTorch's real exporter, and on to generated tokens."""

import numpy as np
import pytest

import compiler
import runtime
from compiler.verify import compare
from models.shapes import SHAPES, build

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
