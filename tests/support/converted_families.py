"""Small random models of the families that `convert` does not write. golden/generate_families.py makes their files."""

from pathlib import Path

ARCHIVE = Path(__file__).parents[1] / "golden" / "families.tar.xz"
VOCABULARY = 288
TEXT = "Pack my box with five dozen liquor jugs, then quiz 27 waltzing nymphs!"
TOKENS = list(TEXT.encode())
GOLDEN_ROWS = [0, 1, 31, 32, 50, 68, 69]
# Families with sparse attention also have logits for a text that passes two of DeepSeek V4's largest blocks.
SPARSE = "glm-dsa", "glm5-next", "qwen4exp", "deepseek4"
LONG_TOKENS = [(7 * at * at + at // 3) % 251 for at in range(300)]
LONG_ROWS = list(range(6, 300, 9))

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": VOCABULARY - 2,
    "eos_token_id": VOCABULARY - 1,
}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_HALF_ROPE = _ROPE | {"partial_rotary_factor": 0.5}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_GEMMA = {
    "class": "Gemma4ForCausalLM",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 20,
    "layer_types": [_LOCAL, _LOCAL, _GLOBAL],
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 50.0},
        _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
    },
}
_LARGE_GEMMA = _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 30.0}
_GPT_OSS = {
    "class": "GptOssForCausalLM",
    "head_dim": 32,
    "intermediate_size": 64,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
}
_ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.8}
_LATENT = _ROUTED | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 64,
    "kv_lora_rank": 96,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "rope_parameters": _ROPE,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
_NEMOTRON = {
    "class": "NemotronHForCausalLM",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = {
    **_NEMOTRON,
    **_ROUTED,
    "layers_block_type": ["linear_attention", "moe", _GLOBAL, "moe"],
    "moe_shared_expert_intermediate_size": 64,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 16 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
_PHI = {"class": "Phi3ForCausalLM", "hidden_size": 128}

CONFIGS = {
    name: _COMMON | settings
    for name, settings in {
        "gemma4": _LARGE_GEMMA,
        "gemma4-experts": _LARGE_GEMMA
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 32},
        "gemma4-small": _GEMMA
        | {
            "num_hidden_layers": 6,
            "layer_types": [_LOCAL, _GLOBAL] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
        },
        "gpt-oss": _GPT_OSS | {"rope_parameters": _YARN | {"truncate": False}},
        "gpt-oss-truncated": _GPT_OSS | {"rope_parameters": _YARN | {"truncate": True}},
        "deepseek-v3": _LATENT
        | _GROUPS
        | {
            "class": "DeepseekV3ForCausalLM",
            "scoring_func": "sigmoid",
            "num_nextn_predict_layers": 0,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        "deepseek-v2-lite": _LATENT
        | {
            "class": "DeepseekV2ForCausalLM",
            "q_lora_rank": None,
            "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
        "glm-4.7-flash": _LATENT | {"class": "Glm4MoeLiteForCausalLM", "scoring_func": "sigmoid"},
        "glm4moe": _ROUTED
        | {
            "class": "Glm4MoeForCausalLM",
            "head_dim": 32,
            "attention_bias": True,
            "use_qk_norm": True,
            "num_nextn_predict_layers": 0,
            "rope_parameters": _HALF_ROPE,
        },
        "minimax-m2": {
            "class": "MiniMaxM2ForCausalLM",
            "head_dim": 32,
            "rotary_dim": 16,
            "intermediate_size": 32,
            "num_local_experts": 9,
            "num_experts_per_tok": 3,
            "scoring_func": "sigmoid",
            "rope_parameters": _HALF_ROPE,
        },
        "qwen3next": {
            "class": "Qwen3NextForCausalLM",
            "num_hidden_layers": 4,
            "head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
            "rope_parameters": _HALF_ROPE,
        },
        "mistral3": {
            "class": "Ministral3ForCausalLM",
            "head_dim": 32,
            "rope_parameters": _YARN
            | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
        },
        "phi3-long": _PHI | {"original_max_position_embeddings": 32, "rope_parameters": _LONG_ROPE},
        "phi3-short": _PHI
        | {"max_position_embeddings": 1024, "original_max_position_embeddings": 256, "rope_parameters": _LONG_ROPE},
        "phi3-window": _PHI | {"original_max_position_embeddings": 256, "sliding_window": 20, "rope_parameters": _ROPE},
        "nemotron_h": _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", _GLOBAL, "linear_attention"]},
        "nemotron_h_moe": _NEMOTRON_EXPERTS,
        "nemotron_h_moe-latent": _NEMOTRON_EXPERTS
        | {"moe_latent_size": 64, "n_routed_experts": 26, "num_experts_per_tok": 22},
    }.items()
}
CONFIGS["muse-glimmer"] = {
    "class": "MuseGlimmerForConditionalGeneration",
    "text_config": _COMMON | {"num_hidden_layers": 4, "head_dim": 32, "sliding_window": 20, "rope_parameters": _ROPE},
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1},
    "out_hidden_size": 128,
    "projector_hidden_size": 32,
}

# Many heads, so that no two scores are both exactly zero: transformers breaks such ties in no fixed way.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 24}
_LONG = {"max_position_embeddings": 512}
_SPARSE = _COMMON | _LATENT | _INDEXER | _LONG | {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
CONFIGS["glm-dsa"] = _SPARSE | {
    "class": "GlmMoeDsaForCausalLM",
    "num_hidden_layers": 4,
    "indexer_types": ["full", "full", "shared", "full"],
}
CONFIGS["glm5-next"] = {
    "class": "Glm5NextForConditionalGeneration",
    "text_config": {key: value for key, value in _SPARSE.items() if key != "rope_parameters"}
    | {
        "num_hidden_layers": 5,
        "layer_types": ["linear_attention", _GLOBAL, "linear_attention", _GLOBAL, _GLOBAL],
        "indexer_types": ["full", "full", "full", "full", "shared"],
        "mlp_layer_types": ["dense"] + ["sparse"] * 4,
        "qk_rope_head_dim": 0,
        "mla_use_nope": True,
        "index_kpool": 4,
        "linear_attn_config": {"num_heads": 3, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    },
    "vision_config": {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 96},
}
CONFIGS["qwen4exp"] = (
    CONFIGS["qwen3next"]
    | _LONG
    | {
        "class": "Qwen4ExpForCausalLM",
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 24,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 2,
        "eos_token_id": ord("z"),  # which the text has, and which no n-gram reaches past
        "rope_parameters": _HALF_ROPE | {"mrope_section": [3, 3, 2]},
    }
)
CONFIGS["deepseek4"] = (
    _COMMON
    | _ROUTED
    | _INDEXER
    | _LONG
    | {
        "class": "DeepseekV4ForCausalLM",
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "head_dim": 96,
        "qk_rope_head_dim": 32,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 20,
        "index_topk": 6,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 1,
        "num_nextn_predict_layers": 0,
        "rope_theta": 500.0,
        "compress_rope_theta": 900.0,
        "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
    }
)
del CONFIGS["deepseek4"]["intermediate_size"]
