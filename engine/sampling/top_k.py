"""Each row's likeliest tokens, picked out on a GPU, so that a whole vocabulary need not cross to the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from ..arrays import Floats, Ints
from ..graph.batch import Batch
from ..graph.ops import Buffer

SHORTLIST_LEAST = 80  # leaves the usual top-k of 40 after most penalties
SHORTLIST_MOST = 127
SHORTLISTS = Buffer("shortlists", 2 * (1 + SHORTLIST_MOST), per_output=True)  # the table, on a GPU


@dataclass(frozen=True)
class Shortlists:
    """A row of `table` is a count, SHORTLIST_MOST tokens, padding, and as many logits; the best come first.

    Every token that is not listed has a lower logit than all that are. A count of 0 means that there is no list.
    """

    table: Ints  # [outputs, 2 * (1 + SHORTLIST_MOST)]
    whole_row: Callable[[int], Floats]

    def __len__(self) -> int:
        return len(self.table)

    def ranked(self, row: int) -> tuple[Ints, Floats]:
        count, entries = int(self.table[row, 0]), self.table[row]
        return entries[1 : 1 + count], entries[2 + SHORTLIST_MOST : 2 + SHORTLIST_MOST + count].view(np.float32)

    def is_right(self, row: int) -> bool:
        (tokens, logits), whole = self.ranked(row), self.whole_row(row)
        best = np.argsort(-whole, kind="stable")[: len(tokens)]
        return np.array_equal(tokens, best) and np.array_equal(logits, whole[best])


@runtime_checkable
class Shortlister(Protocol):
    """An `Executable` of one segment that gives logits may offer this."""

    def run_shortlisted(self, batch: Batch, hidden: Floats | None) -> Shortlists: ...
