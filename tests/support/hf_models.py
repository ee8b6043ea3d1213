"""Small Hugging Face model folders with seeded weights, so that golden files need to hold only logits."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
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
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
_BITNET = {"model_type": "bitnet", "tie_word_embeddings": True}
_HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_PACKED = {"quant_method": "bitnet", "quantization_mode": "offline"}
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
        "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
        "qwen3moe": {"model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True, **_EXPERTS},
        "gemma3": {
            **_GEMMA,
            "num_hidden_layers": 7,
            "sliding_window": 20,
            "rope_local_base_freq": 10000.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "final_logit_softcapping": 3.0,
        },
        "gemma3-irregular": {
            **_GEMMA,
            "sliding_window": 33,
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
        "gemma3-27b": {  # as deep as the model whose scores are scaled differently
            **_GEMMA,
            "num_hidden_layers": 62,
            "hidden_size": 64,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "head_dim": 16,
        },
        "bitnet": {**_BITNET, "hidden_act": "silu"},
        "bitnet-b1.58": _BITNET,
        "bitnet-trained": {
            **_BITNET,
            "quantization_config": _PACKED | {"quantization_mode": "online", "linear_class": "autobitlinear"},
        },
        "bitnet-packed": {**_BITNET, "quantization_config": _PACKED | {"linear_class": "bitlinear"}},
        "bitnet-packed-auto": {**_BITNET, "quantization_config": _PACKED | {"linear_class": "autobitlinear"}},
        "qwen35": {"model_type": "qwen3_5_text", **_HYBRID},
        "qwen35-irregular": {
            "model_type": "qwen3_5_text",
            **_HYBRID,
            "layer_types": ["full_attention", "linear_attention", "linear_attention", "full_attention"],
        },
        "qwen35moe": {
            "model_type": "qwen3_5_moe_text",
            **_HYBRID,
            **_EXPERTS,
            "full_attention_interval": 2,
            "shared_expert_intermediate_size": 32,
        },
    }.items()
}


def write_folder(name, folder):
    config = CONFIGS[name]
    random = np.random.default_rng(1)
    weights = {key: _values(key, shape, config, random).astype(np.float32) for key, shape in shapes(config)}
    if config.get("quantization_config", {}).get("quantization_mode") == "offline":
        for key in [key for key in weights if key.endswith("_proj.weight")]:
            rows, columns = weights[key].shape
            codes = random.integers(3, size=(rows // 4, columns, 4)) << np.arange(0, 8, 2)
            exponent = 0.5 if config["quantization_config"]["linear_class"] == "bitlinear" else -0.5
            weights[key] = codes.sum(axis=2).astype(np.uint8)
            weights[f"{key}_scale"] = (random.uniform(0.8, 1.2, 1) * columns**exponent).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate([*letters, "ab"])}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _values(key, shape, config, random):
    if key.endswith("A_log"):
        return random.uniform(-4, 0, shape)  # long memories as well as short
    if "norm" not in key:
        return random.standard_normal(shape) / shape[-1] ** 0.5
    is_centered = config["model_type"].startswith(("gemma3", "qwen3_5")) and "linear_attn" not in key
    return random.uniform(0.5, 1.5, shape) - is_centered


def shapes(config):
    width, kind = config["hidden_size"], config["model_type"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] if kind == "gemma3_text" else []
    yield "model.embed_tokens.weight", (VOCABULARY, width)
    for index in range(config["num_hidden_layers"]):
        mixer = _delta_net(config) if _is_recurrent(config, index) else _attention(config)
        layer = mixer | _feed_forward(config)
        biased = list(layer)[: 7 if config.get("mlp_bias") else 3 if kind == "qwen2" else 0]
        layer |= {name.replace(".weight", ".bias"): layer[name][:1] for name in biased}
        layer |= {f"{name}.weight": (width,) for name in norms}
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (VOCABULARY, width)


def _is_recurrent(config, index):
    if "layer_types" in config:
        return config["layer_types"][index] == "linear_attention"
    return "linear_num_key_heads" in config and (index + 1) % config.get("full_attention_interval", 4) != 0


def _attention(config):
    width, kind = config["hidden_size"], config["model_type"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {
        "q_proj": (queries * (2 if kind.startswith("qwen3_5") else 1), width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, queries),
    }
    if kind.startswith(("qwen3", "gemma3")):
        shapes |= {"q_norm": (size,), "k_norm": (size,)}
    if kind == "bitnet":
        shapes["attn_sub_norm"] = (width,)
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _delta_net(config):
    width, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_key_head_dim"]
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    shapes = {
        "in_proj_qkv.weight": (channels, width),
        "in_proj_z.weight": (heads * size, width),
        "in_proj_b.weight": (heads, width),
        "in_proj_a.weight": (heads, width),
        "conv1d.weight": (channels, 1, 4),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (size,),
        "out_proj.weight": (width, heads * size),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward(config):
    width, kind = config["hidden_size"], config["model_type"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    count = config.get("num_experts", config.get("num_local_experts"))

    def gated(prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (inner, width), (inner, width), (width, inner)
        return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}

    if not count:
        return gated("mlp", inner) | ({"mlp.ffn_sub_norm.weight": (inner,)} if kind == "bitnet" else {})
    prefix, names = ("block_sparse_moe", [("w1", "w3", "w2")]) if kind == "mixtral" else ("mlp", [])
    shapes = {f"{prefix}.gate.weight": (count, width)}
    if kind != "qwen3_5_moe_text":
        return shapes | {k: v for i in range(count) for k, v in gated(f"{prefix}.experts.{i}", inner, *names).items()}
    shapes |= {"mlp.experts.gate_up_proj": (count, 2 * inner, width), "mlp.experts.down_proj": (count, width, inner)}
    shapes["mlp.shared_expert_gate.weight"] = (1, width)
    return shapes | gated("mlp.shared_expert", config["shared_expert_intermediate_size"])


BERT = {
    "model_type": "bert",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def write_bert_folder(folder, tokenizer, pooling="mean_tokens"):
    """A sentence-transformers model, or with no `pooling` a cross-encoder."""
    width, inner = BERT["hidden_size"], BERT["intermediate_size"]
    layer = {f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    layer |= {"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)}
    modules = {f"encoder.layer.{i}.{name}": layer[name] for i in range(BERT["num_hidden_layers"]) for name in layer}
    tables = {"word": VOCABULARY, "position": BERT["max_position_embeddings"], "token_type": 2}
    weights = _affine_weights(
        modules | {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)},
        {f"embeddings.{name}_embeddings": (rows, width) for name, rows in tables.items()},
    )
    weights["embeddings.position_ids"] = np.arange(BERT["max_position_embeddings"])[None]
    files = {"config.json": BERT | {"architectures": ["BertModel" if pooling else "BertForSequenceClassification"]}}
    if pooling:
        steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        files["modules.json"] = [{"type": f"sentence_transformers.models.{one}", "path": steps[one]} for one in steps]
        files["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    else:
        weights = {f"bert.{name}": weights[name] for name in weights} | _affine_weights({"classifier": (1, width)}, {})
    _write_json(folder, files)
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_smolvlm_folder(folder):
    """Its text model is that of `llama-linear`."""
    text, width, inner = CONFIGS["llama-linear"], VISION["hidden_size"], VISION["intermediate_size"]
    weights = load_file(write_folder("llama-linear", folder) / "model.safetensors")
    weights = {name.replace("model.", "model.text_model."): values for name, values in weights.items()}
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    modules = {f"encoder.layers.{i}.{name}": layer[name] for i in range(VISION["num_hidden_layers"]) for name in layer}
    modules |= {"embeddings.patch_embedding": (width, 3, 8, 8), "post_layernorm": (width,)}
    weights |= _affine_weights(
        {f"model.vision_model.{name}": shape for name, shape in modules.items()},
        {
            "model.vision_model.embeddings.position_embedding": (16, width),
            "model.connector.modality_projection.proj": (text["hidden_size"], 4 * width),
        },
    )
    save_file(weights, folder / "model.safetensors")
    files = {
        "config.json": {"model_type": "idefics3", "scale_factor": 2, "text_config": text, "vision_config": VISION},
        "preprocessor_config.json": {"image_mean": [0.25, 0.5, 0.75], "size": {"longest_edge": 64}},
        "chat_template.json": {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"},
    }
    _write_json(folder, files)
    return folder


def _affine_weights(biased, unbiased):
    """Both map modules to the shapes of their weights."""
    shapes = {f"{name}.weight": shape for name, shape in (biased | unbiased).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    random = np.random.default_rng(2)
    return {
        name: (random.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name.lower() and "weight" in name)).astype(
            np.float32
        )
        for name, shape in shapes.items()
    }


def _write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
