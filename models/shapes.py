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
class LatentShape:
    """A DeepSeek's further sizes. Its value heads, and the plain part of its keys, are `head_size` wide."""

    query_rank: int | None
    mscale: float  # of YaRN
    dense_layers: int  # before the first with experts
    expert_size: int
    shared_experts: int
    rank: int = 512
    rotary_size: int = 64
    top_k: int = 0  # the tokens that the indexer selects, if there is one
    index_heads: int = 64
    index_size: int = 128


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
    experts: int = 0  # each `intermediate` wide, or `latent.expert_size`
    experts_per_token: int = 0
    window: int = 0  # of every other layer, as in gpt-oss
    latent: LatentShape | None = None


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
    "deepseek-v2-lite": DecoderShape(
        *(27, 2048, 10944, 16, 16, 128, 102400, 1e4, False),
        experts=64,
        experts_per_token=6,
        latent=LatentShape(query_rank=None, mscale=0.707, dense_layers=1, expert_size=1408, shared_experts=2),
    ),
    "deepseek-v3.2": DecoderShape(
        *(61, 7168, 18432, 128, 128, 128, 129280, 1e4, False),
        experts=256,
        experts_per_token=8,
        latent=LatentShape(query_rank=1536, mscale=1.0, dense_layers=3, expert_size=2048, shared_experts=1, top_k=2048),
    ),
}


def build(shape: DecoderShape, folder: Path, *, dtype: str = "float16") -> Path:
    """Write `folder/model.onnx`, an unfused decoder of this shape, and return its path."""
    with staged(folder) as scratch:
        model = _export_without_weights(shape, dtype)
        for name, value in model.graph.initializers.items():
            if isinstance(weight := value.const_value, ir.LazyTensor):
                dims = tuple(weight.shape.numpy())
                make = partial(
                    _seeded, name, dims, weight.dtype, _fan_in(value, dims) if shape.latent else shape.hidden
                )
                value.const_value = ir.LazyTensor(make, weight.dtype, weight.shape, name=name)
        save_model(model, scratch)
    return folder / MODEL_FILE


def _fan_in(weight: ir.Value, dims: tuple[int, ...]) -> int:
    """How many of a matrix's elements are summed for one result. It is stored transposed if a MatMul reads it."""
    if "embed_tokens" in str(weight.name):
        return 1
    return dims[0] if any(node.op_type == "MatMul" for node in weight.consumers()) else dims[-1]


@cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL_SIZE, dtype=np.float32)


def _seeded(name: str, dims: tuple[int, ...], dtype: ir.DataType, fan_in: int) -> ir.Tensor:
    """Norm weights near 1, small biases, slow decays, and matrices that keep activations near unit size."""
    noise = np.roll(_pool(), zlib.crc32(name.encode()) % _POOL_SIZE)[: int(np.prod(dims))]
    if name.endswith("bias"):
        values = 0.1 * noise
    elif name.endswith("A_log"):
        values = 0.1 * noise - 3
    elif len(dims) == 1:
        values = 0.1 * noise + 1
    else:
        values = noise * (dims[-1] if "conv" in name else fan_in) ** -0.5
    return ir.Tensor(np.resize(values.astype(dtype.numpy()), dims), dtype, name=name)


def config_of(shape: DecoderShape, layers: int) -> Any:
    """The configuration of a Llama, a Qwen3.5 (hybrid), a Qwen3-MoE (experts), a gpt-oss (windows) or a DeepSeek."""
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
    if shape.latent:
        return _deepseek_config(shape, shape.latent, sizes)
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


def _deepseek_config(shape: DecoderShape, latent: LatentShape, sizes: dict[str, Any]) -> Any:
    """V3.2 if there is an indexer, and otherwise V2."""
    import transformers

    sizes = sizes | {
        "head_dim": latent.rotary_size,
        "q_lora_rank": latent.query_rank,
        "kv_lora_rank": latent.rank,
        "qk_nope_head_dim": shape.head_size,
        "qk_rope_head_dim": latent.rotary_size,
        "v_head_dim": shape.head_size,
        "first_k_dense_replace": latent.dense_layers,
        "moe_intermediate_size": latent.expert_size,
        "n_routed_experts": shape.experts,
        "n_shared_experts": latent.shared_experts,
        "num_experts_per_tok": shape.experts_per_token,
        "max_position_embeddings": 40 * 4096,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": shape.rope_theta,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": latent.mscale,
            "mscale_all_dim": latent.mscale,
        },
    }
    if not latent.top_k:
        return transformers.DeepseekV2Config(**sizes)
    return transformers.DeepseekV32Config(
        **sizes, index_topk=latent.top_k, index_n_heads=latent.index_heads, index_head_dim=latent.index_size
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
