"""The tiles of images in a prompt. Each has chunks of its own, whose rows the first stage gets from its encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Bytes, Ints
from ..graph.batch import AXES


@dataclass(frozen=True, eq=False)
class Tile:
    start: int  # the positions of its rows
    end: int
    label: int  # negative, and of 64 bits: stands for each row in the prefix cache
    pixels: Bytes
    columns: int = 0  # of its rows, with M-RoPE
    is_whole: bool = False  # its rows see one another, so they must pass in one chunk
    owner: object = None  # of the pixels, which counts them for as long as this lives

    @property
    def shortening(self) -> int:
        """With M-RoPE, the text resumes after the tile's longer side, and not after all of its rows."""
        rows = self.end - self.start
        return rows - max(self.columns, rows // self.columns) if self.columns else 0


def places_of(tiles: Sequence[Tile], start: int, rows: int) -> Ints | None:
    """[rows, AXES] of a chunk, unless they are its positions."""
    begun = [tile for tile in tiles if tile.start <= start and tile.columns]
    if not begun:
        return None
    positions, last = np.arange(start, start + rows, dtype=np.int32), begun[-1]
    shift = sum(tile.shortening for tile in begun if tile.end <= start)
    if last.end <= start:
        return (positions - shift).repeat(AXES).reshape(-1, AXES)
    return np.stack([0 * positions, *np.divmod(positions - last.start, last.columns)], axis=1) + (last.start - shift)
