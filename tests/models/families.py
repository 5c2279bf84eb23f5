"""A tiny random model of each family that docs/models.md lists."""

import torch
import transformers

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
HEAD = {"head_dim": 16}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
QWEN_HYBRID = HYBRID | DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32, "head_dim": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "num_key_value_heads": 4}
DEEPSEEK = LATENT | GROUPED_EXPERTS | {"q_lora_rank": 16, "first_k_dense_replace": 1}
INDEXER = {"index_topk": 8, "index_n_heads": 16, "index_head_dim": 16}
QSA = {
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
QSA_HYBRID = QWEN_HYBRID | QSA | {"layer_types": ["linear_attention", "linear_attention", "indexed_attention"]}

FAMILIES = {
    "mixtral": LOCAL_EXPERTS,
    "qwen3_moe": HEAD | QWEN_EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": HEAD | LOCAL_EXPERTS | {"sliding_window": 8},
    "glm4_moe": HEAD | GROUPED_EXPERTS | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "use_qk_norm": True},
    "qwen3_next": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID
    | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
    "llama4_text": HEAD
    | {
        "num_hidden_layers": 4,
        "num_local_experts": 4,
        "intermediate_size_mlp": 32,
        "attention_chunk_size": 8,
        "floor_scale": 8,
    },
    "olmo_hybrid": HYBRID | DELTA,
    "kimi_linear": HYBRID
    | LATENT
    | {
        "num_experts": 8,
        "num_experts_per_token": 2,
        "moe_intermediate_size": 32,
        "linear_head_dim": 16,
        "linear_num_heads": 4,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]},
    "granitemoehybrid": HYBRID | MAMBA | LOCAL_EXPERTS | {"shared_intermediate_size": 32},
    "nemotron_h": HEAD
    | GROUPED_EXPERTS
    | {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 32,
    },
    "falcon_h1": HEAD | MAMBA | {"mamba_d_ssm": 128, "ssm_multipliers": [0.5, 1.0, 1.5, 0.7, 0.9]},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm_moe_dsa": DEEPSEEK
    | INDEXER
    | {"num_hidden_layers": 5, "mlp_layer_types": ["dense"] * 4 + ["sparse"], "index_topk_pattern": "FSFSS"},
    "qwen4_text": QSA | {"layer_types": ["indexed_attention"] * 2},
    "qwen4_moe_text": QSA_HYBRID,
    "qwen4_exp_text": QSA_HYBRID
    | {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "eos_token_id": 7},
    "deepseek_v4": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "heavily_compressed_attention"] + ["compressed_sparse_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "sliding_window": 8,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        **INDEXER,
        "index_topk": 3,
    },
}


def tiny(family, **changes):
    """No weight keeps a constant initial value, and states decay slowly, so that early tokens reach late logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-4, -1)
        elif name.endswith("dt_bias"):
            weight.uniform_(-1, 1)
        elif name.endswith("tid2eid"):
            weight.random_(config.n_routed_experts)
        elif weight.is_floating_point() and weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    # With a zero embedding all index scores tie, and PyTorch has no rule for ties.
    model.get_input_embeddings().weight.data[config.pad_token_id].normal_(0, config.initializer_range)
    return model
