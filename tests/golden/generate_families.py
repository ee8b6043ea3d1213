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
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from support import llama_cpp
from support.converted_families import ARCHIVE, CONFIGS, GOLDEN_ROWS, TEXT, TOKENS, VOCABULARY

# Every matrix is cut from this cycle, so the archive stays small. F16 holds its values exactly.
CYCLE = np.round(np.random.default_rng(0).standard_normal(1531) * 32) / 32


def random_values(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) > 1 and not name.endswith("bias"):
        scale = 1 if "embed" in name else 2.0 ** -round(np.log2(shape[-1]) / 2)
        scale *= 16 if name.endswith("experts.gate_up_proj") and shape[1] < shape[2] else 1  # reaches gpt-oss's clamps
        return np.resize(np.roll(CYCLE, random.integers(len(CYCLE))), shape) * scale
    if name.endswith(("bias", "sinks", "A_log")):
        return random.integers(-8, 9, shape) / (4 if name.endswith("sinks") else 32)
    return random.integers(4, 13, shape) / (16 if name.endswith(("q_norm.weight", "k_norm.weight")) else 8)


def transformers_model(settings):
    settings = copy.deepcopy(settings)
    kind = getattr(transformers, settings.pop("class"))
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(random_values(name, tensor.shape)))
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


def write_model(name, out):
    model, path = transformers_model(CONFIGS[name]), out / f"{name}.gguf"
    logits = {"transformers": model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, GOLDEN_ROWS].numpy()}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        numbers = Tokenizer(BPE({str(token): token for token in range(VOCABULARY)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(folder)
        hparams, kind = ModelBase.load_hparams(Path(folder), False), get_model_class(CONFIGS[name]["class"])
        if name == "nemotron_h":  # as it is published: the converter takes transformers' defaults for experts
            for key in "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group", "layers_block_type":
                del hparams[key]
            hparams |= {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4}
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


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:]:
            with tarfile.open(ARCHIVE) as archive:
                archive.extractall(scratch, filter="data")
        for model_name in sys.argv[1:] or CONFIGS:
            write_model(model_name, Path(scratch))
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for file in sorted(Path(scratch).iterdir()):
                entry = tarfile.TarInfo(file.name)  # with no owner and no time
                entry.size = file.stat().st_size
                archive.addfile(entry, io.BytesIO(file.read_bytes()))
