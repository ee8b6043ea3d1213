"""Seeded LoRA adapters for the small Hugging Face models, as PEFT folders."""

import json

import numpy as np
from safetensors.numpy import save_file

from . import hf_models

_ATTENTION, _FFN = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
_DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
# name: (its model, settings)
ADAPTERS = {
    "everything": ("llama-biased", {"r": 6, "target_modules": [*_ATTENTION, *_FFN, "embed_tokens", "lm_head"]}),
    "stabilised": ("llama-biased", {"r": 4, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]}),
    "hybrid": (
        "qwen35",
        {
            "r": 3,
            "target_modules": [*_DELTA_NET, *_ATTENTION],
            "alpha_pattern": {r"layers\.\d+\.linear_attn\.out_proj": 1},
        },
    ),
    "gemma": ("gemma3", {"r": 2, "target_modules": [*_ATTENTION, *_FFN]}),
}
ALPHA = 3


def write_adapter(name, folder):
    (model, settings), random, weights = ADAPTERS[name], np.random.default_rng(list(name.encode())), {}
    for key, shape in hf_models.shapes(hf_models.CONFIGS[model]):
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] in settings["target_modules"]:
            is_embedding = "embed_tokens" in module
            outputs, inputs = shape[::-1] if is_embedding else shape
            for half, size in (("A", (settings["r"], inputs)), ("B", (outputs, settings["r"]))):
                ending = f"lora_embedding_{half}" if is_embedding else f"lora_{half}.weight"
                values = random.standard_normal(size) / size[1] ** 0.5 / 2
                weights[f"base_model.model.{module}.{ending}"] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": ALPHA, **settings}))
    return folder
