"""Runs each step as one submit of a command buffer, recorded once per bucket of batch sizes."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...batch import Batch, Limits
from ...errors import BackendError
from ...ops import Attention, Buffer
from ...program import Program
from ...shortlists import SHORTLISTS, Shortlists
from ...tensors import Bytes, Floats, Tensor, TensorSource
from ..bucket import Bucket
from .api import explained
from .commands import Commands, Copy, Work
from .gpu import Gpu, power_of_two_from
from .lowering import Lowering, bucket_size, stride_of
from .memory import Memory

# Operations a second of the slowest devices of each kind. A step's time is guessed from them, on the safe side.
_SLOW_SOFTWARE, _SLOW_INTEGRATED, _SLOW_DISCRETE, _SLOW_MATRIX_CORES = 2e9, 1e11, 1e12, 1e13


class _Task(NamedTuple):
    """What a command buffer is recorded for."""

    bucket: Bucket
    segment: int
    result: Buffer  # that goes to the host: the segment's own, or SHORTLISTS


class VulkanExecutable:
    def __init__(self, gpu: Gpu, program: Program, source: TensorSource, limits: Limits) -> None:
        self._gpu, self._program = gpu, program
        self._commands = Commands(gpu)
        self._memory = Memory(self._commands)
        self._release = weakref.finalize(self, _release, self._memory, self._commands)
        self._release.atexit = False  # another thread may be in the middle of a step
        self._work: dict[_Task, tuple[list[Work], float]] = {}  # with its operations
        self._recorded: dict[tuple[_Task, int], list[Any]] = {}
        self._operations_per_key = [  # for a row, and without regard to windows
            sum(4 * op.out.width for op in segment.ops if isinstance(op, Attention)) for segment in program.segments
        ]
        try:
            self._lowering = lowering = Lowering(program, source, limits, self._memory, self._commands)
            ends = {buffer for segment in program.segments for buffer in (segment.input, segment.result) if buffer}
            ends |= {SHORTLISTS} if program.gives_logits else set()
            self._mirrors = {buffer: self._memory.mapped(lowering.floats(buffer).size) for buffer in ends}
            for index, segment in enumerate(program.segments):
                lowering.work(lowering.largest, index)  # uploads and allocates, so that serving cannot run out
                self._submits(_Task(Bucket(1, int(segment.gives_logits)), index, segment.result), 0)
            self._memory.drop_staging()
        except BaseException:
            self.close()
            raise

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        return self._run(batch, hidden, segment, self._program.segments[segment].result)

    def run_shortlisted(self, batch: Batch, hidden: Floats | None) -> Shortlists:
        logits = self._program.result

        def whole_row(row: int) -> Floats:
            source, size = self._lowering.floats(logits), 4 * stride_of(logits)
            with explained():
                self._commands.do(Copy(source.part(row * size, size), self._mirrors[logits].region))
            return self._mirror(logits)[0].copy()

        return Shortlists(self._run(batch, hidden, 0, SHORTLISTS).view(np.int32), whole_row)

    def reload(self, tensor: Tensor) -> None:
        with explained():
            self._lowering.reload(tensor)

    def open_dock(self, size: int) -> Bytes:
        with explained():
            return self._lowering.open_dock(size)

    def close(self) -> None:
        self._release()

    def _run(self, batch: Batch, hidden: Floats | None, segment: int, result: Buffer) -> Floats:
        if not self._release.alive:
            raise BackendError("the model was closed: load it again")
        program = self._program.segments[segment]
        outputs = len(batch.output_rows) if program.gives_logits else 0
        task = _Task(Bucket(bucket_size(batch.rows), bucket_size(outputs)), segment, result)
        with explained():
            first, *rest = self._submits(task, int(batch.row_positions.sum(dtype=np.int64)))
            if segment == 0:
                self._lowering.step.write(batch)
            if program.input is not None:
                self._mirror(program.input)[: batch.rows] = hidden
            self._commands.run([first], list(self._copies(batch)) if segment == 0 else ())
            for recorded in rest:
                self._commands.run([recorded])
        # A copy, since the mirror's memory goes with `close`.
        return self._mirror(result)[: outputs if program.gives_logits else batch.rows].copy()

    def _mirror(self, buffer: Buffer) -> Floats:
        return self._mirrors[buffer].bytes.view(np.float32).reshape(-1, stride_of(buffer))[:, : buffer.width]

    def _copies(self, batch: Batch) -> Iterator[Copy]:
        for pools, copies in ((self._lowering.caches, batch.copies), (self._lowering.states, batch.state_copies)):
            for source, target in copies.tolist():
                for index, pool in enumerate(pools.values() if source != target else ()):
                    yield Copy(pool.item(source), pool.item(target), waits=index == 0)

    def _submits(self, task: _Task, keys: int) -> list[Any]:
        """One command buffer, unless a desktop's watchdog might take so long a step for a hang."""
        if task not in self._work:
            self._work[task] = self._lower(task)
        work, operations = self._work[task]
        seconds = (operations + keys * self._operations_per_key[task.segment]) / self._least_speed()
        parts = power_of_two_from(min(max(1, math.ceil(1000 * seconds / self._gpu.tuning.submit_ms)), len(work) or 1))
        if (task, parts) not in self._recorded:
            size = math.ceil(len(work) / parts)
            pieces = [work[start : start + size] for start in range(0, len(work), size)]
            self._recorded[task, parts] = [self._commands.record(piece) for piece in pieces]
        return self._recorded[task, parts]

    def _lower(self, task: _Task) -> tuple[list[Work], float]:
        bucket, segment, result = task
        program, lowering = self._program.segments[segment], self._lowering
        dispatches = lowering.work(bucket, segment)
        work: list[Work] = [lowering.step.copy(bucket.rows)] if segment == 0 else []
        if program.input is not None:
            source = self._mirrors[program.input].region.part(0, 4 * bucket.rows * stride_of(program.input))
            work.append(Copy(source, lowering.floats(program.input), waits=False))
        work += dispatches
        if size := 4 * bucket.rows_of(result) * stride_of(result):
            work += [lowering.shortlist(bucket.outputs)] if result == SHORTLISTS else []
            work.append(Copy(lowering.floats(result).part(0, size), self._mirrors[result].region))
        return work, sum(dispatch.operations for dispatch in dispatches)

    def _least_speed(self) -> float:
        if self._gpu.hardware.is_unified:
            return _SLOW_SOFTWARE if self._gpu.hardware.is_software else _SLOW_INTEGRATED
        return _SLOW_MATRIX_CORES if self._gpu.tuning.cooperative_matrices else _SLOW_DISCRETE


def _release(memory: Memory, commands: Commands) -> None:
    if not commands.gpu.has_failed:  # a hung device may still be using all of it
        memory.close()
        commands.close()
