"""Restates the keys of Ollama's own converter as llama.cpp's has them. Tensors' names are in each `other_names`."""

from typing import Any

from ..graph.tensors import Header

_MISTRAL_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def is_embedding_gemma(header: Header) -> bool:
    """Ollama calls it gemma3."""
    return header.value("general.architecture", str) == "gemma3" and "dense.0.weight" in header.tensors


def with_usual_keys(header: Header) -> Header:
    prefix = header.value("general.architecture", str) + "."
    changes = {prefix + key: value for key, value in _changes(header, prefix).items()}
    if not changes:
        return header
    metadata = {key: value for key, value in {**header.metadata, **changes}.items() if value is not None}
    return Header(metadata, header.tensors)


def _changes(header: Header, prefix: str) -> dict[str, Any]:
    """None removes a key."""

    def size(key: str) -> int:
        return header.value(prefix + key, int)

    if prefix == "mistral3.":  # it writes 0 or "" for what the model's configuration leaves out
        given = {usual: header.value(prefix + own, float, 0.0) for own, usual in _MISTRAL_KEYS.items()}
        is_unscaled = header.value(prefix + "rope.scaling.type", str, "linear") in ("", "default")
        return {key: value for key, value in given.items() if value} | (
            {"rope.scaling.type": None} if is_unscaled else {}
        )
    if prefix == "glm4moelite.":  # the sizes of a head and of the latent cache have changed places
        latent = size("attention.kv_lora_rank")
        return {
            "attention.key_length_mla": size("attention.key_length"),
            "attention.value_length_mla": size("attention.value_length"),
            "attention.key_length": latent + size("rope.dimension_count"),
            "attention.value_length": latent,
            "attention.head_count_kv": 1,
        }
    return dict.fromkeys(["attention.causal", "attention.sliding_window_pattern"]) if is_embedding_gemma(header) else {}
