"""Turns stored weights into the form that kernels read, for the one format where the two differ."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Bytes
from ..graph.formats import I2_S
from ..graph.tensors import Tensor, TensorSource


def held_rows(source: TensorSource, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
    """Like `read_rows`, but yields the rows of `tensor.held`."""
    for first, piece in source.read_rows(tensor):
        yield (
            first,
            _with_scale_in_each_block(piece[0]).reshape(tensor.held.rows, -1) if tensor.format == I2_S else piece,
        )


def _with_scale_in_each_block(stored: Bytes) -> Bytes:
    codes, scale = stored[: -I2_S.trailer_bytes].reshape(-1, I2_S.block_bytes), stored[-I2_S.trailer_bytes :][:4]
    return np.hstack([np.broadcast_to(scale, (len(codes), 4)), codes])
