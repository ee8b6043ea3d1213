"""Writes families.tar.xz: small random models as llama.cpp's converter writes them, with two programs' logits.

It needs torch, transformers, llama.cpp's source, and its llama-debug on PATH. The archive was made with transformers
5.27.1 and llama.cpp's commit f5e6915. Names of models redo only those.

PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/golden/generate_families.py [NAME...]
"""

import copy
import io
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from conversion import get_model_class
from conversion.base import ModelBase, TextModel
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from support import llama_cpp
from support.converted_families import (
    ARCHIVE,
    CONFIGS,
    GOLDEN_ROWS,
    LONG_ROWS,
    LONG_TOKENS,
    SPARSE,
    TEXT,
    TOKENS,
    VOCABULARY,
)

# Every matrix is cut from this cycle, so the archive stays small. F16 holds its values exactly.
CYCLE = np.round(np.random.default_rng(0).standard_normal(1531) * 32) / 32


def random_values(name, shape, gain):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) > 1 and not name.endswith("bias"):
        scale = 1 if "embed" in name else 2.0 ** -round(np.log2(shape[-1]) / 2)
        scale *= (
            gain if "gate_up_proj" in name or name.endswith(("experts.gate_proj.weight", "mlp.up_proj.weight")) else 1
        )
        return np.resize(np.roll(CYCLE, random.integers(len(CYCLE))), shape) * scale
    if name.endswith(("bias", "sinks", "A_log", "base")):
        return random.integers(-8, 9, shape) / (4 if name.endswith("sinks") else 32)
    return random.integers(4, 13, shape) / (16 if name.endswith(("q_norm.weight", "k_norm.weight")) else 8)


def transformers_model(settings):
    settings = copy.deepcopy(settings)
    kind = getattr(transformers, settings.pop("class"))
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    gain = {7: 8, 10: 4}.get(getattr(model.config.get_text_config(), "swiglu_limit", 0), 1)  # reaches that clamp
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.from_numpy(random_values(name, tensor.shape, gain)))
        elif name.endswith("tid2eid"):
            tensor.copy_((torch.arange(len(tensor))[:, None] * 5 + torch.tensor([7, 0, 3])) % 12)
    return model


def write_byte_vocabulary(converter):
    """The converter refuses a tokenizer that it does not know. In this one, an ASCII character is its own number."""
    shifted = iter(sorted(letter for letter in ByteLevel.alphabet() if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in ByteLevel.alphabet() else next(shifted) for byte in range(256)]
    writer = converter.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, "@@", *(f"<{number}>" for number in range(VOCABULARY - 257))])
    writer.add_token_merges(["@ @"])
    writer.add_bos_token_id(VOCABULARY - 2)
    writer.add_eos_token_id(VOCABULARY - 1)
    writer.add_add_bos_token(False)


def write_plain_experts(converter, layer, projection, key):
    """In place of DeepSeek V4's MXFP4, whose products are not exact."""
    count = converter.hparams["n_routed_experts"]
    names = [f"layers.{layer}.ffn.experts.{expert}.{projection}.weight" for expert in range(count)]
    stacked = np.stack([converter.model_tensors[name]().numpy() for name in names])
    converter.gguf_writer.add_tensor(converter.format_tensor_name(key, layer), stacked)
    return names


def use_published_names(path):
    """transformers saves DeepSeek V4's tensors under other names than DeepSeek did."""
    changes = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    tensors = load_file(path)
    for old, new in changes.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    save_file(tensors, path)


def logits_of(model, tokens, rows):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, rows].numpy()


def write_model(name, out):
    model, path = transformers_model(CONFIGS[name]), out / f"{name}.gguf"
    logits = {"transformers": logits_of(model, TOKENS, GOLDEN_ROWS)}
    if name in SPARSE:
        logits["long"] = logits_of(model, LONG_TOKENS, LONG_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if name == "deepseek4":
            use_published_names(Path(folder, "model.safetensors"))
        numbers = Tokenizer(BPE({str(token): token for token in range(VOCABULARY)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(folder)
        hparams, kind = ModelBase.load_hparams(Path(folder), False), get_model_class(CONFIGS[name]["class"])
        if name == "nemotron_h":  # as it is published: the converter takes transformers' defaults for experts
            for key in "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group", "layers_block_type":
                del hparams[key]
            hparams |= {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4}
        if name == "qwen4exp":  # likewise, or it writes no compress_ratios
            hparams["layer_types"] = [kind.replace("indexed", "full") for kind in hparams["layer_types"]]
        if name == "deepseek4":  # the keys that it is published with
            hparams |= CONFIGS[name] | {"rope_parameters": CONFIGS[name]["rope_scaling"] | {"rope_type": "yarn"}}
            kind._write_mxfp4_expert_tensor = write_plain_experts
        kind.set_vocab = TextModel._set_vocab_gpt2 = write_byte_vocabulary
        kind.no_mtp = True
        kind(Path(folder), gguf.LlamaFileType.ALL_F32, path, eager=True, hparams=hparams, model_name="small").write()
    try:
        tokens, logits["llama_cpp"] = llama_cpp.last_logits(path, TEXT)
    except AssertionError as error:
        print(f"llama.cpp does not run {name}: {str(error)[-300:]}")
    else:
        assert tokens == TOKENS
    np.savez(out / f"{name}.npz", **logits)


def write_archive(path, write, names):
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] and path.exists():
            with tarfile.open(path) as archive:
                archive.extractall(scratch, filter="data")
        for name in sys.argv[1:] or names:
            write(name, Path(scratch))
        with tarfile.open(path, "w:xz", preset=9) as archive:
            for file in sorted(Path(scratch).iterdir()):
                entry = tarfile.TarInfo(file.name)  # with no owner and no time
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    write_archive(ARCHIVE, write_model, CONFIGS)
