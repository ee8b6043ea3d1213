"""A model as the engine sees it: a header that describes tensors, and a source of their bytes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .errors import ModelError
from .formats import F32, WeightFormat

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

T = TypeVar("T", int, float, str, bool)


@dataclass(frozen=True)
class Tensor:
    name: str
    format: WeightFormat
    shape: tuple[int, ...]  # GGUF order, fastest index first: (columns, rows)

    @property
    def columns(self) -> int:
        return self.shape[0]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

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
    def read_rows(self, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
        """Yields (first row, [rows, row_bytes]) in bounded pieces. A piece is valid until the next is asked for."""
        ...


def read_floats(source: TensorSource, tensor: Tensor) -> Floats:
    """The whole tensor as a new float32 [rows, columns] array."""
    values = np.empty((tensor.rows, tensor.columns), np.float32)
    for first, piece in source.read_rows(tensor):
        values[first : first + len(piece)] = dequantize(piece, tensor.format)
    return values


def dequantize(rows: Bytes, fmt: WeightFormat) -> Floats:
    if fmt == F32:  # norms and biases: spares workers the import below
        return rows.view(np.float32)
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType(fmt.type_id))
