"""Reading tensors from files without keeping their pages resident."""

import mmap
import os
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ...arrays import Bytes
from ...errors import ModelError
from ...graph.tensors import Tensor

_PIECE_BYTES = 8 << 20
_SEEKING = threading.Lock()


def map_file(file: BinaryIO) -> mmap.mmap:
    """The mapping outlives `file`."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def mapped_rows(mapping: mmap.mmap, offset: int, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
    """Implements `TensorSource.read_rows` for a tensor at `offset`."""
    row_bytes = tensor.row_bytes
    for first, rows in _pieces(tensor):
        yield first, np.frombuffer(mapping, np.uint8, rows * row_bytes, offset + first * row_bytes).reshape(rows, -1)
        # Backends keep their own repacked copy. The kernel maps more than was touched, so let go of the whole file.
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def mapped_table(file: BinaryIO, offset: int, tensor: Tensor) -> Bytes:
    """[rows, row_bytes], in a mapping of its own that reads nothing ahead."""
    mapping = map_file(file)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, np.uint8, tensor.nbytes, offset).reshape(tensor.rows, -1)


def copied_rows(
    file: BinaryIO, offset: int, tensor: Tensor, wanted: range | None = None
) -> Iterator[tuple[int, Bytes]]:
    """As `mapped_rows`, by plain reads: on a network drive these are faster, and a failure is an error, not a crash."""
    try:
        for first, rows in _pieces(tensor, wanted):
            data = _read_at(file, offset + first * tensor.row_bytes, rows * tensor.row_bytes)
            yield first, np.frombuffer(data, np.uint8).reshape(rows, tensor.row_bytes)
    except (OSError, ValueError):
        raise ModelError(f"cannot read {tensor.name} from {file.name}: check the file and its drive") from None


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Several threads may share the file."""
    if sys.platform != "win32":
        return os.pread(file.fileno(), size, offset)
    with _SEEKING:
        file.seek(offset)
        return file.read(size)


def _pieces(tensor: Tensor, wanted: range | None = None) -> Iterator[tuple[int, int]]:
    """(first row, rows)"""
    step, wanted = max(1, _PIECE_BYTES // tensor.row_bytes), wanted or range(tensor.rows)
    return ((first, min(step, wanted.stop - first)) for first in wanted[::step])
