"""What the GPU backends record their steps by."""

from typing import NamedTuple

from .. import ops


class Bucket(NamedTuple):
    """The sizes that a step is recorded for. Rows beyond a step's own hold leftovers, and are ignored."""

    rows: int
    outputs: int

    def rows_of(self, buffer: ops.Buffer) -> int:
        return self.outputs if buffer.per_output else self.rows
