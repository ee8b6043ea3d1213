"""Runs each step as one submit of a list of dispatches, which is recorded once per bucket of batch sizes."""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ...arrays import Bytes, Floats
from ...errors import BackendError
from ...graph.batch import Batch, Limits
from ...graph.ops import Attention, Buffer
from ...graph.program import PoolOwner, Program
from ...graph.tensors import Tensor, TensorSource
from ...sampling.top_k import TOP_K, TOP_K_MOST, TopK
from ..gpu.recording import RecordingExecutable, Task
from ..gpu.step_buffer import Tiling
from .attention import plan_attention
from .gpu import Copy, Gpu, Write
from .lowering import Lowering
from .memory import Memory, stride_of
from .resources import Resources
from .sources import with_constant_sizes
from .tuning import Tuning


class _Recording(NamedTuple):
    number: int
    tilings: set[Tiling]  # that the step buffer must have


class WebGpuExecutable(RecordingExecutable[_Recording]):
    def __init__(self, gpu: Gpu, tuning: Tuning, program: Program, source: TensorSource, limits: Limits) -> None:
        super().__init__(program)
        self._gpu, self._tuning, self._memory = gpu, tuning, Memory(gpu, tuning.binding_kib << 10)
        self._release = weakref.finalize(self, self._memory.close)
        self._release.atexit = False  # another thread may be in the middle of a step
        self._on_host: dict[tuple[PoolOwner, int], Bytes] = {}  # offloaded pages
        try:
            tilings = self._tilings(1) | self._tilings(tuning.vector_limit + 1)
            self._resources = resources = Resources(self._memory, tuning, program, source, limits, tilings)
            # Everything is uploaded and allocated now, so that serving cannot run out.
            lowering = Lowering(resources, resources.largest)
            for op in program.ops:
                list(lowering.lower(op))
            for buffer in (*program.buffers, *[TOP_K] * program.gives_logits):
                resources.floats(buffer)
            largest_item = max((pool.item_bytes for pool in resources.pools.values()), default=0)
            self._between = self._memory.take(largest_item)  # WebGPU does not copy within a buffer
            self.record_single_rows()
        except BaseException:
            self.close()
            raise

    def on_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def record(self, task: Task) -> _Recording:
        lowering = Lowering(self._resources, task.bucket)
        dispatches = [one for op in self.program.segments[task.segment].ops for one in lowering.lower(op)]
        if task.result == TOP_K and task.bucket.outputs:
            dispatches.append(lowering.top_k(self.program.result))
        if task.bucket.rows == 1 and self._tuning.constant_sizes and not self._gpu.abilities.is_browser:
            dispatches = list(map(with_constant_sizes, dispatches))
        self._memory.owned.append(number := self._gpu.record(dispatches))
        return _Recording(number, self._tilings(task.bucket.rows))

    def replay(self, recording: _Recording, task: Task, batch: Batch, hidden: Floats | None, rows: int) -> Floats:
        resources, given, writes = self._resources, self.program.segments[task.segment].input, []
        if self.program.takes_batch(task.segment):
            size = resources.step_buffer.write(batch, recording.tilings)
            writes.append(Write(resources.batch.part(0, size), resources.step_buffer.words.view(np.uint8)[:size]))
        if given is not None and hidden is not None:
            padding = stride_of(given) - given.width
            padded = np.pad(hidden, ((0, 0), (0, padding))) if padding else np.ascontiguousarray(hidden)
            writes.append(Write(resources.floats(given).part(0, padded.nbytes), padded.reshape(-1).view(np.uint8)))
        copies = self._copies(batch) if task.segment == 0 and len(batch.copies) else []
        result = resources.floats(task.result).part(0, 4 * rows * stride_of(task.result))
        return _as_rows(self._gpu.run(writes, copies, recording.number, result), task.result)

    def run_top_k(self, batch: Batch, hidden: Floats | None) -> TopK:
        """The sampler trusts the lists, and a tab could send anything."""
        lists = super().run_top_k(batch, hidden)
        words = lists.table.view(np.uint32)
        if len(lists) and (
            words[:, 0].max() > TOP_K_MOST or words[:, 1 : 1 + TOP_K_MOST].max() >= self.program.result.width
        ):
            raise BackendError("the GPU named tokens outside the vocabulary: update its driver, and please report it")
        return lists

    def read_logits(self, row: int) -> Floats:
        logits, size = self.program.result, 4 * stride_of(self.program.result)
        return _as_rows(self._gpu.run([], [], None, self._resources.floats(logits).part(row * size, size)), logits)[0]

    def reload(self, tensor: Tensor) -> None:
        self._resources.weights.reload(tensor)

    def release(self) -> None:
        self._release()

    def _tilings(self, rows: int) -> set[Tiling]:
        return {plan_attention(self._tuning, op, rows).tiling for op in self.program.ops if isinstance(op, Attention)}

    def _copies(self, batch: Batch) -> list[Copy]:
        """Of pages and states. One that crosses to or from the host is made at once, after those before it."""
        resources, nothing = self._resources, self._between.part(0, 0)
        copies: list[Copy] = []
        for group, source, target in batch.copies.tolist():
            for owner, size in resources.pool_sizes.items():
                if size.group != group or source == target:
                    continue
                pool, between = resources.pools[owner], self._between.part(0, size.item_bytes)
                if max(source, target) < size.on_device:
                    copies += Copy(pool.item(source), between), Copy(between, pool.item(target))
                    continue
                if source < size.on_device:
                    page, copies = self._gpu.run([], copies, None, pool.item(source)), []
                else:
                    page = self._on_host.get((owner, source), np.zeros(size.item_bytes, np.uint8))
                if target < size.on_device:
                    if copies:
                        self._gpu.run([], copies, None, nothing)
                    _, copies = self._gpu.run([Write(pool.item(target), page)], [], None, nothing), []
                else:
                    self._on_host[owner, target] = page
        return copies


def _as_rows(data: Bytes, buffer: Buffer) -> Floats:
    return data.view(np.float32).reshape(-1, stride_of(buffer))[:, : buffer.width]
