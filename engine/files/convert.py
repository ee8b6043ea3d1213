"""Converts a Hugging Face model folder to GGUF."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..errors import ModelError
from ..formats import WeightFormat
from ..models import load_family
from ..progress import Progress, no_progress
from ..tensors import Floats, Header, Tensor
from .hf_config import ARCHITECTURES, Config, Rope
from .hf_folder import HfFolder, Shapes
from .hf_tokenizer import tokenizer_metadata
from .writing import PIECE_VALUES, converted_tensor, format_keys, quantize, write_gguf

_ROPE_DIVISORS = "rope_freqs.weight"


def converted_header(config: Config, shapes: Shapes, fmt: WeightFormat, name: str) -> Header:
    """What `convert_folder` writes, apart from the tokenizer. Refuses a model that would not run."""
    architecture, settings = ARCHITECTURES[config.model_type], _hyperparameters(config)
    origins = _gguf_names(config, shapes)
    tensors = [converted_tensor(target, shapes[origin][::-1], fmt) for target, origin in origins.items()]
    if _rope(config).rope_type == "llama3":
        tensors.append(converted_tensor(_ROPE_DIVISORS, (_head_size(config) // 2,), fmt))
    metadata = {
        "general.architecture": architecture,
        "general.name": name,
        **format_keys(fmt),
        **{f"{architecture}.{key}": value for key, value in (settings | _rope_keys(config)).items()},
    }
    header = Header(metadata, {tensor.name: tensor for tensor in tensors})
    load_family(header)
    return header


def convert_folder(path: Path, out: Path, fmt: WeightFormat, name: str, progress: Progress = no_progress) -> None:
    folder = HfFolder(path)
    config, head_size = folder.config, _head_size(folder.config)
    header, origins = converted_header(config, folder.shapes, fmt, name), _gguf_names(config, folder.shapes)
    metadata = {**header.metadata, **tokenizer_metadata(folder, header.tensors["token_embd.weight"].rows)}
    pairs_up = ARCHITECTURES[config.model_type] == "llama"

    def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
        if tensor.name == _ROPE_DIVISORS:
            yield _llama3_divisors(config)
        else:
            is_rotated = pairs_up and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
            for values in _read_in_pieces(folder, origins[tensor.name], head_size):
                yield quantize(_pair_up(values, head_size) if is_rotated else values, tensor.format)

    write_gguf(out, metadata, list(header.tensors.values()), pieces_of, partial(progress, f"Converting to {fmt.name}"))


def _head_size(config: Config) -> int:
    return config.head_dim or config.hidden_size // config.num_attention_heads


def _hyperparameters(config: Config) -> dict[str, Any]:
    if config.hidden_act != "silu":
        raise ModelError(f"the activation {config.hidden_act!r} is not supported: use another model")
    context = config.max_position_embeddings
    if config.use_sliding_window:  # full attention is the same thing, within one window
        context = min(context, config.sliding_window or context)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": _head_size(config),
    }


def _rope(config: Config) -> Rope:
    return config.rope_parameters or config.rope_scaling or Rope.model_validate({})


def _rope_base(config: Config) -> float:
    return _rope(config).rope_theta or config.rope_theta


def _original_context(config: Config) -> int:
    return _rope(config).original_max_position_embeddings or config.max_position_embeddings


def _rope_keys(config: Config) -> dict[str, Any]:
    rope = _rope(config)
    keys: dict[str, Any] = {"rope.freq_base": _rope_base(config)}
    if rope.rope_type in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope.rope_type, rope.factor
        keys["rope.scaling.original_context_length"] = _original_context(config)
    elif rope.rope_type not in ("default", "llama3"):
        raise ModelError(f"the RoPE scaling {rope.rope_type!r} is not supported: use another model")
    return keys


def _llama3_divisors(config: Config) -> Floats:
    rope, head_size = _rope(config), _head_size(config)
    wavelengths = 2 * math.pi * _rope_base(config) ** (np.arange(0, head_size, 2) / head_size)
    turns = _original_context(config) / wavelengths
    unchanged = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return (1 / ((1 - unchanged) / rope.factor + unchanged)).astype(np.float32)


def _gguf_names(config: Config, shapes: Shapes) -> dict[str, str]:
    """GGUF name -> Hugging Face name"""
    architecture, layers = ARCHITECTURES[config.model_type], config.num_hidden_layers
    if layers > len(shapes):
        raise ModelError(f"config.json has {layers} layers, but there are {len(shapes)} tensors: download both again")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, origins = gguf.get_tensor_name_map(kind, layers), {}
    for origin in sorted(shapes):
        if not origin.endswith("rotary_emb.inv_freq"):
            target = names.get_name(origin, try_suffixes=(".weight", ".bias"))
            if target is None or not shapes[origin]:
                raise ModelError(f"the tensor {origin!r} has no place in a {architecture} model: use another model")
            origins[target] = origin
    return origins


def _read_in_pieces(folder: HfFolder, name: str, head_size: int) -> Iterator[Floats]:
    """Whole heads at a time."""
    rows, *rest = folder.shapes[name]
    step = max(1, PIECE_VALUES // (math.prod(rest) * head_size)) * head_size
    for start in range(0, rows, step):
        yield folder.rows(name, start, min(rows, start + step))


def _pair_up(values: Floats, head_size: int) -> Floats:
    """Moves rows i and i + head_size/2 of each head next to each other, as `llama` files have them."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
