"""A tiny model of each family, with everything that sets the family apart turned on. Windows are 5 tokens."""

_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **_ALTERNATING}
_GEMMA_3 = _GEMMA | {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
}
_GEMMA_4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 5,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
_GEMMA_4_SMALL = _GEMMA_4 | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 320,
}
_GEMMA_4_LARGE = _GEMMA_4 | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 2, "moe_intermediate_size": 64}
# The tests' rows have these tokens.
_PLACEHOLDERS = {"image_token_id": 5, "video_token_id": 7, "audio_token_id": 23}
_GRANITE = {
    "logits_scaling": 4.0,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.5,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 8}
_OLMO_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": _YARN}
_MINISTRAL_3 = {
    "head_dim": 16,
    "pad_token_id": 1,
    "max_position_embeddings": 64,
    "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5},
}
_QWEN_3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
_QWEN_3_5_MOE = _QWEN_3_5 | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}

FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"family": "mistral", "sliding_window": 5},
    "ministral": {"family": "ministral", "head_dim": 16, **_ALTERNATING},
    "qwen2": {"family": "qwen2", **_QWEN_WINDOW},
    "qwen3": {"family": "qwen3", "head_dim": 32, "attention_bias": True, "tie_word_embeddings": True, **_QWEN_WINDOW},
    "qwen3.5": {"family": "qwen3_5_text", "attention_bias": True, **_QWEN_3_5},
    # With the head size that the delta rule's Triton kernels take.
    "qwen3.5-with-images": {
        "family": "qwen3_5",
        "text_config": _QWEN_3_5
        | {
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "tie_word_embeddings": True,
        },
        "tie_word_embeddings": True,
        "vision_config": _QWEN_VISION,
    },
    "phi3": {"family": "phi3", "pad_token_id": 1, "sliding_window": 5},
    "phi4": {
        "family": "phi3",
        "pad_token_id": 1,
        "tie_word_embeddings": True,
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 16,
        "max_position_embeddings": 512,
    },
    "gemma": {"family": "gemma", "head_dim": 32, "attention_bias": True},
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_GEMMA},
    "gemma3": {"family": "gemma3_text", "final_logit_softcapping": 3.0, **_GEMMA_3},
    "gemma3-with-images": {"family": "gemma3", "text_config": _GEMMA_3, "vision_config": _VISION},
    "gemma4": {"family": "gemma4_text", **_GEMMA_4_SMALL},
    "gemma4-large": {"family": "gemma4_text", "hidden_size_per_layer_input": 0, **_GEMMA_4_LARGE},
    "gemma4-with-images": {
        "family": "gemma4",
        "text_config": _GEMMA_4_SMALL,
        "vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8},
        **_PLACEHOLDERS,
    },
    "gemma4-unified": {"family": "gemma4_unified_text", "attention_bias": True, **_GEMMA_4_LARGE},
    "granite": _GRANITE | {"family": "granite", "mlp_bias": True},
    "smollm3": {
        "family": "smollm3",
        "pad_token_id": 1,
        "no_rope_layers": [1, 0, 0],
        "use_sliding_window": True,
        **_ALTERNATING,
    },
    # No biases: without a norm before it, attention would see nearly equal tokens, and 16 bits would be mostly noise.
    "olmo3": {
        "family": "olmo3",
        "max_position_embeddings": 64,
        "rope_parameters": _OLMO_ROPES,
        **_ALTERNATING,
    },
    "ministral3": _MINISTRAL_3 | {"family": "ministral3"},
}
# A token takes fewer than half of the experts, so that tiny.py can leave one without any.
MIXTURES = {
    "mixtral": {"family": "mixtral", "num_local_experts": 5, "sliding_window": 5},
    "qwen3-moe": {
        "family": "qwen3_moe",
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 5,
    },
    "gpt-oss": {
        "family": "gpt_oss",
        "head_dim": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 64,
        "rope_parameters": _YARN | {"truncate": False},
        **_ALTERNATING,
    },
    "granite-moe": _GRANITE | {"family": "granitemoe", "num_local_experts": 8, "num_experts_per_tok": 3},
    "glm4-moe": {
        "family": "glm4_moe",
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3.5-moe": _QWEN_3_5_MOE | {"family": "qwen3_5_moe_text"},
    "qwen3.5-moe-with-images": {"family": "qwen3_5_moe", "text_config": _QWEN_3_5_MOE, "vision_config": _QWEN_VISION},
    "gemma4-moe": FUSED["gemma4-large"] | _GEMMA_4_EXPERTS,
    "gemma4-moe-with-images": FUSED["gemma4-with-images"] | {"text_config": _GEMMA_4_SMALL | _GEMMA_4_EXPERTS},
}
FUSED |= MIXTURES
GENERIC = {
    "gpt2": {"family": "gpt2"},
    "gpt-neox": {"family": "gpt_neox"},
    "olmoe": {"family": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 1},
    "scaled-relu": FUSED["granite"] | {"hidden_act": "relu"},
    "relu-experts": FUSED["gemma4-moe"] | {"hidden_activation": "relu"},
    "phi2": {"family": "phi"},  # its head has a bias
    "mamba": {"family": "mamba", "state_size": 4},  # it has no attention to mask
    "capped-relu": FUSED["gemma2"] | {"hidden_activation": "relu"},
    "dynamic-relu": {
        "hidden_act": "relu",
        "max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    },
}
