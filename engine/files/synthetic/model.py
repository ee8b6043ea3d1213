"""Random-weight GGUF files of real shapes, for benchmarks and tests. Weight values barely affect speed."""

import mmap
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ...errors import ModelError
from ...graph.formats import FORMATS, I2_S, I32, WeightFormat
from ...graph.tensors import Header, Tensor
from ...progress import Progress, no_progress
from ...text.vocabulary import KEY, Kind, byte_alphabet
from ..gguf.mixes import MIXES, Mix, fitting
from ..gguf.writing import file_type, stored_tensor, write_gguf
from .random_blocks import random_blocks, trailer
from .real_shapes import REAL_SHAPES
from .shapes import Shapes

__all__ = ["QUANTS", "REAL_SHAPES", "Mix", "Shapes", "write_synthetic"]

_POOL_BLOCKS, _POOL_LARGE_BLOCKS = 65521, 8191  # primes, so that the rows of a matrix differ although the pool repeats
_CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUANTS = {quant.name: quant for quant in (*FORMATS.values(), I2_S, MIXES["Q4_K_M"], MIXES["Q5_K_M"])}


def named_synthetic(name: str) -> tuple[Shapes, WeightFormat | Mix]:
    """`name` is SHAPES or SHAPES:QUANT."""
    shapes, _, quant = name.partition(":")
    shapes, quant = shapes.lower(), quant.upper() or "Q8_0"
    for what, given, known in (("shapes", shapes, REAL_SHAPES), ("quant", quant, QUANTS)):
        if given not in known:
            raise ModelError(f"a synthetic model has no {what} {given!r}: use one of {', '.join(known)}")
    return REAL_SHAPES[shapes], QUANTS[quant]


def cached_synthetic(name: str, cache_dir: Path, progress: Progress = no_progress) -> Path:
    shapes, quant = named_synthetic(name)
    path = cache_dir / "synthetic" / f"{name.partition(':')[0].lower()}-{quant.name}.gguf"
    if not path.is_file():
        write_synthetic(path, shapes, quant, progress)
    return path


def synthetic_header(shapes: Shapes, quant: WeightFormat | Mix) -> Header:
    """Without the tokenizer."""

    def format_of(name: str, shape: tuple[int, ...]) -> WeightFormat:
        if shapes.expert_format and "_exps" in name:
            return shapes.expert_format
        return fitting(quant.format_of(name, shapes.layers) if isinstance(quant, Mix) else quant, shape)

    tensors = {name: stored_tensor(name, shape, format_of(name, shape)) for name, shape in shapes.tensor_sizes()}
    kind = quant.file_type if isinstance(quant, Mix) else file_type(quant)
    keys = {f"{shapes.architecture}.{key}": value for key, value in shapes.header_keys().items()}
    return Header({"general.architecture": shapes.architecture, "general.file_type": kind, **keys}, tensors)


def write_synthetic(path: Path, shapes: Shapes, quant: WeightFormat | Mix, progress: Progress = no_progress) -> None:
    header = synthetic_header(shapes, quant)
    tensors, metadata = header.tensors, {**header.metadata, **_tokenizer(shapes)}
    # The gguf package has no I2_S. Such tensors are written under a number that it knows, which is then corrected.
    unknown = [tensor for tensor in tensors.values() if tensor.format == I2_S]
    stand_in = replace(I2_S, type_id=gguf.GGMLQuantizationType.I8)
    listed = [replace(tensor, format=stand_in) if tensor in unknown else tensor for tensor in tensors.values()]
    report = partial(progress, "Writing random weights")
    write_gguf(path, metadata, listed, lambda tensor: _random_pieces(tensors[tensor.name], shapes), report)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for tensor in unknown:
            entry = tensor.name.encode() + struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *tensor.shape)
            struct.pack_into("<I", data, data.find(entry) + len(entry), I2_S.type_id)


def _tokenizer(shapes: Shapes) -> dict[str, Any]:
    # Every byte is a token, one merge keeps llama.cpp content, and numbered words fill the rest.
    letters = byte_alphabet()
    words = [f"{letters[32]}w{number}" for number in range(shapes.vocabulary - 257 - len(_CONTROL_TOKENS))]
    plain = [*letters, letters[32] + "w", *words]
    return {
        KEY + "model": "gpt2",
        KEY + "pre": "gpt-2",
        KEY + "tokens": plain + _CONTROL_TOKENS,
        KEY + "token_type": [int(Kind.NORMAL)] * len(plain) + [int(Kind.CONTROL)] * len(_CONTROL_TOKENS),
        KEY + "merges": [f"{letters[32]} w"],
        KEY + "bos_token_id": len(plain),
        KEY + "eos_token_id": len(plain) + 1,
        "tokenizer.chat_template": _TEMPLATE,
    }


def _random_pieces(tensor: Tensor, shapes: Shapes) -> Iterator[np.ndarray]:
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    if tensor.format == I32:  # a run of experts for each token
        runs = random.integers(shapes.expert_count, size=(tensor.rows, 1)) + np.arange(tensor.columns)
        yield (runs % shapes.expert_count).astype(np.int32)
        return
    is_bias = tensor.name.endswith(".bias") and "ssm_dt" not in tensor.name
    if is_bias or (tensor.shape[0] in (1, tensor.rows * tensor.columns) and "ffn_gate_inp_shexp" not in tensor.name):
        scale = 0.01 if is_bias else -0.1 if tensor.name.endswith("ssm_a") else 1  # a decay is negative
        yield (scale * random.uniform(0.7, 1.3, tensor.rows * tensor.columns)).astype(np.float32)
        return
    deviation = tensor.shape[0] ** -0.5  # keeps a product as large as its input
    if shapes.experts and tensor.name == "token_embd.weight":
        deviation = shapes.layers / 3  # or what the layers add makes all tokens alike, and they pick the same experts
    pool = _block_pool(tensor.format, deviation)
    left = tensor.nbytes - tensor.format.trailer_bytes
    while left:
        piece = pool[random.integers(len(pool) // 2) :].reshape(-1)[:left]
        left -= len(piece)
        yield piece
    yield trailer(tensor.format, random.uniform(0.7, 1.3) * deviation)


@cache
def _block_pool(fmt: WeightFormat, deviation: float) -> np.ndarray:
    """[blocks, bytes]"""
    count = _POOL_BLOCKS if fmt.block_values <= 32 else _POOL_LARGE_BLOCKS
    return random_blocks(fmt, count, deviation, np.random.default_rng(round(deviation**-2)))
