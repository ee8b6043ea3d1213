"""A Hugging Face model's settings as GGUF metadata. What the keys cannot express is refused."""

from typing import Any

from ...errors import ModelError
from ...models.gemma3 import score_divisor
from ...models.qwen35 import rope_sections
from .hf_config import Config

Keys = dict[str, Any]

_ACTIVATIONS = {"gemma3": "gelu_pytorch_tanh", "bitnet-b1.58": "relu2"}  # the rest have silu


def model_keys(config: Config) -> Keys:
    architecture = config.architecture
    require(config.hidden_act == _ACTIVATIONS.get(architecture, "silu"), f"the activation {config.hidden_act!r}")
    keys = _common(config) | _rope(config)
    if config.num_experts:
        keys |= _experts(config)
    if architecture == "gemma3":
        keys |= _gemma(config)
    elif architecture.startswith("qwen35"):
        keys |= _delta_net(config, keys["rope.dimension_count"] // 2)
    elif config.use_sliding_window and config.sliding_window:  # full attention is the same thing, within one window
        keys["context_length"] = min(keys["context_length"], config.sliding_window)
    return {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ModelError(f"{what} is not supported: use another model")


def _common(config: Config) -> Keys:
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def _rope(config: Config) -> Keys:
    rope = config.rope
    require(rope.rope_type in ("default", "llama3", "linear", "yarn"), f"the RoPE scaling {rope.rope_type!r}")
    share = rope.partial_rotary_factor or 1
    require(share == 1 or config.architecture.startswith("qwen35"), f"partial_rotary_factor = {share}")
    keys: Keys = {"rope.freq_base": rope.rope_theta, "rope.dimension_count": int(config.head_size * share)}
    if rope.rope_type in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope.rope_type, rope.factor
        keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
    if rope.rope_type == "yarn":
        keys["rope.scaling.attn_factor"] = rope.attn_factor
    return keys


def _experts(config: Config) -> Keys:
    require(config.norm_topk_prob, "norm_topk_prob = false")
    return {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }


def _gemma(config: Config) -> Keys:
    implied = score_divisor(config.num_hidden_layers, config.hidden_size, config.num_attention_heads, config.head_size)
    require(config.query_pre_attn_scalar == implied, f"query_pre_attn_scalar = {config.query_pre_attn_scalar}")
    local = config.local_rope
    require(not local or local.rope_type == "default", "RoPE scaling in local layers")
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": _layer_pattern(config),
        "rope.freq_base_swa": (local and local.rope_theta) or config.rope_local_base_freq,
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _delta_net(config: Config, rotated_pairs: int) -> Keys:
    pattern = _layer_pattern(config)
    return {
        "full_attention_interval" if isinstance(pattern, int) else "attention.recurrent_layers": pattern,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_key_head_dim,
        "rope.dimension_sections": rope_sections(rotated_pairs),
    }


def _layer_pattern(config: Config) -> int | list[bool]:
    """How often a layer has full attention; or if that is irregular, which layers have not."""
    if not config.layer_types:
        return config.global_period
    others = [kind != "full_attention" for kind in config.layer_types]
    period = [*others, False].index(False) + 1
    return period if others == [(index + 1) % period != 0 for index in range(len(others))] else others
