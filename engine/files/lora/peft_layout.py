"""How a PEFT folder names and orders what a GGUF file has."""

from ...errors import ModelError
from ...models import Family
from ..convert.hf_config import ARCHITECTURES, Config

CONFIG_FILE, WEIGHTS_FILE, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_DELTA_NET = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"}
_MODULES = {
    **{role: f"self_attn.{name}" for role, name in _ATTENTION.items()},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_HYBRID_MODULES = {role: f"linear_attn.{name}" for role, name in (_DELTA_NET | {"ssm_out": "out_proj"}).items()}
# Gemma 4 is not converted, but its attention and FFN have the names and the order of Gemma 3's.
_LIKE = {"gemma4": "gemma3", "bitnet-b1.58": "bitnet", "bitnet-25": "bitnet"}


def module_of(family: Family, weight: str) -> str:
    """In transformers' text model."""
    _, layer, role, _ = weight.split(".")
    modules = _MODULES | (_HYBRID_MODULES if family.architecture.startswith("qwen35") else {})
    if role not in modules:
        raise ModelError(f"this file joins weights that transformers keeps apart, in {weight}: write a GGUF adapter")
    return f"model.layers.{layer}.{modules[role]}"


def config_of(family: Family) -> Config:
    """As much of it as decides names and the order of rows."""
    architecture = _LIKE.get(family.architecture, family.architecture)
    model_type = next((kind for kind, name in ARCHITECTURES.items() if name == architecture), None)
    if model_type is None:
        raise ModelError(
            f"PEFT adapters of {architecture} models cannot be read: use llama.cpp's convert_lora_to_gguf.py"
        )
    return Config.model_construct(
        model_type=model_type,
        num_hidden_layers=family.layers,
        head_dim=family.count("attention.key_length", family.width // max(family.layer_counts("attention.head_count"))),
        linear_num_key_heads=family.count("ssm.group_count", 1),
        linear_num_value_heads=family.count("ssm.time_step_rank", 1),
        linear_key_head_dim=family.count("ssm.state_size", 1),
    )
