"""Runs each step as one submit of a command buffer, recorded once per bucket of batch sizes."""

import math
import weakref
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.batch import Batch, Limits
from ...graph.ops import Attention, Buffer, ExpertFfn
from ...graph.program import Program
from ...graph.tensors import Tensor, TensorSource
from ...sampling.top_k import TOP_K
from ..gpu.host_experts import HostExperts
from ..gpu.recording import RecordingExecutable, Task
from .api import explained
from .commands import Commands, Copy, Dispatch, Work
from .gpu import Gpu, power_of_two_from
from .lowering import Lowering
from .memory import Memory
from .tiling import stride_of

# Operations a second of the slowest devices of each kind. A step's time is guessed from them, on the safe side.
_SLOW_SOFTWARE, _SLOW_INTEGRATED, _SLOW_DISCRETE, _SLOW_MATRIX_CORES = 2e9, 1e11, 1e12, 1e13


class _Part(NamedTuple):
    """Of a step, up to its end or to a layer whose experts are in host memory."""

    work: list[Work]
    operations: float  # without attention's, which depend on the step
    command_buffers: dict[int, list[Any]]  # by the number of submits that the work is cut into
    then: ExpertFfn | None


class VulkanExecutable(RecordingExecutable[list[_Part]]):
    def __init__(
        self, gpu: Gpu, program: Program, source: TensorSource, limits: Limits, host: HostExperts | None
    ) -> None:
        super().__init__(program)
        self._gpu = gpu
        self._commands = Commands(gpu)
        self._memory = Memory(self._commands)
        self._release = weakref.finalize(self, _release, self._memory, self._commands, host)
        self._release.atexit = False  # another thread may be in the middle of a step
        self._operations_per_key = [  # for a row, and without regard to windows
            sum(4 * op.out.width for op in segment.ops if isinstance(op, Attention)) for segment in program.segments
        ]
        try:
            self._lowering = lowering = Lowering(program, source, limits, self._memory, self._commands, host)
            ends = {buffer for segment in program.segments for buffer in (segment.input, segment.result) if buffer}
            ends |= {TOP_K} if program.gives_logits else set()
            self._mirrors = {buffer: self._memory.mapped(lowering.floats(buffer).size) for buffer in ends}
            for index in range(len(program.segments)):
                lowering.work(lowering.largest, index)  # uploads and allocates, so that serving cannot run out
            self.record_single_rows()
            self._memory.drop_staging()
        except BaseException:
            self.close()
            raise

    def on_device(self) -> AbstractContextManager[object]:
        return explained()

    def record(self, task: Task) -> list[_Part]:
        bucket, segment, result, has_input, _ = task
        program, lowering = self.program.segments[segment], self._lowering
        dispatches = lowering.work(bucket, segment)
        work: list[Work | ExpertFfn] = [lowering.step_upload(bucket.rows)] if self.program.takes_batch(segment) else []
        if program.input is not None and has_input:
            source = self._mirrors[program.input].region.part(0, 4 * bucket.rows * stride_of(program.input))
            work.append(Copy(source, lowering.floats(program.input), waits=False))
        work += dispatches
        if size := 4 * bucket.rows_of(result) * stride_of(result):
            work += [lowering.top_k(bucket.outputs)] if result == TOP_K else []
            work.append(Copy(lowering.floats(result).part(0, size), self._mirrors[result].region))
        stops, parts = [at for at, item in enumerate(work) if isinstance(item, ExpertFfn)], []
        for start, stop in pairwise([-1, *stops, len(work)]):
            own = [item for item in work[start + 1 : stop] if not isinstance(item, ExpertFfn)]
            operations = sum(item.operations for item in own if isinstance(item, Dispatch))
            then = next((item for item in work[stop : stop + 1] if isinstance(item, ExpertFfn)), None)
            parts.append(_Part(own, operations, {}, then))
            self._submits(parts[-1], 0)
        return parts

    def replay(self, recording: list[_Part], task: Task, batch: Batch, hidden: Floats | None, rows: int) -> Floats:
        keys, given = int(batch.row_positions.sum(dtype=np.int64)), self.program.segments[task.segment].input
        attention, experts = keys * self._operations_per_key[task.segment], self._lowering.stream
        if self.program.takes_batch(task.segment):
            self._lowering.step_buffer.write(batch)
        if given is not None and hidden is not None:
            self._mirror(given)[: batch.rows] = hidden
        copies = list(self._lowering.copies(batch)) if task.segment == 0 else []
        per_item = attention / max(1, sum(len(part.work) for part in recording))
        for part in recording:
            for recorded in self._submits(part, per_item * len(part.work)):
                self._commands.run([recorded], copies)
                copies = []
            if experts and part.then and task.bucket.rows > experts.host.cpu_rows:
                experts.fetch(part.then)
            elif experts and part.then:
                experts.compute(part.then, batch)
        return self._mirror(task.result)[:rows].copy()  # since the mirror's memory goes with `close`

    def read_logits(self, row: int) -> Floats:
        logits, size = self.program.result, 4 * stride_of(self.program.result)
        self._commands.do(Copy(self._lowering.floats(logits).part(row * size, size), self._mirrors[logits].region))
        return self._mirror(logits)[0].copy()

    def reload(self, tensor: Tensor) -> None:
        with explained():
            self._lowering.reload(tensor)

    def open_pinned_staging(self, size: int) -> Bytes:
        with explained():
            return self._lowering.open_pinned_staging(size)

    def release(self) -> None:
        self._release()

    def _mirror(self, buffer: Buffer) -> Floats:
        return self._mirrors[buffer].bytes.view(np.float32).reshape(-1, stride_of(buffer))[:, : buffer.width]

    def _submits(self, part: _Part, attention_operations: float) -> list[Any]:
        """One command buffer, unless a desktop's watchdog might take so long a step for a hang."""
        work, operations, command_buffers, _ = part
        seconds = (operations + attention_operations) / self._least_speed()
        parts = power_of_two_from(min(max(1, math.ceil(1000 * seconds / self._gpu.tuning.submit_ms)), len(work) or 1))
        if parts not in command_buffers:
            size = max(1, math.ceil(len(work) / parts))
            command_buffers[parts] = [self._commands.record(work[at : at + size]) for at in range(0, len(work), size)]
        return command_buffers[parts]

    def _least_speed(self) -> float:
        if self._gpu.hardware.is_unified:
            return _SLOW_SOFTWARE if self._gpu.hardware.is_software else _SLOW_INTEGRATED
        return _SLOW_MATRIX_CORES if self._gpu.tuning.cooperative_matrices else _SLOW_DISCRETE


def _release(memory: Memory, commands: Commands, host: HostExperts | None) -> None:
    if not commands.gpu.has_failed:  # a hung device may still be using all of it
        memory.close()
        commands.close()
        if host:
            host.close()
