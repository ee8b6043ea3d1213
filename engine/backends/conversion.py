"""Turns stored weights into the form that kernels read, for the formats where the two differ."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from ..arrays import Bytes
from ..graph.formats import CONVERTED_FORMATS, I2_S
from ..graph.tensors import Tensor, TensorSource, dequantize
from ..units import format_size

log = logging.getLogger(__name__)

_PIECE_VALUES = 1 << 20  # decoded at a time


def held_rows(source: TensorSource, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
    """Like `read_rows`, but yields the rows of `tensor.held`."""
    for first, piece in source.read_rows(tensor):
        if tensor.format.held_as is None:
            yield first, piece
        elif tensor.format == I2_S:
            yield first, _with_scale_in_each_block(piece[0]).reshape(tensor.held.rows, -1)
        else:
            import gguf

            kind, step = gguf.GGMLQuantizationType(tensor.held.format.type_id), max(1, _PIECE_VALUES // tensor.columns)
            for start in range(0, len(piece), step):
                yield first + start, gguf.quantize(dequantize(piece[start : start + step], tensor.format), kind)


def warn_of_conversions(tensors: Iterable[Tensor]) -> None:
    if converted := [tensor for tensor in tensors if tensor.format in CONVERTED_FORMATS]:
        log.warning(
            "%s weights have no kernels and are converted to %s, which takes %s instead of %s: "
            "a file in IQ4_XS or a K-quant needs less memory",
            ", ".join(sorted({tensor.format.name for tensor in converted})),
            converted[0].held.format.name,
            format_size(sum(tensor.held.nbytes for tensor in converted)),
            format_size(sum(tensor.nbytes for tensor in converted)),
        )


def _with_scale_in_each_block(stored: Bytes) -> Bytes:
    codes, scale = stored[: -I2_S.trailer_bytes].reshape(-1, I2_S.block_bytes), stored[-I2_S.trailer_bytes :][:4]
    return np.hstack([np.broadcast_to(scale, (len(codes), 4)), codes])
