"""Rewrites a GGUF model with its matrices in another weight format."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ...graph.formats import F32
from ...graph.tensors import Tensor, dequantize
from ...progress import Progress, no_progress
from ..gguf.file import GgufFile
from ..gguf.writing import is_quantizable, write_gguf
from .encoding import ChangesFor, Encoder
from .quants import Quant, converted_tensors, quant_keys


def requantize(
    source: GgufFile,
    out: Path,
    quant: Quant,
    progress: Progress = no_progress,
    threads: int | None = None,
    changes_for: ChangesFor | None = None,
) -> None:
    """Metadata is copied byte for byte, apart from the keys that describe the weights' type and layout."""
    header = source.header
    merge = changes_for and changes_for(header, source)
    metadata = {
        **{key: source.encoded_value(key) for key in header.metadata if key != "general.alignment"},
        "general.architecture": header.value("general.architecture", str),
        **quant_keys(quant),
        **(merge.metadata if merge else {}),
    }
    sizes = {name: tensor.shape for name, tensor in header.tensors.items() if is_quantizable(name, tensor.shape)}
    tensors = {**header.tensors, **converted_tensors(header.metadata, sizes, quant)}

    def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
        original = header.tensors[tensor.name]
        pieces = (rows for _, rows in source.read_rows(original))
        if merge and merge.changes(tensor.name):
            values = (dequantize(rows, original.format) for rows in pieces)
            return encoder.encode(tensor, merge.merged(tensor, original.format, values))
        if original == tensor and tensor.format != F32:  # F32 comes through encoding unchanged, and checked
            return pieces
        return encoder.encode(tensor, pieces, partial(dequantize, fmt=original.format))

    with Encoder(threads) as encoder:
        write_gguf(out, metadata, list(tensors.values()), pieces_of, partial(progress, f"Converting to {quant.name}"))
