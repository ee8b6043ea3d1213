"""The step buffer: what changes from step to step, at fixed addresses, so that a recorded step can be replayed.

It is packed so that one copy takes it to the GPU. Its sections are int32:
    sizes         rows, outputs, sequences
    rows          a Row each: token, position, where its block table starts, state slot, how many rows of its sequence
                  come before it and after it in this step, adapter, token type, three places. Beyond the step's own,
                  the position is UNUSED
    output_rows   [outputs]
    first_rows    [sequences], then UNUSED
    query tiles   for each Tiling that the backend asks for: their count in the first four words, then (first row of
                  the sequence, first query, queries of the sequence, unused) for each
    block_table   [sequences, pages, cache groups]
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from ...arrays import Ints
from ...graph.batch import Batch, Limits
from ...kv_cache.pages import pages_for
from ...units import ceil_div, round_up
from .recording import Bucket

_ROW_WORDS = 11
_UNUSED = -1


class Tiling(NamedTuple):
    """A sequence's queries for one KV head are numbered token by token, then head by head, and cut into tiles."""

    group: int  # query heads that share a KV head
    queries: int  # of a tile


def max_query_tiles(rows: int, sequences: int, group: int, queries: int) -> int:
    """Each sequence may leave a tile partly empty."""
    return min(rows * ceil_div(group, queries), rows * group // queries + sequences)


class StepBuffer:
    """The host's side. `allocate` gives so many bytes that the GPU can copy from."""

    def __init__(self, limits: Limits, allocate: Callable[[int], Ints], tilings: Collection[Tiling] = ()) -> None:
        largest, self._sequences = Bucket.largest(limits), limits.sequences
        self._table_words = pages_for(limits.context) * limits.tables
        words: dict[str | Tiling, int] = {
            "sizes": 3,
            "rows": _ROW_WORDS * largest.rows,
            "output_rows": largest.outputs,
            "first_rows": limits.sequences,
            **{one: 4 + 4 * max_query_tiles(largest.rows, limits.sequences, *one) for one in tilings},
            "block_table": limits.sequences * self._table_words,
        }
        *starts, end = np.cumsum([0, *(round_up(count, 4) for count in words.values())]).tolist()
        self.offsets = {name: 4 * start for name, start in zip(words, starts, strict=True)}  # in bytes
        self.words = allocate(4 * end)
        self._sections = {
            name: self.words[start:][:count] for (name, count), start in zip(words.items(), starts, strict=True)
        }
        self._rows, self._used_rows = self._sections["rows"].reshape(-1, _ROW_WORDS), largest.rows

    def most_bytes(self, rows: int) -> int:
        """That a step of so many rows can fill."""
        return self.offsets["block_table"] + 4 * min(rows, self._sequences) * self._table_words

    def write(self, batch: Batch, tilings: Collection[Tiling] = ()) -> int:
        """Returns how many bytes the GPU needs."""
        sections, table, count, sequences = self._sections, batch.block_table, batch.rows, len(batch.counts)
        table_words, states = table[0].size, batch.states if len(batch.states) else np.zeros(sequences, np.int32)
        starts, before, after = np.arange(0, table.size, table_words), 0, 0
        if count > sequences:
            starts, states = starts[batch.row_sequences], states[batch.row_sequences]
            before = batch.row_positions - batch.positions[batch.row_sequences]
            after = batch.counts[batch.row_sequences] - 1 - before
        for index, column in enumerate(
            (batch.tokens, batch.row_positions, starts, states, before, after, batch.row_adapters)
        ):
            self._rows[:count, index] = column
        self._rows[:count, 7] = batch.token_types if len(batch.token_types) else 0
        self._rows[:count, 8:] = batch.places if len(batch.places) else batch.row_positions[:, None]
        self._rows[count : self._used_rows, 1], self._used_rows = _UNUSED, count
        sections["sizes"][:] = count, len(batch.output_rows), sequences
        sections["output_rows"][: len(batch.output_rows)] = batch.output_rows
        sections["first_rows"][:sequences], sections["first_rows"][sequences:] = batch.first_rows, _UNUSED
        for group, queries in tilings:
            tiles = [
                word
                for first_row, rows in zip(batch.first_rows.tolist(), batch.counts.tolist(), strict=True)
                for first_query in range(0, rows * group, queries)
                for word in (first_row, first_query, rows * group, 0)
            ]
            sections[Tiling(group, queries)][: 4 + len(tiles)] = [len(tiles) // 4, 0, 0, 0, *tiles]
        sections["block_table"][: table.size] = table.ravel()
        return self.offsets["block_table"] + 4 * table.size
