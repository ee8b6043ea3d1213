"""Converts a Hugging Face model folder to GGUF."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ...arrays import Floats
from ...graph.tensors import Header, Tensor
from ...models import load_family
from ...progress import Progress, no_progress
from ..gguf.writing import write_gguf
from .encoding import Encoder
from .hf_config import Config, GenerationConfig
from .hf_folder import HfFolder, Shapes
from .hf_keys import model_keys
from .hf_tensors import Recipe, recipes
from .hf_tokenizer import tokenizer_metadata
from .quants import Quant, converted_tensors, quant_keys


def converted_header(config: Config, shapes: Shapes, quant: Quant, name: str) -> Header:
    """What `convert_folder` writes, apart from the tokenizer. Refuses a model that would not run."""
    metadata = {
        "general.architecture": config.architecture,
        "general.name": name,
        **quant_keys(quant),
        **model_keys(config),
    }
    sizes = {target: recipe.shape[::-1] for target, recipe in _recipes(config, shapes).items()}
    header = Header(metadata, converted_tensors(metadata, sizes, quant))
    load_family(header)
    return header


def convert_folder(
    path: Path,
    out: Path,
    quant: Quant,
    name: str,
    progress: Progress = no_progress,
    private: bool = False,
    threads: int | None = None,
) -> None:
    folder = HfFolder(path)
    header, made = converted_header(folder.config, folder.shapes, quant, name), _recipes(folder.config, folder.shapes)
    metadata = {**header.metadata, **tokenizer_metadata(folder, header.tensors["token_embd.weight"].rows)}
    metadata |= folder.settings(GenerationConfig, "generation_config.json").sampling_keys()

    def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
        return encoder.encode(tensor, made[tensor.name].pieces(folder))

    report = partial(progress, f"Converting to {quant.name}")
    with Encoder(threads) as encoder:
        write_gguf(out, metadata, list(header.tensors.values()), pieces_of, report, private)


def _recipes(config: Config, shapes: Shapes) -> dict[str, Recipe]:
    made = recipes(config, shapes)
    if config.rope.rope_type == "llama3":
        made["rope_freqs.weight"] = Recipe((config.head_size // 2,), lambda folder: _llama3_divisors(config))
    return made


def _llama3_divisors(config: Config) -> Iterator[Floats]:
    rope, size = config.rope, config.head_size
    assert rope.rope_theta and rope.original_max_position_embeddings
    wavelengths = 2 * math.pi * rope.rope_theta ** (np.arange(0, size, 2) / size)
    turns = rope.original_max_position_embeddings / wavelengths
    unchanged = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    yield (1 / ((1 - unchanged) / rope.factor + unchanged)).astype(np.float32)
