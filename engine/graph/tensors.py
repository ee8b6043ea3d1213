"""A model as the engine sees it: a header that describes tensors, and a source of their bytes."""

import math
import mmap
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
import xxhash

from ..arrays import Bytes, Floats
from ..errors import ModelError
from .formats import F16, F32, I2_S, I32, Q1_0, WeightFormat

T = TypeVar("T", int, float, str, bool)


@dataclass(frozen=True)
class Tensor:
    """`rows` are the parts that can be decoded alone. So if a trailer holds the scale, there is one long row."""

    name: str
    format: WeightFormat
    shape: tuple[int, ...]  # GGUF order, fastest index first: (columns, rows)

    @property
    def columns(self) -> int:
        return math.prod(self.shape) if self.format.trailer_bytes else self.shape[0]

    @property
    def rows(self) -> int:
        return 1 if self.format.trailer_bytes else math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def held(self) -> "Tensor":
        """The tensor as native backends keep it in memory."""
        return Tensor(self.name, self.format.held_as, self.shape) if self.format.held_as else self


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def with_tensors(self, arrays: Mapping[str, np.ndarray]) -> "Header":
        """With more tensors, for these F16 or F32 arrays."""
        added = {name: Tensor(name, F16 if one.itemsize == 2 else F32, one.shape[::-1]) for name, one in arrays.items()}
        return Header(self.metadata, {**self.tensors, **added})

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A metadata value of the given type. With no default, the key must be there."""
        found = self.metadata.get(key, default)
        if found is None:
            raise ModelError(f"the model has no {key}: download or convert it again")
        if kind is float and type(found) is int:
            return kind(found)
        if not isinstance(found, kind):
            raise ModelError(f"the model's {key} is not of type {kind.__name__}: download or convert it again")
        return found


class TensorSource(Protocol):
    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        """Yields (first row, [rows, row_bytes]) in bounded pieces. A piece is valid until the next is asked for.

        Only an expert cache asks for some `rows` alone. It does so from several threads, and keeps the pieces.
        """
        ...


Table = Callable[[np.ndarray], Bytes]  # gives the rows with these numbers


@runtime_checkable
class MapsTables(Protocol):
    """A `TensorSource` whose tensors lie in files."""

    def map_table(self, tensor: Tensor) -> Table:
        """The tensor stays on disk, and only the rows that are asked for are read."""
        ...


def map_table(source: TensorSource, tensor: Tensor) -> Table:
    assert isinstance(source, MapsTables)
    return source.map_table(tensor)


def read_floats(source: TensorSource, tensor: Tensor | tuple[Tensor, ...]) -> Floats:
    """The whole tensor as a new float32 matrix, `shape[0]` wide. Several come one below the other."""
    if isinstance(tensor, tuple):
        return np.vstack([read_floats(source, part) for part in tensor])
    values = np.zeros((tensor.rows, tensor.columns), np.float32)
    for first, piece in source.read_rows(tensor):
        values[first : first + len(piece)] = dequantize(piece, tensor.format)
    return values.reshape(-1, tensor.shape[0])


def dequantize(rows: Bytes, fmt: WeightFormat) -> Floats:
    if fmt == F32:  # norms and biases: spares workers the import below
        return rows.view(np.float32)
    if fmt == I32:
        return rows.view(np.int32).astype(np.float32)
    if fmt == Q1_0:
        blocks = rows.reshape(-1, fmt.block_bytes)
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) * 2 - 1
        return (signs * blocks[:, :2].view(np.float16)).reshape(len(rows), -1)
    if fmt == I2_S:
        blocks, trailer = np.split(rows, [-fmt.trailer_bytes], axis=1)
        codes = blocks.reshape(-1, 1, fmt.block_bytes) >> np.array([[6], [4], [2], [0]], np.uint8) & 3
        return (codes.reshape(len(rows), -1).astype(np.float32) - 1) * trailer[:, :4].view(np.float32)
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType(fmt.type_id))


def tensor_digest(source: TensorSource, tensor: Tensor) -> str:
    digest = xxhash.xxh3_128()
    for _, piece in source.read_rows(tensor):
        digest.update(piece.data)
    return digest.hexdigest()


@dataclass(frozen=True)
class StringArray:
    """Strings that stay in the file until asked for: only the tokenizer needs the vocabulary."""

    data: bytes | mmap.mmap
    start: int
    count: int

    def __len__(self) -> int:
        return self.count

    def decode(self) -> list[str]:
        data, at, length_at = self.data, self.start, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(self.count):
            end = at + 8 + length_at(data, at)[0]
            strings.append(data[at + 8 : end].decode(errors="replace"))
            at = end
        return strings
