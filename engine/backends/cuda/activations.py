"""Where a program's activations live on the GPU, and in which form."""

from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ... import ops
from ...batch import Limits
from ...units import round_up
from ..bucket import Bucket
from .launch import Layout, Sink
from .tiling import SPAN

FUSED_ROWS = 64  # up to here a product is bound by reading its weights, and matmul.cu does it


def bucket_size(rows: int) -> int:
    if rows <= FUSED_ROWS:
        return rows and 1 << (rows - 1).bit_length()
    return round_up(rows, 64 if rows <= 512 else 128)


class Activations:
    """Allocates each array once, when it is first asked for."""

    def __init__(self, program: ops.Program, limits: Limits) -> None:
        self.largest = Bucket(bucket_size(limits.rows), bucket_size(limits.sequences))
        self._arrays: dict[Any, Any] = {}
        # What only matmuls read is written as F16 straight away, and never exists as F32.
        self.halves: set[ops.Buffer] = set()
        floats = {program.input, program.result}
        for op in program.ops:
            if isinstance(op, ops.Norm | ops.SelectOutputs):
                floats.add(op.x)
            if isinstance(op, ops.Norm | ops.GatedMatmul | ops.Gate | ops.Attention | ops.DeltaNet) and not getattr(
                op, "accumulate", False
            ):
                self.halves.add(op.out)
            elif not isinstance(op, ops.RopeAndCache):
                floats.add(op.out)
        self.halves -= floats

    def floats(self, buffer: ops.Buffer) -> Any:
        return self.array((buffer, Layout.FLOATS), self.largest.rows_of(buffer) * buffer.width * 4)

    def sink(self, buffer: ops.Buffer, rows: int) -> Sink:
        if buffer in self.halves:
            return self.matmul_input(buffer, rows)
        return Sink(self.floats(buffer).data.ptr, buffer.width, Layout.FLOATS)

    def matmul_input(self, buffer: ops.Buffer, rows: int) -> Sink:
        if rows <= FUSED_ROWS:  # the padding stays zero
            layout, values = Layout.FRAGMENTS, FUSED_ROWS * round_up(buffer.width, SPAN)
        else:
            layout, values = Layout.HALVES, self.largest.rows_of(buffer) * buffer.width
        return Sink(self.array((buffer, layout), 2 * values).data.ptr, buffer.width, layout)

    def array(self, key: Any, size: int) -> Any:
        if key not in self._arrays:
            self._arrays[key] = cupy.zeros(size, np.uint8)
        return self._arrays[key]
