"""Top-k on the GPU: each row's likeliest tokens, so that a whole vocabulary need not cross to the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from ..arrays import Floats, Ints
from ..graph.batch import Batch
from ..graph.ops import Buffer

TOP_K_LEAST = 80  # leaves the usual top-k of 40 after most penalties
TOP_K_MOST = 127
TOP_K = Buffer("top_k", 2 * (1 + TOP_K_MOST), per_output=True)  # the table, on a GPU


@dataclass(frozen=True)
class TopK:
    """A row of `table` is a count, TOP_K_MOST tokens, padding, and as many logits; the best come first.

    No token that is not listed comes before one that is, and of equals the lower id is first.
    A count of 0 means that there is no list.
    """

    table: Ints  # [outputs, 2 * (1 + TOP_K_MOST)]
    whole_row: Callable[[int], Floats]

    def __len__(self) -> int:
        return len(self.table)

    def ranked(self, row: int) -> tuple[Ints, Floats]:
        count, entries = int(self.table[row, 0]), self.table[row]
        return entries[1 : 1 + count], entries[2 + TOP_K_MOST : 2 + TOP_K_MOST + count].view(np.float32)

    def is_right(self, row: int) -> bool:
        (tokens, logits), whole = self.ranked(row), self.whole_row(row)
        best = np.argsort(-whole, kind="stable")[: len(tokens)]
        return np.array_equal(tokens, best) and np.array_equal(logits, whole[best])


@runtime_checkable
class HasTopK(Protocol):
    """An `Executable` of one segment that gives logits may offer this."""

    def run_top_k(self, batch: Batch, hidden: Floats | None) -> TopK: ...
