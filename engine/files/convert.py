"""Converts a Hugging Face model folder to GGUF."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..errors import ModelError
from ..formats import WeightFormat
from ..models import load_family
from ..progress import Progress, no_progress
from ..tensors import Floats, Header, Tensor
from .hf_folder import HfFolder
from .hf_tokenizer import tokenizer_metadata
from .writing import file_type, quantize, stored_tensor, write_gguf

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by model_type
_PIECE_VALUES = 1 << 22
_ROPE_DIVISORS = "rope_freqs.weight"


def convert_folder(path: Path, out: Path, fmt: WeightFormat, name: str, progress: Progress = no_progress) -> None:
    folder = HfFolder(path)
    model_type = folder.setting("model_type")
    if model_type not in _ARCHITECTURES:
        raise ModelError(f"the architecture {model_type!r} is not supported: use one of {', '.join(_ARCHITECTURES)}")
    if "quantization_config" in folder.config:
        raise ModelError(f"{path} is already quantized: convert the original weights, or use a GGUF file")
    architecture = _ARCHITECTURES[model_type]
    settings, rope = _hyperparameters(folder), _rope_parameters(folder)
    origins = _gguf_names(folder, architecture, settings["block_count"])
    tensors = [stored_tensor(target, folder.shapes[origin][::-1], fmt) for target, origin in origins.items()]
    head_size = settings["attention.key_length"]
    if rope["rope_type"] == "llama3":
        tensors.append(stored_tensor(_ROPE_DIVISORS, (head_size // 2,), fmt))
    metadata = {
        "general.architecture": architecture,
        "general.name": name,
        "general.file_type": file_type(fmt),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{architecture}.{key}": value for key, value in (settings | _rope_keys(rope)).items()},
    }
    family = load_family(Header(metadata, {tensor.name: tensor for tensor in tensors}))  # refuses before the long part
    metadata |= tokenizer_metadata(folder, family.vocabulary)
    total, done = sum(tensor.nbytes for tensor in tensors), 0

    def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
        nonlocal done
        if tensor.name == _ROPE_DIVISORS:
            yield _llama3_divisors(rope, head_size)
        else:
            is_rotated = architecture == "llama" and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
            for values in _read_in_pieces(folder, origins[tensor.name], head_size):
                yield quantize(_pair_up(values, head_size) if is_rotated else values, tensor.format)
        done += tensor.nbytes
        progress(f"Converting to {fmt.name}", done, total)

    write_gguf(out, metadata, tensors, pieces_of)


def _hyperparameters(folder: HfFolder) -> dict[str, Any]:
    width, heads = folder.setting("hidden_size"), folder.setting("num_attention_heads")
    head_size = folder.setting("head_dim", width // heads)
    if (activation := folder.setting("hidden_act", "silu")) != "silu":
        raise ModelError(f"the activation {activation!r} is not supported: use another model")
    context = folder.setting("max_position_embeddings")
    if folder.config.get("use_sliding_window", True):  # full attention is the same thing, within one window
        context = min(context, folder.setting("sliding_window", context))
    return {
        "block_count": folder.setting("num_hidden_layers"),
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": folder.setting("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": folder.setting("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(folder.setting("rms_norm_eps")),
        "rope.dimension_count": head_size,
    }


def _rope_parameters(folder: HfFolder) -> dict[str, Any]:
    """In the form of transformers 5, whichever version wrote the config."""
    given = folder.config.get("rope_parameters") or folder.config.get("rope_scaling") or {}
    defaults = {
        "rope_theta": folder.setting("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": folder.setting("max_position_embeddings"),
    }
    return defaults | given


def _rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    elif rope["rope_type"] not in ("default", "llama3"):
        raise ModelError(f"the RoPE scaling {rope['rope_type']!r} is not supported: use another model")
    return keys


def _llama3_divisors(rope: dict[str, Any], head_size: int) -> Floats:
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    unchanged = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return (1 / ((1 - unchanged) / rope["factor"] + unchanged)).astype(np.float32)


def _gguf_names(folder: HfFolder, architecture: str, layers: int) -> dict[str, str]:
    """GGUF name -> Hugging Face name"""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, origins = gguf.get_tensor_name_map(kind, layers), {}
    for origin in folder.shapes:
        if not origin.endswith("rotary_emb.inv_freq"):
            target = names.get_name(origin, try_suffixes=(".weight", ".bias"))
            if target is None:
                raise ModelError(f"the tensor {origin!r} has no place in a {architecture} model: use another model")
            origins[target] = origin
    return origins


def _read_in_pieces(folder: HfFolder, name: str, head_size: int) -> Iterator[Floats]:
    """Whole heads at a time."""
    rows, *rest = folder.shapes[name]
    step = max(1, _PIECE_VALUES // (math.prod(rest) * head_size)) * head_size
    for start in range(0, rows, step):
        yield folder.rows(name, start, min(rows, start + step))


def _pair_up(values: Floats, head_size: int) -> Floats:
    """Moves rows i and i + head_size/2 of each head next to each other, as `llama` files have them."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
