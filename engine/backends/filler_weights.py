"""Made-up weights, for timing a backend without a model's file."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Bytes
from ..graph.formats import F32
from ..graph.tensors import Tensor

_PIECE_ROWS = 256


class FillerWeights:
    """Bytes that are small, finite numbers in every format. F32 matrices are random, because routers are among them."""

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        piece = np.full((min(tensor.rows, _PIECE_ROWS), tensor.row_bytes), 0x11, np.uint8)
        if tensor.format == F32:
            values = piece.view(np.float32)
            values[:] = np.random.default_rng(0).uniform(-1e-3, 1e-3, values.shape)
            values += -1 if tensor.name.endswith("ssm_a") else len(tensor.shape) == 1
        for first in range(0, tensor.rows, _PIECE_ROWS):
            yield first, piece[: tensor.rows - first]
