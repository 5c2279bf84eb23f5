"""Real layer shapes with seeded weights, built offline and spelled as an export is."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from models.folder import MODEL_FILE, save_model, staged

_POOL_SIZE = 4_000_037  # prime, so that no two rows of a matrix are equal


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rope_theta: float
    tied: bool
    recurrent_layers: int = 0  # before each attention layer
    recurrent_heads: int = 0
    experts: int = 0  # each `intermediate` wide
    experts_per_token: int = 0
    window: int = 0  # of every other layer, as in gpt-oss


SHAPES = {
    "tiny": DecoderShape(3, 64, 96, 4, 2, 16, 256, 1e4, tied=True),
    "smollm2-135m": DecoderShape(30, 576, 1536, 9, 3, 64, 49152, 1e5, tied=True),
    "llama-3.2-1b": DecoderShape(16, 2048, 8192, 32, 8, 64, 128256, 5e5, tied=True),
    "llama-3.1-8b": DecoderShape(32, 4096, 14336, 32, 8, 128, 128256, 5e5, tied=False),
    "qwen3.5-0.8b": DecoderShape(24, 1024, 3584, 8, 2, 256, 248320, 1e7, True, recurrent_layers=3, recurrent_heads=16),
    "qwen3-30b-a3b": DecoderShape(48, 2048, 768, 32, 4, 128, 151936, 1e6, False, experts=128, experts_per_token=8),
    "gpt-oss-20b": DecoderShape(
        24, 2880, 2880, 64, 8, 64, 201088, 1.5e5, False, experts=32, experts_per_token=4, window=128
    ),
}


def build(shape: DecoderShape, folder: Path, *, dtype: str = "float16") -> Path:
    """Write `folder/model.onnx`, an unfused decoder of this shape, and return its path."""
    with staged(folder) as scratch:
        model = _export_without_weights(shape, dtype)
        for name, value in model.graph.initializers.items():
            if isinstance(weight := value.const_value, ir.LazyTensor):
                make = partial(_seeded, name, tuple(weight.shape.numpy()), weight.dtype, shape.hidden)
                value.const_value = ir.LazyTensor(make, weight.dtype, weight.shape, name=name)
        save_model(model, scratch)
    return folder / MODEL_FILE


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, dtype=np.float32)


def _seeded(name: str, dims: tuple[int, ...], dtype: ir.DataType, hidden: int) -> ir.Tensor:
    """Norm weights near 1, small biases, slow decays, and matrices that keep activations near unit size."""
    noise = np.roll(_pool(), zlib.crc32(name.encode()) % _POOL_SIZE)[: int(np.prod(dims))]
    if name.endswith("bias"):
        values = 0.1 * noise
    elif name.endswith("A_log"):
        values = 0.1 * noise - 3
    elif len(dims) == 1:
        values = 0.1 * noise + 1
    else:
        values = noise * (dims[-1] if "conv" in name else hidden) ** -0.5
    return ir.Tensor(np.resize(values.astype(dtype.numpy()), dims), dtype, name=name)


def config_of(shape: DecoderShape, layers: int) -> Any:
    """The transformers configuration of a Llama, a Qwen3.5 (hybrid), a Qwen3-MoE (experts) or a gpt-oss (windows)."""
    import transformers

    sizes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
    }
    if shape.experts:
        sizes |= {"num_local_experts": shape.experts, "num_experts_per_tok": shape.experts_per_token}
        sizes["rope_theta"] = shape.rope_theta
        if shape.window:
            return transformers.GptOssConfig(**sizes, sliding_window=shape.window)
        return transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=shape.intermediate, norm_topk_prob=True)
    if not shape.recurrent_layers:
        return transformers.LlamaConfig(**sizes, rope_theta=shape.rope_theta, rms_norm_eps=1e-5)
    block = ["linear_attention"] * shape.recurrent_layers + ["full_attention"]
    return transformers.Qwen3_5TextConfig(
        **sizes,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta, "partial_rotary_factor": 0.25},
        layer_types=(block * layers)[:layers],
        linear_num_key_heads=shape.recurrent_heads,
        linear_num_value_heads=shape.recurrent_heads,
    )


def _export_without_weights(shape: DecoderShape, dtype: str) -> ir.Model:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    from models.tracing import trace

    with no_init_weights():  # memory that is never written costs nothing
        config = config_of(shape, shape.layers)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.eval().tie_weights()
    return trace(model, decoder=True)
