"""Converts a Hugging Face model folder to GGUF."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.formats import F16, F32
from ...graph.tensors import Header, Tensor
from ...models import load_family
from ...progress import Progress, no_progress
from ..atomic import replacing
from ..gguf.writing import fill_gguf
from ..projectors import PROJECTOR_ARCHITECTURE, projector_path
from .encoding import ChangesFor, Encoder
from .hf_bert import bert_keys, bert_recipes
from .hf_config import BertConfig, Config, GenerationConfig
from .hf_folder import Folder, HfFolder
from .hf_keys import Keys, model_keys
from .hf_tensors import Recipe, recipes
from .hf_tokenizer import check_convertible, tokenizer_metadata
from .hf_vision import has_vision, vision_keys, vision_recipes
from .hf_wordpiece import wordpiece_metadata
from .quants import Quant, converted_tensors, quant_keys


class _SmallTensors:
    """A `TensorSource` for those of a conversion that stay F32, such as norms."""

    def __init__(self, folder: HfFolder) -> None:
        self._folder, self._recipes = folder, _recipes(folder)

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        values = np.concatenate(list(self._recipes[tensor.name].pieces(self._folder)), dtype=np.float32)
        yield 0, values.view(np.uint8).reshape(tensor.rows, -1)


def own_default_quant(folder: Folder) -> str | None:
    """Encoders are small, and their vectors are compared with those that other programs have stored."""
    return F16.name if isinstance(folder.config, BertConfig) else None


def converted_header(folder: Folder, quant: Quant, name: str) -> Header:
    """What `convert_folder` writes, apart from the tokenizer. Refuses a model that would not run."""
    config = folder.config
    if isinstance(config, BertConfig):
        architecture, keys = "bert", bert_keys(config, folder)
    else:
        architecture, keys = config.architecture, model_keys(config)
    header = _header(architecture, name, keys, _recipes(folder), quant)
    load_family(header)
    return header


def converted_projector_header(folder: Folder, quant: Quant, name: str) -> Header | None:
    """Of the mmproj file that goes with a model of that quant."""
    if not has_vision(folder):
        return None
    keys = {"general.type": "mmproj", **vision_keys(folder)}
    return _header(PROJECTOR_ARCHITECTURE, name, keys, vision_recipes(folder), F32 if quant == F32 else F16)


def checked_header(folder: Folder, quant: Quant, name: str) -> Header:
    """As `converted_header`, and also refuses a tokenizer or an encoder that cannot be converted."""
    header = converted_header(folder, quant, name)
    converted_projector_header(folder, quant, name)
    if isinstance(folder.config, BertConfig):
        wordpiece_metadata(folder, folder.config.vocab_size)
    else:
        check_convertible(folder)
    return header


def convert_folder(
    folder: HfFolder,
    out: Path,
    quant: Quant,
    name: str,
    progress: Progress = no_progress,
    private: bool = False,
    threads: int | None = None,
    changes_for: ChangesFor | None = None,
) -> list[Path]:
    """Gives the files written: the model, then any mmproj. Even after a kill, no model lies beside another's mmproj."""
    header, projector = converted_header(folder, quant, name), converted_projector_header(folder, quant, name)
    keys = _text_metadata(folder, header.tensors["token_embd.weight"].rows)
    replaces = os.path.lexists(out)
    merge = changes_for and changes_for(header, _SmallTensors(folder))

    def write(path: Path, header: Header, more: Keys, made: Mapping[str, Recipe], what: str) -> None:
        def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
            pieces = made[tensor.name].pieces(folder)
            is_changed = merge and merge.changes(tensor.name)
            return encoder.encode(tensor, merge.merged(tensor, F32, pieces) if merge and is_changed else pieces)

        scratch = files.enter_context(replacing(path, private))
        fill_gguf(scratch, {**header.metadata, **more}, [*header.tensors.values()], pieces_of, partial(progress, what))

    with Encoder(threads) as encoder, ExitStack() as files:  # renamed in the reverse order, so the model comes last
        write(out, header, keys | (merge.metadata if merge else {}), _recipes(folder), f"Converting to {quant.name}")
        if not projector:
            return [out]
        write(projector_path(out), projector, {}, vision_recipes(folder), "Converting the vision encoder")
        if replaces:
            out.unlink(missing_ok=True)
        return [out, projector_path(out)]


def _header(architecture: str, name: str, keys: Keys, made: Mapping[str, Recipe], quant: Quant) -> Header:
    metadata = {"general.architecture": architecture, "general.name": name, **quant_keys(quant), **keys}
    sizes = {target: recipe.shape[::-1] for target, recipe in made.items()}
    return Header(metadata, converted_tensors(metadata, sizes, quant))


def _text_metadata(folder: Folder, size: int) -> dict[str, Any]:
    if isinstance(folder.config, BertConfig):
        return wordpiece_metadata(folder, size)
    return (
        tokenizer_metadata(folder, size) | folder.settings(GenerationConfig, "generation_config.json").sampling_keys()
    )


def _recipes(folder: Folder) -> dict[str, Recipe]:
    config = folder.config
    if isinstance(config, BertConfig):
        return bert_recipes(config, folder)
    made = recipes(config, folder.shapes)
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
