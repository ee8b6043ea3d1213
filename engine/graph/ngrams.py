"""An embedding of a token's n-grams, in a table that is too large for any device. The host looks it up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints
from .buffers import Buffer
from .tensors import Tensor


@dataclass(frozen=True)
class NgramLookup:
    """`out` has a row of the table for each head. Equally many heads hash the last 2, 3 and so on tokens."""

    table: Tensor
    multipliers: tuple[int, ...]  # for the token itself, the one before, and so on
    head_starts: tuple[int, ...]  # in rows of the table
    head_rows: tuple[int, ...]
    end_token: int  # what lies before it, or before the text, counts as this token too
    out: Buffer

    def rows(self, latest: Ints) -> NDArray[np.uint64]:
        """[tokens, heads], from [tokens, each one itself and then those before it]."""
        is_cut_off = np.logical_or.accumulate(latest[:, 1:] == self.end_token, axis=1)
        tokens = np.hstack([latest[:, :1], np.where(is_cut_off, self.end_token, latest[:, 1:])]).astype(np.uint64)
        hashes = np.bitwise_xor.accumulate(tokens * np.array(self.multipliers, np.uint64), axis=1)[:, 1:]
        hashes = hashes.repeat(len(self.head_rows) // hashes.shape[1], axis=1)
        return hashes % np.array(self.head_rows, np.uint64) + np.array(self.head_starts, np.uint64)
