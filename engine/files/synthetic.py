"""Random-weight GGUF files of real shapes, for benchmarks and tests. Weight values barely affect speed."""

import mmap
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..formats import FORMATS, I2_S, Q4_K, Q5_K, Q6_K, WeightFormat
from ..tensors import Tensor
from ..text.vocabulary import KEY, Kind, byte_alphabet
from .random_blocks import random_blocks, trailer
from .writing import file_type, stored_tensor, write_gguf

_POOL_BLOCKS, _POOL_LARGE_BLOCKS = 65521, 8191  # primes, so that the rows of a matrix differ although the pool repeats
_CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shapes:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    vocabulary: int
    context: int = 32768
    rope_base: float = 1e6


REAL_SHAPES = {
    "smollm2-360m": Shapes("llama", 32, 960, 15, 5, 64, 2560, 49152, 8192, 1e5),
    "tinyllama": Shapes("llama", 22, 2048, 32, 4, 64, 5632, 32000, 2048, 1e4),
    "llama-8b": Shapes("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, 5e5),
    "llama-70b": Shapes("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, 5e5),
    "qwen3-0.6b": Shapes("qwen3", 28, 1024, 16, 8, 128, 3072, 151936),
    "qwen3-8b": Shapes("qwen3", 36, 4096, 32, 8, 128, 12288, 151936),
}


@dataclass(frozen=True)
class Mix:
    """llama-quantize's choice for a "medium" file: Q6_K where errors cost most, and `base` elsewhere."""

    name: str
    base: WeightFormat

    @property
    def file_type(self) -> int:
        return int(gguf.LlamaFileType[f"MOSTLY_{self.name}"])

    def format_of(self, tensor_name: str, layers: int) -> WeightFormat:
        match tensor_name.split("."):
            case ["output", _]:
                return Q6_K
            case ["blk", index, "attn_v" | "ffn_down", _]:
                layer, eighth = int(index), layers // 8
                if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2:
                    return Q6_K
        return self.base


_MIXES = Mix("Q4_K_M", Q4_K), Mix("Q5_K_M", Q5_K)
QUANTS = {quant.name: quant for quant in (*FORMATS.values(), I2_S, *_MIXES)}


def write_synthetic(path: Path, shapes: Shapes, quant: WeightFormat | Mix) -> None:
    tensors = {
        name: stored_tensor(name, shape, quant.format_of(name, shapes.layers) if isinstance(quant, Mix) else quant)
        for name, shape in _tensor_shapes(shapes)
    }
    # The gguf package has no I2_S. Such tensors are written under a number that it knows, which is then corrected.
    unknown = [tensor for tensor in tensors.values() if tensor.format == I2_S]
    stand_in = replace(I2_S, type_id=gguf.GGMLQuantizationType.I8)
    listed = [replace(tensor, format=stand_in) if tensor in unknown else tensor for tensor in tensors.values()]
    write_gguf(path, _metadata(shapes, quant), listed, lambda tensor: _random_pieces(tensors[tensor.name]))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for tensor in unknown:
            entry = tensor.name.encode() + struct.pack("<I2Q", 2, *tensor.shape)
            struct.pack_into("<I", data, data.find(entry) + len(entry), I2_S.type_id)


def _tensor_shapes(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, queries, keys = shapes.width, shapes.heads * shapes.head_size, shapes.kv_heads * shapes.head_size
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, queries),
        "attn_k": (width, keys),
        "attn_v": (width, keys),
        "attn_output": (queries, width),
        "ffn_norm": (width,),
        "ffn_gate": (width, shapes.ffn_width),
        "ffn_up": (width, shapes.ffn_width),
        "ffn_down": (shapes.ffn_width, width),
    }
    if shapes.architecture == "qwen3":
        layer |= {"attn_q_norm": (shapes.head_size,), "attn_k_norm": (shapes.head_size,)}
    yield "token_embd.weight", (width, shapes.vocabulary)
    for index in range(shapes.layers):
        yield from ((f"blk.{index}.{name}.weight", shape) for name, shape in layer.items())
    yield "output_norm.weight", (width,)
    yield "output.weight", (width, shapes.vocabulary)


def _metadata(shapes: Shapes, quant: WeightFormat | Mix) -> dict[str, Any]:
    keys = {
        "block_count": shapes.layers,
        "context_length": shapes.context,
        "embedding_length": shapes.width,
        "feed_forward_length": shapes.ffn_width,
        "attention.head_count": shapes.heads,
        "attention.head_count_kv": shapes.kv_heads,
        "attention.key_length": shapes.head_size,
        "attention.value_length": shapes.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": shapes.rope_base,
        "rope.dimension_count": shapes.head_size,
    }
    # Every byte is a token, one merge keeps llama.cpp content, and numbered words fill the rest.
    letters = byte_alphabet()
    words = [f"{letters[32]}w{number}" for number in range(shapes.vocabulary - 257 - len(_CONTROL_TOKENS))]
    plain = [*letters, letters[32] + "w", *words]
    return {
        "general.architecture": shapes.architecture,
        "general.file_type": quant.file_type if isinstance(quant, Mix) else file_type(quant),
        **{f"{shapes.architecture}.{key}": value for key, value in keys.items()},
        KEY + "model": "gpt2",
        KEY + "pre": "gpt-2",
        KEY + "tokens": plain + _CONTROL_TOKENS,
        KEY + "token_type": [int(Kind.NORMAL)] * len(plain) + [int(Kind.CONTROL)] * len(_CONTROL_TOKENS),
        KEY + "merges": [f"{letters[32]} w"],
        KEY + "bos_token_id": len(plain),
        KEY + "eos_token_id": len(plain) + 1,
        "tokenizer.chat_template": _TEMPLATE,
    }


def _random_pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    if len(tensor.shape) == 1:
        yield random.uniform(0.7, 1.3, tensor.columns).astype(np.float32)
        return
    pool = _block_pool(tensor.format, tensor.shape[0])
    left = tensor.nbytes - tensor.format.trailer_bytes
    while left:
        piece = pool[random.integers(len(pool) // 2) :].reshape(-1)[:left]
        left -= len(piece)
        yield piece
    yield trailer(tensor.format, random.uniform(0.7, 1.3) / tensor.shape[0] ** 0.5)


@cache
def _block_pool(fmt: WeightFormat, columns: int) -> np.ndarray:
    """[blocks, bytes] of weights that keep a product as large as its input."""
    count = _POOL_BLOCKS if fmt.block_values <= 32 else _POOL_LARGE_BLOCKS
    return random_blocks(fmt, count, columns**-0.5, np.random.default_rng(columns))
