"""Rewrites a GGUF model with its matrices in another weight format."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from ...graph.formats import WeightFormat
from ...graph.tensors import Tensor, dequantize
from ...progress import Progress, no_progress
from ..gguf.file import GgufFile
from ..gguf.writing import PIECE_VALUES, converted_tensor, format_keys, is_quantizable, quantize, write_gguf


def requantize(source: GgufFile, out: Path, fmt: WeightFormat, progress: Progress = no_progress) -> None:
    """Metadata is copied byte for byte, apart from the keys that describe the weights' type and layout."""
    header = source.header
    metadata = {
        **{key: source.encoded_value(key) for key in header.metadata if key != "general.alignment"},
        "general.architecture": header.value("general.architecture", str),
        **format_keys(fmt),
    }
    tensors = [
        converted_tensor(tensor.name, tensor.shape, fmt) if is_quantizable(tensor.name, tensor.shape) else tensor
        for tensor in header.tensors.values()
    ]

    def pieces_of(tensor: Tensor) -> Iterator[np.ndarray]:
        original = header.tensors[tensor.name]
        step = max(1, PIECE_VALUES // tensor.columns)
        for _, rows in source.read_rows(original):
            if original == tensor:
                yield rows
            else:
                for start in range(0, len(rows), step):
                    yield quantize(dequantize(rows[start : start + step], original.format), tensor.format)

    write_gguf(out, metadata, tensors, pieces_of, partial(progress, f"Converting to {fmt.name}"))
