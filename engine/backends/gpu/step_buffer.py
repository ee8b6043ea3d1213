"""What changes from step to step, packed so that one copy takes it to the device."""

import numpy as np

from ...batch import Batch, Limits, pages_for
from ...units import round_up
from .commands import Copy
from .memory import Memory

_ROW_WORDS = 7  # common.glsl's Row
_UNUSED = -1


class StepBuffer:
    def __init__(self, memory: Memory, limits: Limits, max_rows: int, max_outputs: int) -> None:
        self._sequences, self._table_width = limits.sequences, pages_for(limits.context)
        words = _ROW_WORDS * max_rows, max_outputs, limits.sequences, limits.sequences * self._table_width
        starts = np.cumsum([0, *(4 * round_up(count, 4) for count in words)]).tolist()
        self._host, self._device = memory.mapped(starts[-1]), memory.take(starts[-1])
        self._table_start = starts[3]
        self.rows, self.output_rows, self.first_rows, self.page_table = map(self._device.part, starts[:-1])
        rows, self._output_rows, self._first_rows, self._page_table = (
            section.view(np.int32) for section in np.split(self._host.bytes, starts[1:-1])
        )
        self._rows = rows[: words[0]].reshape(-1, _ROW_WORDS)

    def copy(self, rows: int) -> Copy:
        """Enough for any step of that many rows."""
        size = self._table_start + 4 * min(rows, self._sequences) * self._table_width
        return Copy(self._host.region.part(0, size), self._device)

    def write(self, batch: Batch) -> None:
        table, sequences, count = batch.page_table, batch.row_sequences, batch.rows
        before = batch.row_positions - batch.positions[sequences]
        states = batch.states[sequences] if len(batch.states) else 0
        adapters = batch.adapters[sequences] if len(batch.adapters) else 0
        after = batch.counts[sequences] - 1 - before
        columns = batch.tokens, batch.row_positions, sequences * table.shape[1], states, before, after, adapters
        for index, column in enumerate(columns):
            self._rows[:count, index] = column
        self._rows[count:, 1] = _UNUSED
        self._output_rows[: len(batch.output_rows)] = batch.output_rows
        self._first_rows[: len(table)] = batch.first_rows
        self._first_rows[len(table) :] = _UNUSED
        self._page_table[: table.size] = table.ravel()
