"""Reading tensors from memory-mapped files without keeping their pages resident."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..tensors import Bytes, Tensor

_PIECE_BYTES = 8 << 20


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def mapped_rows(mapping: mmap.mmap, offset: int, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
    """Implements `TensorSource.read_rows` for a tensor at `offset`."""
    row_bytes = tensor.row_bytes
    piece_rows = max(1, _PIECE_BYTES // row_bytes)
    for first in range(0, tensor.rows, piece_rows):
        rows = min(piece_rows, tensor.rows - first)
        yield first, np.frombuffer(mapping, np.uint8, rows * row_bytes, offset + first * row_bytes).reshape(rows, -1)
        # Backends keep their own repacked copy. The kernel maps more than was touched, so let go of the whole file.
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)
