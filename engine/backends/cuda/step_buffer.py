"""What changes from step to step, packed so that one copy takes it to the GPU."""

from ctypes import Structure, c_void_p

import cupy  # pyright: ignore[reportMissingImports]
import cupyx  # pyright: ignore[reportMissingImports]
import numpy as np

from ...batch import Batch, Limits, pages_for
from ...units import ceil_div, round_up

TILE_QUERIES = 16
_SECTIONS = (
    "sizes",
    "tokens",
    "row_positions",
    "row_sequences",
    "output_rows",
    "query_tiles",
    "sequences",
    "row_adapters",
    "page_table",
)


class Step(Structure):
    _fields_ = tuple((name, c_void_p) for name in _SECTIONS)


def max_query_tiles(rows: int, sequences: int, group: int) -> int:
    """`group` query heads share a KV head. Each sequence may leave a tile partly empty."""
    return min(rows * ceil_div(group, TILE_QUERIES), rows * group // TILE_QUERIES + sequences)


class StepBuffer:
    def __init__(self, limits: Limits, max_rows: int, group: int, has_adapters: bool) -> None:
        self._group, self._has_adapters = group, has_adapters
        tiles, table = max_query_tiles(max_rows, limits.sequences, group), limits.sequences * pages_for(limits.context)
        sizes = 5, max_rows, max_rows, max_rows, limits.sequences, 4 * tiles, 4 * limits.sequences, max_rows, table
        sizes = [round_up(size, 4) for size in sizes]
        starts = np.cumsum([0, *sizes]).tolist()
        self._host = cupyx.zeros_pinned(starts[-1], np.int32)
        self._device = cupy.zeros(starts[-1], np.int32)
        self._sections = np.split(self._host, starts[1:-1])
        self._table_start = starts[-2]
        self.argument = Step(*(self._device.data.ptr + 4 * start for start in starts[:-1]))

    def upload(self, batch: Batch, stream: cupy.cuda.Stream) -> None:
        group, table = self._group, batch.page_table
        tiles = [
            field
            for sequence, (first_row, count) in enumerate(
                zip(batch.first_rows.tolist(), batch.counts.tolist(), strict=True)
            )
            for first_query in range(0, count * group, TILE_QUERIES)
            for field in (sequence, first_row, first_query, count * group)
        ]
        sizes = batch.rows, len(batch.output_rows), len(tiles) // 4, table.shape[1], len(batch.counts)
        sequences = ()
        if len(batch.states):
            sequences = np.stack([batch.first_rows, batch.counts, batch.states, batch.positions == 0], axis=1).ravel()
        contents = (
            sizes,
            batch.tokens,
            batch.row_positions,
            batch.row_sequences,
            batch.output_rows,
            tiles,
            sequences,
            batch.row_adapters if self._has_adapters else (),
            table.ravel(),
        )
        for section, content in zip(self._sections, contents, strict=True):
            section[: len(content)] = content
        self._device.data.copy_from_host_async(self._host.ctypes.data, 4 * (self._table_start + table.size), stream)
