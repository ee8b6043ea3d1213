"""Small Hugging Face model folders with seeded weights, so that golden files need to hold only logits."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 300
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=70).tolist()
GOLDEN_ROWS = [0, 1, 31, 32, 50, 68, 69]

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    name: _COMMON | settings
    for name, settings in {
        "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 32},
        "llama-linear": {"model_type": "llama", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        "llama-yarn": {"model_type": "llama", "rope_scaling": {"rope_type": "yarn", **_STRETCHED}},
        "llama-3": {
            "model_type": "llama",
            "tie_word_embeddings": True,
            "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED},
        },
        "qwen2": {"model_type": "qwen2"},
        "qwen3": {"model_type": "qwen3", "head_dim": 32},
    }.items()
}


def write_folder(name, folder):
    config = CONFIGS[name]
    random = np.random.default_rng(1)
    weights = {}
    for key, shape in _shapes(config):
        values = random.uniform(0.5, 1.5, shape) if "norm" in key else random.standard_normal(shape) / shape[-1] ** 0.5
        weights[key] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate([*letters, "ab"])}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _shapes(config):
    width, ffn = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    biased = list(projections)[: 7 if config.get("mlp_bias") else 3 if config["model_type"] == "qwen2" else 0]
    layer = {f"{name}.weight": shape for name, shape in projections.items()}
    layer |= {f"{name}.bias": projections[name][:1] for name in biased}
    layer |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    yield "model.embed_tokens.weight", (VOCABULARY, width)
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (VOCABULARY, width)
