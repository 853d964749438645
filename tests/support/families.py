"""Tiny settings for the families beyond Llama's shape, with each of their features turned on."""

ALTERNATING = ["sliding_attention", "full_attention"] * 2
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
LFM2 = {"layer_types": ["conv", "full_attention", "conv", "conv"]}
GRANITE_4 = MULTIPLIERS | {
    "layer_types": ["mamba", "attention", "mamba", "mamba"],
    "shared_intermediate_size": 32,
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
}
PLAIN_GRANITE_4 = {
    "layer_types": ["attention"] * 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
}
NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 16,
}
NEMOTRON_3 = NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 5,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "truncate": False}
YARN |= {"original_max_position_embeddings": 64}
GEMMA = {"head_dim": 16, "sliding_window": 9, "layer_types": ALTERNATING}
GEMMA_3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
}
GEMMA_4 = GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA_4_SMALL = GEMMA_4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 211,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
GEMMA_4_EXPERTS = GEMMA_4 | {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}

FAMILIES = {
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "granite-moe": ("granitemoe", MULTIPLIERS | LOCAL_EXPERTS),
    "gpt-oss": (
        "gpt_oss",
        LOCAL_EXPERTS | {"head_dim": 16, "sliding_window": 9, "rope_parameters": YARN},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | SHARED),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "granite4": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "granite4-moe": ("granitemoehybrid", GRANITE_4 | LOCAL_EXPERTS),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron3": ("nemotron_h", NEMOTRON_3),
    "nemotron3-latent": ("nemotron_h", NEMOTRON_3 | {"moe_latent_size": 32}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"rope_parameters": GEMMA_3_ROPES, "query_pre_attn_scalar": 16},
    ),
    "granite4-plain": ("granitemoehybrid", GRANITE_4 | PLAIN_GRANITE_4),
    "gemma4-small": ("gemma4_text", GEMMA_4_SMALL),
    "gemma4-moe": ("gemma4_text", GEMMA_4_EXPERTS),
    "gemma4-unified": (
        "gemma4_unified_text",
        GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True},
    ),
    "phi3": ("phi3", {"sliding_window": 21}),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
}
HYBRIDS = [
    name
    for name in FAMILIES
    if name.startswith(("qwen3.5", "qwen3-n", "lfm", "granite4", "nemo")) and "plain" not in name
]
