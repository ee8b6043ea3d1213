"""Random-weight GGUF files of real shapes, for benchmarks and tests. Weight values barely affect speed."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..formats import WeightFormat
from ..tensors import Tensor
from ..text.vocabulary import KEY, Kind, byte_alphabet
from .writing import file_type, quantize, stored_tensor, write_gguf

_POOL_BLOCKS = 65521  # a prime, so that the rows of a matrix differ although the pool repeats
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
    "tinyllama": Shapes("llama", 22, 2048, 32, 4, 64, 5632, 32000, 2048, 1e4),
    "llama-8b": Shapes("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, 5e5),
    "llama-70b": Shapes("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, 5e5),
    "qwen3-0.6b": Shapes("qwen3", 28, 1024, 16, 8, 128, 3072, 151936),
    "qwen3-8b": Shapes("qwen3", 36, 4096, 32, 8, 128, 12288, 151936),
}


def write_synthetic(path: Path, shapes: Shapes, fmt: WeightFormat) -> None:
    tensors = [stored_tensor(name, shape, fmt) for name, shape in _tensor_shapes(shapes)]
    write_gguf(path, _metadata(shapes, fmt), tensors, _random_pieces)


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


def _metadata(shapes: Shapes, fmt: WeightFormat) -> dict[str, Any]:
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
        "general.file_type": file_type(fmt),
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
    pool = _block_pool(tensor.format, tensor.columns)
    left = tensor.nbytes
    while left:
        piece = pool[random.integers(_POOL_BLOCKS // 2) :].reshape(-1)[:left]
        left -= len(piece)
        yield piece


@cache
def _block_pool(fmt: WeightFormat, columns: int) -> np.ndarray:
    """[blocks, bytes] of weights that keep a product as large as its input."""
    values = np.random.default_rng(columns).standard_normal((_POOL_BLOCKS, max(32, fmt.block_values)), np.float32)
    return quantize(values / np.float32(columns**0.5), fmt).view(np.uint8)
