"""The work of one step: a ragged batch of sequences over a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .errors import RequestError
from .tensors import Ints
from .units import ceil_div

PAGE_TOKENS = 32  # the kernels are written for this size
NO_TOKEN = -1


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


def common_length(first: Ints, second: Ints) -> int:
    """Of the beginning that two texts share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclass(frozen=True)
class Limits:
    """What a stage sizes its buffers and caches for."""

    pages: int  # in the pool that all sequences share
    context: int  # tokens in one sequence
    rows: int = 256  # tokens in one step
    sequences: int = 64  # sequences in one step, and rows that need output
    states: int = 0  # slots of recurrent state, for running sequences and snapshots
    host_pages: int = 0  # in host memory, numbered on from `pages`. Only copies may name them


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    sequence: int
    tokens: Sequence[int]
    position: int  # of the first token
    pages: Sequence[int]
    outputs: int = 1  # how many of the last rows need output
    state: int | None = None  # its slot, if the model has recurrent layers. Position 0 starts from a blank state
    adapter: int = 0  # counted from 1; 0 is the model itself


def _none() -> Ints:
    return np.empty(0, np.int32)


def _no_copies() -> Ints:
    return np.empty((0, 2), np.int32)


@dataclass(frozen=True)
class Batch:
    """Prefill and decode are the same thing here: a decoding sequence has one row."""

    sequences: Ints  # [S] ids, which name samplers on the last stage
    counts: Ints  # [S] rows
    positions: Ints  # [S] of each sequence's first row
    outputs: Ints  # [S]
    page_table: Ints  # [S, pages], padded with zeros
    tokens: Ints  # [rows]
    copies: Ints = field(default_factory=_no_copies)  # (from, to) pages, in this order, before the step
    states: Ints = field(default_factory=_none)  # [S] slots, or none
    state_copies: Ints = field(default_factory=_no_copies)  # (from, to) slots, likewise
    adapters: Ints = field(default_factory=_none)  # [S], or none if no sequence has one

    @classmethod
    def of(
        cls,
        chunks: Sequence[Chunk],
        copies: Sequence[tuple[int, int]] = (),
        state_copies: Sequence[tuple[int, int]] = (),
    ) -> "Batch":
        page_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks)), np.int32)
        for row, chunk in zip(page_table, chunks, strict=True):
            row[: len(chunk.pages)] = chunk.pages
        adapters = [chunk.adapter for chunk in chunks]
        return cls(
            sequences=np.array([chunk.sequence for chunk in chunks], np.int32),
            counts=np.array([len(chunk.tokens) for chunk in chunks], np.int32),
            positions=np.array([chunk.position for chunk in chunks], np.int32),
            outputs=np.array([chunk.outputs for chunk in chunks], np.int32),
            page_table=page_table,
            tokens=np.array([token for chunk in chunks for token in chunk.tokens], np.int32),
            copies=np.array(copies, np.int32).reshape(-1, 2),
            states=np.array([chunk.state for chunk in chunks if chunk.state is not None], np.int32),
            state_copies=np.array(state_copies, np.int32).reshape(-1, 2),
            adapters=np.array(adapters if any(adapters) else [], np.int32),
        )

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @cached_property
    def row_sequences(self) -> Ints:
        """[rows] the index of each row's sequence in this batch."""
        return np.arange(len(self.counts), dtype=np.int32).repeat(self.counts)

    @cached_property
    def first_rows(self) -> Ints:
        return self.counts.cumsum(dtype=np.int32) - self.counts

    @cached_property
    def row_positions(self) -> Ints:
        if self.rows == len(self.counts):
            return self.positions
        return np.arange(self.rows, dtype=np.int32) + (self.positions - self.first_rows).repeat(self.counts)

    @property
    def row_adapters(self) -> Ints:
        return self.adapters.repeat(self.counts) if len(self.adapters) else np.zeros(self.rows, np.int32)

    @cached_property
    def output_rows(self) -> Ints:
        if self.rows == len(self.counts):
            return self.outputs.nonzero()[0].astype(np.int32)
        first_outputs = (self.first_rows + self.counts - self.outputs).repeat(self.counts)
        return np.flatnonzero(np.arange(self.rows) >= first_outputs).astype(np.int32)

    def check(self, limits: Limits, vocabulary: int, is_recurrent: bool = False, ring_reach: int = 0) -> None:
        """Native code trusts a batch, so every index in it is checked here first.

        With sinks, a page table of the full width is a ring, which serves positions up to `ring_reach`.
        """
        counts, positions, outputs = self.counts.tolist(), self.positions.tolist(), self.outputs.tolist()
        size = len(counts)
        lengths = {len(positions), len(outputs), len(self.sequences), len(self.page_table), len(self.adapters) or size}
        if not size or lengths != {size}:
            raise RequestError("a step's lists of sequences differ in length")
        if size > limits.sequences or sum(outputs) > limits.sequences or not sum(counts) == self.rows <= limits.rows:
            raise RequestError("a step has more rows or sequences than its stage was planned for")
        width = self.page_table.shape[1]
        reach = min(limits.context, width * PAGE_TOKENS)
        if ring_reach and reach == limits.context:
            reach = ring_reach
        if width > pages_for(limits.context) or not all(
            count > 0 and 0 <= wanted <= count and 0 <= position <= reach - count
            for count, position, wanted in zip(counts, positions, outputs, strict=True)
        ):
            raise RequestError("a step's positions lie outside its pages or the context")
        if not (
            _all_below(self.page_table, limits.pages) and _all_below(self.copies, limits.pages + limits.host_pages)
        ):
            raise RequestError("a step names a page outside the cache")
        self.check_tokens(vocabulary)
        if is_recurrent and not len(self.states) == len(set(self.states.tolist())) == size:
            raise RequestError("a step does not give each sequence a recurrent state of its own")
        if not (_all_below(self.states, limits.states) and _all_below(self.state_copies, limits.states)):
            raise RequestError("a step names a recurrent state outside the cache")

    def check_tokens(self, vocabulary: int) -> None:
        if not _all_below(self.tokens, vocabulary):
            raise RequestError("a step has a token outside the vocabulary")


def _all_below(indices: Ints, limit: int) -> bool:
    return indices.size == 0 or bool(indices.view(np.uint32).max() < limit)  # negative values wrap to large ones
