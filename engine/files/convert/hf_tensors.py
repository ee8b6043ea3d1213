"""How each tensor of a GGUF file is made from those of a Hugging Face model, a bounded piece at a time."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import cast

import gguf
import numpy as np

from ...arrays import Floats
from ...errors import ModelError
from ..gguf.writing import PIECE_VALUES
from .hf_config import ARCHITECTURES, Config, Ternary
from .hf_folder import HfFolder, Shapes

_NOT_TEXT = re.compile(
    r"(model\.)?(vision_tower|vision_model|multi_modal_projector|connector|visual|mtp)\."
    r"|.*(rotary_emb\.inv_freq|weight_scale)$"
)
_EXPERT = re.compile(r"(?<=\.experts\.)(\d{1,9})\.")
# To spellings that the gguf package knows.
_RESPELLINGS = {
    "model.language_model.": "model.",
    "language_model.": "",
    "model.text_model.": "model.",
    ".dt_bias": ".dt_proj.bias",
    "experts.down_proj.weight": "experts.down_proj",
    "experts.down_proj": "experts.down_proj.weight",
    ".attn_sub_norm": ".inner_attn_ln",
    ".ffn_sub_norm": ".ffn_layernorm",
}

Listing = dict[str, tuple[str, tuple[int, ...]]]  # GGUF name -> Hugging Face name and shape


@dataclass(frozen=True)
class Recipe:
    shape: tuple[int, ...]  # in NumPy order
    pieces: Callable[[HfFolder], Iterator[Floats]]  # whole rows, in order

    def then(self, change: Callable[[Floats], Floats]) -> "Recipe":
        return Recipe(self.shape, lambda folder: map(change, self.pieces(folder)))


def gguf_namer(config: Config, holder: str = "the model") -> Callable[[str], str]:
    architecture = ARCHITECTURES[config.model_type]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)

    def target(origin: str) -> str:
        name = _EXPERT.sub("", origin)
        for theirs, known in _RESPELLINGS.items():
            name = name.replace(theirs, known)
        found = "output.weight" if name == "lm_head.weight" else names.get_name(name, (".weight", ".bias"))
        if found is None:
            raise ModelError(
                f"{holder} has {origin!r}, which has no place in a {architecture} model of "
                f"{config.num_hidden_layers} layers: use another model"
            )
        return found

    return target


def in_gguf_order(config: Config, name: str, origin: str, matrix: Floats) -> Floats:
    """Reorders a matrix as conversion does the named weight."""
    held = SimpleNamespace(rows=lambda origin, start, stop: matrix[start:stop])
    try:
        return np.concatenate(list(_adapted(config, name, origin, matrix.shape).pieces(cast(HfFolder, held))))
    except ValueError:
        raise ModelError(f"{origin} does not divide into this model's heads: it is for another model") from None


def check_depth(layers: int, shapes: Shapes) -> None:
    if layers > len(shapes):
        raise ModelError(f"config.json has {layers} layers, but there are {len(shapes)} tensors: download both again")


def affine(target: str, origin: str, *shape: int) -> Listing:
    """A weight of this shape, and its bias."""
    return {f"{target}.weight": (f"{origin}.weight", shape), f"{target}.bias": (f"{origin}.bias", shape[:1])}


def listed_recipes(listing: Listing, shapes: Shapes, names: dict[str, str]) -> dict[str, Recipe]:
    """Copies tensors as they are. `names` gives the folder's own name for each, and all of them must be listed."""
    for origin, shape in listing.values():
        if origin not in names:
            raise ModelError(f"the model has no tensor {origin!r}: download it again")
        if (found := shapes[names[origin]]) != shape:
            raise ModelError(
                f"the tensor {origin!r} has the shape {list(found)}, but config.json implies {list(shape)}: "
                "download both again"
            )
    if unknown := sorted(names.keys() - {origin for origin, _ in listing.values()}):
        raise ModelError(f"the model has {unknown[0]!r}, which has no place in its architecture: use another model")
    return {target: _rows(names[origin], shape) for target, (origin, shape) in listing.items()}


def recipes(config: Config, shapes: Shapes) -> dict[str, Recipe]:
    """By GGUF name."""
    check_depth(config.num_hidden_layers, shapes)
    target = gguf_namer(config)
    made: dict[str, Recipe] = {}
    experts: dict[str, dict[int, str]] = {}
    for origin in sorted(name for name in shapes if not _NOT_TEXT.match(name)):
        if not (shapes[origin] and all(shapes[origin])):
            raise ModelError(f"the tensor {origin!r} has no rows: use another model")
        if number := _EXPERT.search(origin):
            experts.setdefault(target(origin), {})[int(number[1])] = origin
        elif origin.endswith("experts.gate_up_proj"):
            for half, part in enumerate(("gate", "up")):
                made[target(origin.replace("gate_up_proj", f"{part}_proj.weight"))] = _half(
                    origin, shapes[origin], half
                )
        else:
            made[target(origin)] = _adapted(config, target(origin), origin, shapes[origin])
    return made | {name: _stacked(origins, shapes) for name, origins in experts.items()}


def _adapted(config: Config, name: str, origin: str, shape: tuple[int, ...]) -> Recipe:
    role, architecture = re.sub(r"^blk\.\d+\.", "", name).split(".")[0], config.architecture
    recipe = _rows(origin, shape, config.head_size)
    if config.quantization_config and name.startswith("blk.") and len(shape) == 2:
        return _ternary(config.quantization_config, origin, shape)
    if architecture == "llama" and role in ("attn_q", "attn_k"):
        return recipe.then(partial(_pair_up, head_size=config.head_size))
    if role.endswith("norm") and role != "ssm_norm" and architecture in ("gemma3", "qwen35", "qwen35moe"):
        return recipe.then(lambda values: values + 1)
    if role == "ffn_gate_inp_shexp":
        return replace(recipe, shape=(math.prod(shape),))
    if ".linear_attn." in origin and role != "ssm_norm":
        return _delta_net(config, role, origin, shape)
    return recipe


def _rows(origin: str, shape: tuple[int, ...], together: int = 1, runs: list[range] | None = None) -> Recipe:
    step = max(1, PIECE_VALUES // (math.prod(shape[1:]) * together)) * together

    def pieces(folder: HfFolder) -> Iterator[Floats]:
        for run in runs or [range(shape[0])]:
            yield from (folder.rows(origin, start, min(run.stop, start + step)) for start in run[::step])

    return Recipe(shape, pieces)


def _stacked(origins: dict[int, str], shapes: Shapes) -> Recipe:
    shape = shapes[origins[min(origins)]]
    if max(origins) >= len(origins) or any(shapes[origin] != shape for origin in origins.values()):
        raise ModelError(f"the experts beside {origins[min(origins)]!r} are incomplete or unlike: download them again")
    parts = [_rows(origins[number], shape) for number in sorted(origins)]
    return Recipe((len(parts), *shape), lambda folder: (piece for part in parts for piece in part.pieces(folder)))


def _half(origin: str, shape: tuple[int, ...], half: int) -> Recipe:
    """Of [experts, gate rows then up rows, width]."""
    if len(shape) != 3 or shape[1] % 2:
        raise ModelError(f"the tensor {origin!r} has the shape {list(shape)}: download it again")
    recipe = _rows(origin, shape).then(lambda values: np.ascontiguousarray(np.split(values, 2, axis=1)[half]))
    return replace(recipe, shape=(shape[0], shape[1] // 2, shape[2]))


def _pair_up(values: Floats, head_size: int) -> Floats:
    """Moves rows i and i + head_size/2 of each head next to each other, as `llama` files have them."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _delta_net(config: Config, role: str, origin: str, shape: tuple[int, ...]) -> Recipe:
    """Value heads that share a key head are neighbours in transformers, and a stride of key heads apart in GGUF."""
    count, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    size = 1 if role in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_key_head_dim
    start = shape[-1 if role == "ssm_out" else 0] - count * size  # queries and keys may come first
    if start < 0 or count % key_heads:
        raise ModelError(f"the tensor {origin!r} does not match the heads in config.json: download both again")
    order = np.arange(count).reshape(key_heads, -1).T.ravel().tolist()
    if role == "ssm_out":
        return _rows(origin, shape).then(lambda rows: rows.reshape(len(rows), count, -1)[:, order].reshape(rows.shape))
    recipe = _rows(
        origin, shape, runs=[range(start), *(range(start + size * i, start + size * (i + 1)) for i in order)]
    )
    if role == "ssm_conv1d":
        return replace(recipe, shape=(shape[0], math.prod(shape[1:])))
    return recipe.then(lambda values: -np.exp(values)) if role == "ssm_a" else recipe


def _ternary(stored: Ternary, origin: str, shape: tuple[int, ...]) -> Recipe:
    """The weights that the model really multiplies by: -scale, 0 and scale. One matrix at a time is small enough."""

    def trained(folder: HfFolder) -> Iterator[Floats]:
        values = folder.rows(origin, 0, shape[0])
        scale = np.float32(max(np.abs(values).mean(dtype=np.float64), 1e-5))
        yield np.clip(np.round(values / scale), -1, 1) * scale

    def packed(folder: HfFolder) -> Iterator[Floats]:
        if folder.shapes.get(f"{origin}_scale") != (1,):
            raise ModelError(f"the tensor {origin!r} has no scale: download the model again")
        codes, scale = folder.rows(origin, 0, shape[0]).astype(np.uint8), folder.rows(f"{origin}_scale", 0, 1)
        for quarter in range(4):  # of the rows, in two bits of each byte
            signs = (codes >> 2 * quarter & 3).astype(np.float32) - 1
            yield signs * scale if stored.linear_class == "autobitlinear" else signs / scale

    return Recipe(shape, trained) if stored.quantization_mode == "online" else Recipe((4 * shape[0], shape[1]), packed)
