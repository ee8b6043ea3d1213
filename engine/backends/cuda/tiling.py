"""Where each bit of a weight matrix goes on the GPU. `kernels/formats.cuh` reads this layout."""

from functools import cache

import numpy as np

from ...arrays import Ints
from ...graph.formats import Field, WeightFormat
from ..gpu.host_experts import panel_places

TILE_ROWS = 16
SPAN = 256  # values of a row in one tile; a quarter of them belongs to one thread
_LOAD_BYTES = 16


@cache
def tile_places(fmt: WeightFormat) -> Ints:
    """A `Place` of `kernels/rowwise.cu` for each byte that a row has in a tile: [bytes, 10]."""
    span = np.arange(8 * fmt.row_bytes(SPAN)).reshape(-1, fmt.block_bytes, 8)  # each bit's number in the file
    stored = np.split(span, np.cumsum([field.size for field in fmt.fields])[:-1], axis=1)
    planes = []
    for field, bits in zip(fmt.fields, stored, strict=True):
        ordered = _in_pairs(field, bits) if field.bits else bits.reshape(-1, 8)
        if len(ordered) % (4 * _LOAD_BYTES):
            planes.append(ordered)
        else:  # a plane for each load that a thread makes
            planes += list(ordered.reshape(4, -1, _LOAD_BYTES, 8).swapaxes(0, 1).reshape(-1, 4 * _LOAD_BYTES, 8))
    places, start = [], 0
    for plane in planes:
        places.append(np.column_stack([start + np.arange(len(plane)), np.full(len(plane), len(plane)), plane]))
        start += TILE_ROWS * len(plane)
    return np.concatenate(places).astype(np.int32)


@cache
def retile_places(fmt: WeightFormat, lanes: int) -> tuple[int, Ints]:
    """(the bits that stay together, a `Place` of `kernels/retile.cu` for each byte that a row has in a tile)"""
    targets, bits = np.split(tile_places(fmt), [2], axis=1)
    size = next(
        size
        for size in (8, 4, 2, 1)
        if (bits.reshape(-1, size) == (bits.reshape(-1, size)[:, :1] & -size) + np.arange(size)).all()
    )
    (block, byte), shift = np.divmod(bits[:, ::size] // 8, fmt.block_bytes), bits[:, ::size] % 8
    start, step = np.moveaxis(panel_places(fmt, lanes)[byte], -1, 0)
    pieces = np.stack([block * 2 * lanes * fmt.block_bytes + start, step, shift], axis=-1)
    return size, np.hstack([targets, pieces.reshape(len(bits), -1)]).astype(np.int32)


def _in_pairs(field: Field, bits: np.ndarray) -> np.ndarray:
    """Codes in value order, but each 32-bit word has its even values in the low half and its odd ones in the high.

    One mask then picks two neighbours out as a pair of halves.
    """
    runs = bits.reshape(-1, field.run, 8 // field.bits, field.bits)
    by_value = (runs[:, :, ::-1] if field.highest_first else runs).swapaxes(1, 2)
    return by_value.reshape(-1, 16 // field.bits, 2, field.bits).swapaxes(1, 2).reshape(-1, 8)
