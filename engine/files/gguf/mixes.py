"""The K-quant mixes: which matrices get more bits than the rest. The choices are llama-quantize's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import gguf

from ...graph.formats import Q2_K, Q3_K, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0, WeightFormat

Rule = Callable[[int, int], WeightFormat]  # of a layer, and the number of layers


class Role(Enum):
    OUTPUT = auto()
    KEYS = auto()
    VALUES = auto()  # alone, or fused with the keys
    ATTENTION_OUTPUT = auto()
    DOWN = auto()  # of a feed-forward block, its experts or its shared expert
    OTHER = auto()


_ROLES = {
    "attn_k": Role.KEYS,
    **dict.fromkeys(("attn_v", "attn_qkv", "attn_kv_b"), Role.VALUES),
    "attn_output": Role.ATTENTION_OUTPUT,
    **dict.fromkeys(("ffn_down", "ffn_down_exps", "ffn_down_shexp"), Role.DOWN),
}


_FALLBACKS = {Q2_K: Q4_0, Q3_K: Q4_0, Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}


def fitting(fmt: WeightFormat, shape: tuple[int, ...]) -> WeightFormat:
    """For rows that do not divide into a K-quant's blocks, a format with blocks of 32 that is no less precise."""
    return _FALLBACKS.get(fmt, fmt) if shape[0] % fmt.block_values else fmt


def role_and_layer(tensor_name: str) -> tuple[Role, int]:
    if found := re.fullmatch(r"blk\.([0-9]{1,9})\.(\w+)\.weight", tensor_name):
        return _ROLES.get(found[2], Role.OTHER), int(found[1])
    return Role.OUTPUT if tensor_name == "output.weight" else Role.OTHER, 0


@dataclass(frozen=True)
class Mix:
    """The output matrix is Q6_K, and whatever has no rule is `base`."""

    name: str
    base: WeightFormat
    values: Rule | None = None
    down: Rule | None = None
    attention_output: WeightFormat | None = None

    @property
    def file_type(self) -> int:
        return int(gguf.LlamaFileType[f"MOSTLY_{self.name}"])

    def format_of(self, tensor_name: str, layers: int) -> WeightFormat:
        return self.format_at(*role_and_layer(tensor_name), layers)

    def format_at(self, role: Role, layer: int, layers: int) -> WeightFormat:
        if rule := {Role.VALUES: self.values, Role.DOWN: self.down}.get(role):
            return rule(layer, layers)
        return {Role.OUTPUT: Q6_K, Role.ATTENTION_OUTPUT: self.attention_output}.get(role) or self.base


def _always(fmt: WeightFormat) -> Rule:
    return lambda layer, layers: fmt


def _first(count: Callable[[int], int], rest: WeightFormat) -> Rule:
    """Q5_K in the first `count(layers)` layers."""
    return lambda layer, layers: Q5_K if layer < count(layers) else rest


def _favoured(rest: WeightFormat) -> Rule:
    """Q6_K in the first and last eighth of the layers, and in every third one between."""

    def rule(layer: int, layers: int) -> WeightFormat:
        eighth = layers // 8
        return Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else rest

    return rule


MIXES = {
    mix.name: mix
    for mix in (
        Mix("Q2_K", Q2_K, _always(Q3_K), _always(Q3_K), Q3_K),
        Mix("Q3_K_S", Q3_K),
        Mix("Q3_K_M", Q3_K, _first(lambda layers: 2, Q4_K), _first(lambda layers: layers // 16, Q4_K), Q4_K),
        Mix("Q4_K_S", Q4_K, _first(lambda layers: 4, Q4_K), _first(lambda layers: layers // 8, Q4_K)),
        Mix("Q4_K_M", Q4_K, _favoured(Q4_K), _favoured(Q4_K)),
        Mix("Q5_K_S", Q5_K),
        Mix("Q5_K_M", Q5_K, _favoured(Q5_K), _favoured(Q5_K)),
        Mix("Q6_K", Q6_K),
    )
}
