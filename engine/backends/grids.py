"""The grids of the IQ1, IQ2 and IQ3 formats, which come from the gguf package.

A block names a grid entry for each 8 values, or in IQ3 for each 4. IQ2 and IQ3 add a sign for each value. IQ1's entries
are -1, 0 and 1, and it shifts each by an eighth, up or down. Every backend's kernels count IQ1's values in eighths.
"""

from functools import cache

import numpy as np

from ..arrays import Bytes
from ..graph.formats import WeightFormat


@cache
def grid_of(fmt: WeightFormat) -> Bytes:
    """[entries, 4 or 8] of magnitudes. IQ1's three values are 0, 8 and 16."""
    from gguf import quants

    kind = getattr(quants, fmt.name)
    kind.init_grid()
    grid = kind.grid.reshape(kind.grid_shape)
    return (8 * (grid + 1) if grid.min() < 0 else grid).astype(np.uint8)
