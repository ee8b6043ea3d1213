"""Tensors that a stage makes out of the file's as it loads them, where the file's layout does not suit our ops."""

from collections.abc import Callable, Iterator

import numpy as np

from ...arrays import Bytes, Ints
from ...graph.tensors import Tensor, TensorSource, read_floats

Recipe = Callable[[TensorSource], np.ndarray]  # gives a tensor's bytes, in an array of any type and shape
ZEROS = -1


class DerivedTensors:
    """A `TensorSource` for both kinds."""

    def __init__(self, source: TensorSource, recipes: dict[Tensor, Recipe]) -> None:
        self._source, self._recipes = source, recipes

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        if tensor not in self._recipes:
            return self._source.read_rows(tensor)
        made = np.ascontiguousarray(self._recipes[tensor](self._source))
        return iter([(0, made.reshape(-1).view(np.uint8).reshape(tensor.rows, tensor.row_bytes))])


def gathered_rows(matrix: Tensor, order: Ints) -> Recipe:
    """They stay quantized. A row whose number is ZEROS is zero bytes, which are zeros in every format."""

    def gather(source: TensorSource) -> Bytes:
        pieces = [piece.copy() for _, piece in source.read_rows(matrix)]
        return np.vstack([*pieces, np.zeros((1, matrix.row_bytes), np.uint8)])[order]

    return gather


def gathered_values(vector: Tensor, order: Ints, factor: float = 1.0) -> Recipe:
    """As F32."""
    return lambda source: np.append(read_floats(source, vector) * factor, np.float32(0))[order]
