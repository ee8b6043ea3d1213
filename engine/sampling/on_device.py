"""Sampling on the GPU, for steps in which no sequence has penalties, a bias, a grammar or log-probabilities.

The GPU draws the very token that `Sampler` would, from its own list of the best logits. It can then begin the next
decode step by itself, while the host is still busy with the tokens of this one.
"""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from ..arrays import Floats, Ints
from ..graph.batch import Batch
from ..graph.buffers import Buffer
from .sampler import Sampler
from .top_k import TOP_K_LEAST

# One for each output. A row draws with the position after its own.
DRAW = np.dtype(
    [("seed", np.uint64), ("temperature", float), ("top_p", float), ("least_gap", float), ("top_k", np.int64)]
)
DRAWN = Buffer("drawn", 1, per_output=True)  # int32, on a GPU


@runtime_checkable
class DrawsTokens(Protocol):
    """An `Executable` of one segment that gives logits may offer this. Two steps may be under way at once."""

    def start_drawing(self, batch: Batch, hidden: Floats | None, draws: np.ndarray) -> None:
        """Each sequence of the batch has one row, and one output."""
        ...

    def draw_again(self) -> None:
        """Starts the step that follows the latest, with the tokens that it draws."""
        ...

    def drawn(self) -> Ints:
        """Waits for the older step. A row whose logits are not finite gives NO_TOKEN."""
        ...


def draws_of(samplers: Sequence[Sampler]) -> np.ndarray | None:
    """None if one of them needs the host."""
    settings = [sampler.sampling for sampler in samplers]
    counts = [one.top_k if one.temperature else 1 for one in settings]
    if not all(sampler.is_plain for sampler in samplers) or not 0 < min(counts) <= max(counts) <= TOP_K_LEAST:
        return None
    rows = (
        ((one.seed or 0) % 2**64, one.temperature, one.top_p, math.log(one.min_p) if one.min_p else -math.inf, count)
        for one, count in zip(settings, counts, strict=True)
    )
    return np.fromiter(rows, DRAW, len(settings))
