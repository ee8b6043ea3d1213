"""The quants that a model can be converted to, and the format that each gives to each tensor."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import gguf
import numpy as np

from ...errors import ModelError
from ...graph.formats import FORMATS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, WeightFormat
from ...graph.tensors import Tensor
from ..gguf.mixes import MIXES, Mix, Role, fitting, role_and_layer
from ..gguf.writing import file_type, quantize, stored_tensor

Quant = WeightFormat | Mix
Sizes = Mapping[str, tuple[int, ...]]  # by tensor name, in GGUF order

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


@cache
def writable_quants() -> dict[str, Quant]:
    """The formats that we can run and the gguf package can encode, which only trying tells, then the mixes."""
    quants: dict[str, Quant] = {}
    for name, fmt in FORMATS.items():
        with suppress(NotImplementedError, ValueError):  # the latter for a type that it has no number for
            quantize(np.ones((1, fmt.block_values), np.float32), fmt)
            quants[name] = fmt
    return quants | MIXES | {name.removesuffix("_M"): mix for name, mix in MIXES.items()}


def writable_quant(name: str) -> Quant:
    if name.upper() not in writable_quants():
        raise ModelError(f"cannot convert to {name!r}: use one of {', '.join(writable_quants())}")
    return writable_quants()[name.upper()]


def quant_keys(quant: Quant) -> dict[str, int]:
    kind = quant.file_type if isinstance(quant, Mix) else file_type(quant)
    return {"general.file_type": kind, "general.quantization_version": gguf.GGML_QUANT_VERSION}


def converted_tensors(metadata: Mapping[str, Any], sizes: Sizes, quant: Quant) -> dict[str, Tensor]:
    if isinstance(quant, Mix):
        formats = _mixed_formats(metadata, sizes, quant)
    else:
        formats = dict.fromkeys(sizes, quant)
        if quant.name.startswith("TQ"):  # even in a ternary model, these two are not ternary
            formats |= {_EMBEDDING: Q8_0, _OUTPUT: Q8_0}
    return {name: stored_tensor(name, shape, fitting(formats[name], shape)) for name, shape in sizes.items()}


def _mixed_formats(metadata: Mapping[str, Any], sizes: Sizes, mix: Mix) -> dict[str, WeightFormat]:
    """The mix's rule, with llama-quantize's exceptions for models in which some matrices are a small share."""
    architecture = metadata["general.architecture"]

    def number(key: str, default: int) -> int:
        value = metadata.get(f"{architecture}.{key}")
        return value if type(value) is int and value > 0 else default

    layers, heads = number("block_count", 1), number("attention.head_count", 1)
    sharing = heads // number("attention.head_count_kv", heads)  # query heads to a value head
    is_70b = layers == 80 and (architecture == "qwen2" or (architecture == "llama" and sharing > 1))
    has_eight_experts = number("expert_count", 0) == 8

    places = {name: role_and_layer(name) for name in sizes}
    # Values are counted among the layers that have any.
    attending = sorted(layer for role, layer in places.values() if role is Role.VALUES)
    ranks = {layer: rank for rank, layer in enumerate(attending)}

    def format_of(role: Role, layer: int) -> WeightFormat:
        if has_eight_experts and role in (Role.KEYS, Role.VALUES):
            return Q8_0
        if has_eight_experts and role is Role.ATTENTION_OUTPUT and mix.base != Q6_K:
            return Q5_K
        if role is not Role.VALUES:
            return mix.format_at(role, layer, layers)
        fmt = Q4_K if mix.base == Q2_K and sharing >= 4 else mix.format_at(role, ranks[layer], len(ranks))
        return Q5_K if is_70b and fmt in (Q3_K, Q4_K) else fmt

    if _OUTPUT not in sizes:
        places[_EMBEDDING] = Role.OUTPUT, 0
    return {name: format_of(*place) for name, place in places.items()}
