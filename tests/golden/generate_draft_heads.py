"""Writes draft_heads.tar.xz: small random models with draft heads, as llama.cpp's converter writes them, and the
heads' logits from llama.cpp. transformers has no code for most heads, so a model's extra last layer is made into one.

It needs what generate_families.py does, and draft_head_logits on PATH:

c++ tests/golden/draft_head_logits.cpp -ILLAMA_CPP/{.,ggml}/include -LBIN -lllama -lggml -o BIN/draft_head_logits
PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/golden/generate_draft_heads.py [NAME...]
"""

import copy
import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import transformers
from conversion import get_model_class
from conversion.base import ModelBase, TextModel
from generate_families import (
    random_values,
    transformers_model,
    use_published_names,
    write_archive,
    write_byte_vocabulary,
    write_plain_experts,
)
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from support.converted_families import CONFIGS, TOKENS, VOCABULARY
from support.draft_heads import ARCHIVE, BESIDE, DRAFTS, INSIDE

QWEN = CONFIGS["qwen3next"] | {"rope_parameters": CONFIGS["qwen4exp"]["rope_parameters"]}
SETTINGS = CONFIGS | {
    "qwen35": {key: value for key, value in QWEN.items() if "expert" not in key and "moe" not in key}
    | {"class": "Qwen3_5ForCausalLM"},
    "qwen35moe": QWEN | {"class": "Qwen3_5MoeForCausalLM"},
    # With choices to make, this one meets near-ties, which a GPU's rounding tips. Its head has no indexer.
    "glm-dsa": CONFIGS["glm-dsa"] | {"index_topk": 96, "n_routed_experts": 4, "num_experts_per_tok": 4},
}
LAST_LAYER = {
    "layer_types": "full_attention",
    "indexer_types": "full",
    "mlp_layer_types": "sparse",
    "compress_ratios": 0,
}


def text_of(settings):
    return settings.get("text_config", settings)


def with_another_layer(name):
    settings = copy.deepcopy(SETTINGS[name])
    text = text_of(settings)
    if name.startswith("qwen"):
        text["layer_types"] = ["linear_attention"] * 3 + ["full_attention"]
    text |= {key: [*text[key], last] for key, last in LAST_LAYER.items() if key in text}
    text["num_hidden_layers"] += 1
    return settings


def publish_as_head(name, folder, layers, width):
    """Gives the last layer the names that the real checkpoint has, and adds the head's other tensors."""
    tensors, square, vector = load_file(path := folder / "model.safetensors"), (width, width), (width,)
    (block,) = {
        found[0] for key in tensors if "visual" not in key and (found := re.match(rf".*layers\.{layers}\.", key))
    }
    if name.startswith("qwen"):
        new, shapes = "mtp.layers.0.", {"mtp.pre_fc_norm_embedding.weight": vector}
        if name == "qwen4exp":
            mixer = {key: one.shape for key, one in tensors.items() if key.startswith("model.hyper_connection_mixer")}
            shapes |= {key.replace("model.", "mtp."): shape for key, shape in mixer.items()}
            shapes |= {"mtp.fc_embedding.weight": square, "mtp.fc_hidden.weight": square}
            shapes |= {"mtp.pre_fc_norm_hidden.weight": (4 * width,)}
        else:
            shapes |= {
                "mtp.fc.weight": (width, 2 * width),
                "mtp.pre_fc_norm_hidden.weight": vector,
                "mtp.norm.weight": vector,
            }
    elif name == "deepseek4":
        new, shapes = "mtp.0.", {f"mtp.0.{key}": one.shape for key, one in tensors.items() if key.startswith("hc_head")}
        shapes |= {f"mtp.0.{part}_proj.weight": square for part in "eh"}
        shapes |= {f"mtp.0.{part}norm.weight": vector for part in ("e", "h", "")}
    else:
        new, shapes = block, {f"{block}eh_proj.weight": (width, 2 * width)}
        shapes |= {f"{block}{part}norm.weight": vector for part in ("e", "h", "shared_head.")}
        tensors = {
            key: one for key, one in tensors.items() if not (key.startswith(block) and "hc" in key)
        }  # no streams
        if name == "glm4moe":
            shapes |= {f"{block}{part}.weight": (VOCABULARY, width) for part in ("embed_tokens", "shared_head.head")}
    tensors = {key.replace(block, new): values for key, values in tensors.items()}
    save_file(tensors | {key: random_values(key, shape, 1).astype(np.float32) for key, shape in shapes.items()}, path)
    config = json.loads((folder / "config.json").read_text())
    text = text_of(config)
    text |= {key: text[key][:layers] for key in LAST_LAYER if text.get(key) and key != "compress_ratios"}
    text |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))


def save(settings, folder):
    transformers_model(settings).save_pretrained(folder)
    numbers = Tokenizer(BPE({str(token): token for token in range(VOCABULARY)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(folder)


def convert(name, settings, folder, path, no_mtp=False, mtp_only=False):
    hparams, kind = ModelBase.load_hparams(folder, False), get_model_class(settings["class"])
    if name == "qwen4exp":  # as in generate_families.py
        hparams["layer_types"] = [kind.replace("indexed", "full") for kind in hparams["layer_types"]]
    if name == "deepseek4":
        published = {
            key: value
            for key, value in settings.items()
            if key not in ("num_hidden_layers", "num_nextn_predict_layers")
        }
        hparams |= published | {"rope_parameters": settings["rope_scaling"] | {"rope_type": "yarn"}}
        kind._write_mxfp4_expert_tensor = write_plain_experts
    kind.set_vocab = TextModel._set_vocab_gpt2 = write_byte_vocabulary
    kind.no_mtp, kind.mtp_only = no_mtp, mtp_only
    kind(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, hparams=hparams, model_name="small").write()


def assistant_of(settings):
    text = {key: value for key, value in settings.items() if key not in ("class", "final_logit_softcapping")}
    text |= {"hidden_size": 64, "num_hidden_layers": 3, "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text["layer_types"] = CONFIGS["gemma4"]["layer_types"]
    return {"class": "Gemma4AssistantForCausalLM", "text_config": text, "backbone_hidden_size": settings["hidden_size"]}


def write_model(name, out):
    path = out / f"{name}.gguf"
    head = out / f"mtp-{name}.gguf" if name in BESIDE else path
    with tempfile.TemporaryDirectory() as scratch:
        folder, settings = Path(scratch), SETTINGS[name]
        if name.startswith("gemma4"):
            for one, file in (settings, path), (assistant_of(settings), head):
                save(one, folder)
                convert(name, one, folder, file)
        else:
            save(longer := with_another_layer(name), folder)
            if name == "deepseek4":
                use_published_names(folder / "model.safetensors")
            publish_as_head(name, folder, text_of(settings)["num_hidden_layers"], text_of(settings)["hidden_size"])
            convert(name, longer, folder, path, no_mtp=name in BESIDE)
            if name in BESIDE:
                convert(name, longer, folder, head, mtp_only=True)
    done = subprocess.run(["draft_head_logits", path, head, *map(str, [DRAFTS, *TOKENS])], capture_output=True)
    assert done.returncode == 0, done.stderr[-1500:].decode()
    np.save(out / f"{name}.npy", np.frombuffer(done.stdout, np.float32).reshape(DRAFTS, VOCABULARY))


if __name__ == "__main__":
    write_archive(ARCHIVE, write_model, [*INSIDE, *BESIDE])
