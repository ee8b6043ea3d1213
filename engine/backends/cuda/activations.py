"""Where a program's activations live on the GPU, and in which form."""

from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...graph import ops
from ...graph.batch import Limits
from ...graph.program import Program
from ...graph.tensors import TensorSource, read_floats
from ...units import ceil_div, round_up
from ..gpu.recording import Bucket
from .compiler import kernel
from .launch import BufferView, Launch, Layout
from .tiling import SPAN

FUSED_ROWS = 64  # up to here a product is bound by reading its weights, and matmul.cu does it
_F16_MAX = 65504


class Activations:
    """Allocates each array once, when it is first asked for."""

    def __init__(self, program: Program, source: TensorSource, limits: Limits) -> None:
        self.largest = Bucket.largest(limits)
        self._arrays: dict[Any, Any] = {}
        self.halves = _only_ever_halves(program, source)
        self._read_by_experts = {x for op in program.ops if isinstance(op, ops.ExpertFfn) for x in (op.x, op.gated)}

        # An op may write two operands that can overflow: its input as F16, and its result.
        operands = sum(2 + (op.used if isinstance(op, ops.ExpertFfn) else 0) for op in program.ops)
        self._peaks = self.array("peaks", 4 * operands * max(self.largest))
        self.begin_segment()

    def begin_segment(self) -> None:
        self._used_peaks = 0
        self._operands: dict[ops.Buffer, BufferView] = {}  # as last written, if they can overflow

    def clear_peaks(self) -> list[Launch]:
        """What must come before the launches of the segment that has just been lowered."""
        grid, arguments = (ceil_div(self._used_peaks, 1024),), (self._peaks, self._used_peaks)
        return [Launch(kernel("rowwise.cu", "clear_peaks"), grid, 256, arguments)] if self._used_peaks else []

    def floats(self, buffer: ops.Buffer) -> Any:
        return self.array((buffer, Layout.FLOATS), self.largest.rows_of(buffer) * buffer.width * 4)

    def destination(self, buffer: ops.Buffer, rows: int, may_overflow: bool = False) -> BufferView:
        """Where an op writes `buffer`. The results of norms and of attention cannot overflow F16."""
        if buffer in self.halves:
            return self.operand(buffer, rows, may_overflow)
        return BufferView(self.floats(buffer).data.ptr, buffer.width, Layout.FLOATS)

    def operand(self, buffer: ops.Buffer, rows: int, may_overflow: bool) -> BufferView:
        """Where to write the F16 form of `buffer` that the next products read."""
        self._operands.pop(buffer, None)
        if may_overflow:
            self._operands[buffer] = self.guarded(self.matmul_input(buffer, rows), buffer, rows)
        return self.matmul_input(buffer, rows)

    def matmul_input(self, buffer: ops.Buffer, rows: int) -> BufferView:
        if buffer in self._operands:
            return self._operands[buffer]
        layout = Layout.FRAGMENTS if rows <= FUSED_ROWS else Layout.HALVES
        return BufferView(self.array((buffer, layout), self._half_bytes(buffer, layout)).data.ptr, buffer.width, layout)

    def guarded(self, halves: BufferView, buffer: ops.Buffer, rows: int) -> BufferView:
        """`halves` with room to note overflow in each of its `rows`: see `BufferView` in common.cuh."""
        peaks, self._used_peaks = self._peaks.data.ptr + 4 * self._used_peaks, self._used_peaks + rows
        spare = None
        if halves.layout == Layout.FRAGMENTS or buffer in self._read_by_experts:
            spare = self.array((buffer, halves.layout, "spare"), self._half_bytes(buffer, halves.layout)).data.ptr
        return BufferView(halves.data, halves.width, halves.layout, peaks, self.floats(buffer).data.ptr, spare)

    def note_rescaled(self, buffer: ops.Buffer) -> None:
        """The F16 form of `buffer` has been divided by its units in place."""
        x = self._operands[buffer]
        self._operands[buffer] = BufferView(x.data, x.width, x.layout, x.peaks)

    def _half_bytes(self, buffer: ops.Buffer, layout: int) -> int:
        if layout == Layout.FRAGMENTS:  # the padding stays zero
            return 2 * FUSED_ROWS * round_up(buffer.width, SPAN)
        return 2 * self.largest.rows_of(buffer) * buffer.width

    def array(self, key: Any, size: int) -> Any:
        if key not in self._arrays:
            self._arrays[key] = cupy.zeros(size, np.uint8)
        return self._arrays[key]


def _only_ever_halves(program: Program, source: TensorSource) -> set[ops.Buffer]:
    """What only products read is written as F16 straight away, if all its writers can, and never exists as F32."""
    floats = {end for segment in program.segments for end in (segment.input, segment.result)}
    for op in program.ops:
        writes_halves = isinstance(op, ops.GatedMatmul | ops.Gate | ops.Attention | ops.DeltaNet) or (
            isinstance(op, ops.Norm) and _stays_within_f16(op, source)
        )
        floats.update(op.flow.reads, op.flow.writes[writes_halves:])
    return set(program.buffers) - floats


def _stays_within_f16(op: ops.Norm, source: TensorSource) -> bool:
    """No normed value exceeds the root of the width. matvec.cu norms by spans."""
    return float(np.abs(read_floats(source, op.weight)).max()) * max(op.x.width, SPAN) ** 0.5 <= _F16_MAX
