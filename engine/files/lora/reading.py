"""Reads LoRA adapters: llama.cpp's GGUF files, and PEFT's folders."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from pydantic import BaseModel
from safetensors import safe_open

from ...arrays import Floats
from ...errors import ModelError
from ...graph.tensors import TensorSource, read_floats
from ...models import Family
from ..convert.hf_config import Positive, parse_json
from ..convert.hf_folder import read_safetensors
from ..convert.hf_tensors import gguf_namer, in_gguf_order
from ..gguf.file import GgufFile
from .base_model import check_base
from .peft_layout import CONFIG_FILE, PREFIX, WEIGHTS_FILE, config_of

EMBEDDING = "token_embd.weight"
MERGED_KEY = "layerline.merged_adapters"  # of a model: their digests
_PEFT_ENDINGS = {".lora_A.weight": 0, ".lora_B.weight": 1, ".lora_embedding_A": 0, ".lora_embedding_B": 1}


class Change(NamedTuple):
    """b @ a is added to a weight. For the embedding, a has a column per token."""

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank], with the adapter's own scale


class _PeftConfig(BaseModel):
    """Any other value of the fixed keys would need more than adding b @ a."""

    peft_type: Literal["LORA"]
    lora_alpha: Positive
    use_rslora: bool = False
    use_dora: Literal[False] = False
    fan_in_fan_out: Literal[False] = False
    alora_invocation_tokens: None = None
    layer_replication: None = None
    alpha_pattern: dict[re.Pattern[str], Positive] = {}
    # PiSSA, OLoRA, CorDA and LoftQ change the model's own weights too.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True


def read_adapter(path: Path, family: Family, weights: TensorSource | None) -> dict[str, Change]:
    """By the name of the weight that each changes. With the model's `weights`, it must be the adapter's own model."""
    changes = dict((_peft_changes if path.is_dir() else _gguf_changes)(path, family, weights))
    if not changes:
        raise ModelError(f"{path} changes no weights: give a LoRA adapter")
    if adapter_digest(changes) in family.header.value(MERGED_KEY, str, "").split():
        raise ModelError(f"{path} has been merged into this model already: leave it out")
    return changes


def adapter_digest(changes: dict[str, Change]) -> str:
    digest = xxhash.xxh3_64()
    for matrix in (matrix for name in sorted(changes) for matrix in changes[name]):
        digest.update(matrix.astype(np.float32).tobytes())
    return digest.hexdigest()


def _pairs(path: Path, halves: dict[tuple[str, int], Floats]) -> Iterator[tuple[str, Floats, Floats]]:
    for name in dict.fromkeys(name for name, _ in halves):
        a, b = halves.get((name, 0)), halves.get((name, 1))
        if a is None or b is None or (a.ndim, b.ndim) != (2, 2) or len(a) != b.shape[1] or not (a.size and b.size):
            raise ModelError(f"in {path}, {name} has no two matrices of one rank: use another adapter")
        yield name, a, b


def _gguf_changes(path: Path, family: Family, weights: TensorSource | None) -> Iterator[tuple[str, Change]]:
    file = GgufFile(path)
    header = file.header
    if (header.value("general.type", str, ""), header.value("adapter.type", str, "")) != ("adapter", "lora"):
        raise ModelError(f"{path} is not a LoRA adapter: give a GGUF adapter, or a PEFT folder")
    check_base(path, header.metadata, family, weights)
    if (architecture := header.value("general.architecture", str)) != family.architecture:
        raise ModelError(f"{path} is for a {architecture} model, and this is {family.architecture}: use its own model")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise ModelError(f"{path} is an activated LoRA, which is not supported: use another adapter")
    halves = {}
    for name, tensor in header.tensors.items():
        if not name.endswith((".lora_a", ".lora_b")):
            raise ModelError(f"{path} replaces {name}, which is more than LoRA: merge it into the model")
        values = read_floats(file, tensor).reshape(tensor.shape[::-1])
        halves[name[: -len(".lora_a")], int(name[-1] == "b")] = values.T if name == f"{EMBEDDING}.lora_a" else values
    alpha = header.value("adapter.lora.alpha", float, 0.0)
    for name, a, b in _pairs(path, halves):
        yield name, Change(a, b * (alpha / len(a) if alpha else 1))


def _peft_changes(folder: Path, family: Family, weights: TensorSource | None) -> Iterator[tuple[str, Change]]:
    try:
        settings = parse_json(_PeftConfig, (folder / CONFIG_FILE).read_bytes(), str(folder / CONFIG_FILE))
    except OSError as error:
        raise ModelError(f"cannot read {folder / CONFIG_FILE} ({error.strerror}): give a PEFT folder") from None
    halves = {}
    for key, values in read_safetensors(folder / WEIGHTS_FILE).items():
        ending = next(filter(key.endswith, _PEFT_ENDINGS), None)
        if ending:
            halves[key.removeprefix(PREFIX).removesuffix(ending), _PEFT_ENDINGS[ending]] = values
        elif ".base_layer." not in key:  # PEFT saves a copy of an adapted embedding
            raise ModelError(f"{folder} replaces {key}, which is more than LoRA: merge it into the model")
    with safe_open(folder / WEIGHTS_FILE, "numpy") as file:
        check_base(folder, file.metadata() or {}, family, weights)
    config = config_of(family)
    gguf_name = gguf_namer(config, str(folder))
    for module, a, b in _pairs(folder, halves):
        name = gguf_name(origin := f"{module}.weight")
        alphas = (
            alpha for key, alpha in settings.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", module)
        )
        scale = next(alphas, settings.lora_alpha) / (len(a) ** 0.5 if settings.use_rslora else len(a))
        if ".ssm_out." in name:  # conversion reorders its inputs, and the outputs of the rest
            yield name, Change(in_gguf_order(config, name, origin, a), b * scale)
        else:
            yield name, Change(a, in_gguf_order(config, name, origin, b) * np.float32(scale))
