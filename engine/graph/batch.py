"""The work of one step: a ragged batch of sequences over a paged KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Bytes, Ints
from ..errors import RequestError
from ..kv_cache.pages import PAGE_TOKENS, CacheCopy, CacheGroup, pages_for

NO_TOKEN = -1
AXES = 3


def common_length(first: Ints, second: Ints) -> int:
    """Of the beginning that two texts share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclass(frozen=True)
class Limits:
    """What a stage sizes its buffers and caches for. Pages in host memory are numbered on from the device's."""

    pages: int  # in the pool that all sequences share
    context: int  # tokens in one sequence
    rows: int = 256  # tokens in one step
    sequences: int = 64  # sequences in one step, and rows that need output
    states: int = 0  # slots of recurrent state, for running sequences and snapshots
    host_pages: int = 0  # only copies may name them
    window_pages: int = 0  # with none, the layers with a sliding window belong to the full group
    host_window_pages: int = 0

    @property
    def tables(self) -> int:
        """How many block tables a sequence has."""
        return 2 if self.window_pages else 1

    def group_for(self, wanted: CacheGroup) -> CacheGroup:
        return CacheGroup.FULL if wanted == CacheGroup.WINDOW and not self.window_pages else wanted

    def pool_size(self, group: CacheGroup) -> tuple[int, int]:
        """(on the device, in host memory)"""
        return ((self.pages, self.host_pages), (self.window_pages, self.host_window_pages), (self.states, 0))[group]


class Purpose(IntEnum):
    """What the last stage does with a chunk's output rows."""

    SAMPLE = 0  # draws the next token
    VERIFY = 1  # the chunk ends in draft tokens: draws a token for each row, for as long as they were right
    SCORE = 2  # gives the log-probability of the token that follows each row
    POOL = 3  # gives the row itself: an embedding, or a reranker's scores
    VERIFY_AHEAD = 4  # as VERIFY, but its first token is a draft too: it gives nothing unless that was the latest drawn


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    sequence: int
    tokens: Sequence[int]
    position: int  # of the first token
    pages: Sequence[int]  # its block table
    outputs: int = 1  # how many of the last rows need output
    state: int | None = None  # its slot, if the model has recurrent layers. Position 0 starts from a blank state
    adapter: int = 0  # counted from 1; 0 is the model itself
    window_pages: Sequence[int] = ()  # indexed as `pages` is. Any page will do before the first row's window
    purpose: Purpose = Purpose.SAMPLE
    next_token: int = NO_TOKEN  # that follows a chunk of a prompt
    token_types: Sequence[int] = ()  # 1 for an image's rows, or for the second text of a pair. If left out, all are 0
    places: Ints | None = None  # [rows, 3] for M-RoPE: (time, y, x). If left out, all three are the position

    def row_places(self) -> Ints:
        if self.places is not None:
            return self.places
        return np.arange(self.position, self.position + len(self.tokens), dtype=np.int32).repeat(AXES).reshape(-1, AXES)


class ImagePart(NamedTuple):
    """For the first stage, which keeps the rows of the latest tile: a step has one chunk of a tile at most."""

    first_row: int  # of the tile's, that the chunk begins with
    pixels: Bytes | None = None  # [y, x, colour], if it is another tile than the latest


@dataclass(frozen=True)
class Batch:
    """Prefill and decode are the same thing here: a decoding sequence has one row. Every field is int32."""

    sequences: Ints  # [S] ids, which name samplers on the last stage
    counts: Ints  # [S] rows
    positions: Ints  # [S] of each sequence's first row
    outputs: Ints  # [S]
    purposes: Ints  # [S]
    next_tokens: Ints  # [S]
    adapters: Ints  # [S]
    states: Ints  # [S] slots, or none
    block_table: Ints = field(metadata={"dimensions": 3})  # [S, pages, cache groups], padded with zeros
    copies: Ints = field(metadata={"dimensions": 2})  # a CacheCopy each, made in this order before the step
    token_types: Ints  # [rows], or none
    places: Ints = field(metadata={"dimensions": 2})  # [rows, AXES], or none
    tokens: Ints  # [rows]. Last, so that `encode` ends with them

    @classmethod
    def of(cls, chunks: Sequence[Chunk], copies: Sequence[CacheCopy] = ()) -> "Batch":
        tables = 2 if any(chunk.window_pages for chunk in chunks) else 1
        block_table = np.zeros((len(chunks), max(len(chunk.pages) for chunk in chunks), tables), np.int32)
        columns = np.arange(width := block_table.shape[1])
        for group in range(tables):
            lists = [chunk.window_pages[:width] if group else chunk.pages for chunk in chunks]
            is_listed = columns < np.array([len(pages) for pages in lists])[:, None]
            block_table[:, :, group][is_listed] = np.fromiter(chain.from_iterable(lists), np.int32)
        scalars = [
            (c.sequence, len(c.tokens), c.position, c.outputs, c.purpose, c.next_token, c.adapter) for c in chunks
        ]
        sequences, counts, positions, outputs, purposes, next_tokens, adapters = np.array(scalars, np.int32).T.copy()
        types, places = [], np.empty((0, AXES), np.int32)
        if any(chunk.token_types for chunk in chunks):
            types = [kind for chunk in chunks for kind in chunk.token_types or [0] * len(chunk.tokens)]
        if any(chunk.places is not None for chunk in chunks):
            places = np.concatenate([chunk.row_places() for chunk in chunks], dtype=np.int32)
        return cls(
            sequences,
            counts,
            positions,
            outputs,
            purposes,
            next_tokens,
            adapters,
            np.array([chunk.state for chunk in chunks if chunk.state is not None], np.int32),
            block_table,
            np.array(copies, np.int32).reshape(-1, len(CacheCopy._fields)),
            np.array(types, np.int32),
            places,
            np.array([token for chunk in chunks for token in chunk.tokens], np.int32),
        )

    def encode(self) -> bytes:
        """As int32: every field's shape, then every field's values."""
        arrays = [getattr(self, name) for name in _DIMENSIONS]
        shapes = np.array([size for array in arrays for size in array.shape], np.int32)
        return b"".join([shapes.tobytes(), *(array.tobytes() for array in arrays)])

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Batch":
        """The arrays are views of `data`. They still have to be checked."""
        words, at = np.frombuffer(data, np.int32, len(data) // 4), sum(_DIMENSIONS.values())
        sizes, arrays = words[:at].tolist(), []
        for dimensions in _DIMENSIONS.values():
            shape, sizes = sizes[:dimensions], sizes[dimensions:]
            if len(shape) < dimensions or min(shape) < 0 or max(*shape, count := math.prod(shape)) > len(words):
                break
            if len(values := words[at : at + count]) == count:
                arrays.append(values if dimensions == 1 else values.reshape(shape))
            at += count
        if len(arrays) < len(_DIMENSIONS) or 4 * at != len(data):
            raise RequestError("a step's arrays do not match their shapes")
        return cls(*arrays)

    def followed_by(self, tokens: Sequence[int]) -> "Batch":
        """The decode step after this one, in which every sequence got one of these tokens."""
        positions, given = self.positions + self.counts, np.array(tokens, np.int32)
        places = self.places[self.output_rows] + 1 if len(self.places) else self.places
        return replace(
            self,
            counts=self.outputs,
            positions=positions,
            copies=self.copies[:0],
            token_types=self.token_types[:0],
            places=places,
            tokens=given,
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
    def row_types(self) -> Ints:
        return self.token_types if len(self.token_types) else np.zeros(self.rows, np.int32)

    @property
    def row_places(self) -> Ints:
        """[rows, AXES]"""
        return self.places if len(self.places) else self.row_positions.repeat(AXES).reshape(-1, AXES)

    @property
    def row_adapters(self) -> Ints:
        return self.adapters.repeat(self.counts)

    @cached_property
    def output_rows(self) -> Ints:
        if self.rows == len(self.counts):
            return self.outputs.nonzero()[0].astype(np.int32)
        first_outputs = (self.first_rows + self.counts - self.outputs).repeat(self.counts)
        return np.flatnonzero(np.arange(self.rows) >= first_outputs).astype(np.int32)

    def check(self, limits: Limits, vocabulary: int, is_recurrent: bool = False, ring_reach: int = 0) -> None:
        """Native code trusts a batch, so every index in it is checked here first.

        With sinks, a block table of the full width is a ring buffer, which serves positions up to `ring_reach`.
        """
        counts, positions, outputs = self.counts.tolist(), self.positions.tolist(), self.outputs.tolist()
        size, (_, width, tables) = len(counts), self.block_table.shape
        lists = positions, outputs, self.sequences, self.purposes, self.next_tokens, self.adapters, self.block_table
        if not size or set(map(len, lists)) != {size} or len(self.states) not in (0, size):
            raise RequestError("a step's lists of sequences differ in length")
        if size > limits.sequences or sum(outputs) > limits.sequences or not sum(counts) == self.rows <= limits.rows:
            raise RequestError("a step has more rows or sequences than its stage was planned for")
        reach = min(limits.context, width * PAGE_TOKENS)
        if ring_reach and reach == limits.context:
            reach = ring_reach
        if width > pages_for(limits.context) or not all(
            count > 0 and 0 <= wanted <= count and 0 <= position <= reach - count
            for count, position, wanted in zip(counts, positions, outputs, strict=True)
        ):
            raise RequestError("a step's positions lie outside its pages or the context")
        pools = (limits.pages, limits.window_pages)[: limits.tables]
        if tables != len(pools) or not all(_all_below(self.block_table[..., at], n) for at, n in enumerate(pools)):
            raise RequestError("a step names a page outside the cache")
        self.check_tokens(vocabulary)
        if len(self.token_types) not in (0, self.rows) or not _all_below(self.token_types, 2):
            raise RequestError("a step's token types do not match its rows")
        if self.places.shape not in ((0, AXES), (self.rows, AXES)) or not _all_below(self.places, 2**31):
            raise RequestError("a step's places do not match its rows")
        if is_recurrent and len(set(self.states.tolist())) != size:
            raise RequestError("a step does not give each sequence a recurrent state of its own")
        if not _all_below(self.states, limits.states):
            raise RequestError("a step names a recurrent state outside the cache")
        if self.copies.shape[1] != len(CacheCopy._fields) or not all(
            0 <= group < len(CacheGroup) and 0 <= min(ends) <= max(ends) < sum(limits.pool_size(group))
            for group, *ends in self.copies.tolist()
        ):
            raise RequestError("a step copies a page or a state outside the cache")

    def check_tokens(self, vocabulary: int) -> None:
        if not _all_below(self.tokens, vocabulary):
            raise RequestError("a step has a token outside the vocabulary")


_DIMENSIONS: dict[str, int] = {array.name: array.metadata.get("dimensions", 1) for array in fields(Batch)}


def _all_below(indices: Ints, limit: int) -> bool:
    return indices.size == 0 or bool(indices.view(np.uint32).max() < limit)  # negative values wrap to large ones
