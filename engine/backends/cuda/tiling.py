"""Where each byte of a weight matrix goes on the GPU. `kernels/formats.cuh` reads this layout."""

import numpy as np

from ...formats import WeightFormat
from ...tensors import Ints

TILE_ROWS = 16
SPAN = 256  # values of a row in one tile; a quarter of them belongs to one thread
_LOAD_BYTES = 16


def tile_places(fmt: WeightFormat) -> Ints:
    """For each byte of a row's span: (its place in the tile for row 0, the distance from one row to the next)."""
    span = np.arange(fmt.row_bytes(SPAN)).reshape(-1, fmt.block_bytes)
    planes = []
    for field in np.split(span, np.cumsum([field.size for field in fmt.fields])[:-1], axis=1):
        if field.size % (4 * _LOAD_BYTES):
            planes.append(field.reshape(-1))
        else:  # a plane for each load that a thread makes
            planes += list(field.reshape(4, -1, _LOAD_BYTES).swapaxes(0, 1).reshape(-1, 4 * _LOAD_BYTES))
    places, start = np.empty((span.size, 2), np.int32), 0
    for plane in planes:
        places[plane, 0], places[plane, 1] = start + np.arange(len(plane)), len(plane)
        start += TILE_ROWS * len(plane)
    return places
