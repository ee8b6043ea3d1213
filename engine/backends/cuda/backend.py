"""Runs each step as one CUDA graph, recorded once per bucket of batch sizes."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Bytes, Floats, Ints
from ...errors import BackendError
from ...graph.batch import Batch, Limits
from ...graph.ops import Buffer, CacheOp, ExpertFfn, Op
from ...graph.program import Program
from ...graph.tensors import Tensor, TensorSource
from ...graph.training_program import TrainingProgram
from ...sampling.on_device import DRAW, DRAWN
from ...sampling.top_k import TOP_K
from ..base import Device

try:
    import cupy  # pyright: ignore[reportMissingImports]
    import cupyx  # pyright: ignore[reportMissingImports]
except ImportError as error:
    raise BackendError(f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}): install it again") from None

from ..gpu.host_experts import HostExperts
from ..gpu.recording import RecordingExecutable, Task
from ..host import available_memory
from . import driver
from .activations import FUSED_ROWS
from .card import current_card
from .compiler import compile_together, kernel
from .launch import Launch
from .lowering import Lowering
from .matmuls import Work
from .sources import attention_team
from .training import CudaTraining

_RESERVED_BYTES = 768 << 20  # for cuBLAS, expanded weights and graphs


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise BackendError("the GPU is out of memory: lower the context, set --memory, or add a worker") from None
    except (RuntimeError, OSError, cupy.cuda.compiler.CompileException) as error:
        raise BackendError(f"CUDA failed ({' '.join(str(error).split())[:300]}): try --backend cpu") from None


class CudaBackend:
    max_rows = 2048
    nominal_speed = 400e9

    def __init__(self, device: Device) -> None:
        with _explained(), cupy.cuda.Device(device.index) as gpu:
            _ = kernel(
                "rowwise.cu", "rms_norm"
            ).function  # proves that NVRTC works, while another backend can still be chosen
            driver.yield_while_waiting(device.index)
            # Where the memory is the host's, CUDA takes the page cache for used, and leaves nothing to the system.
            free = available_memory() if device.uses_host_memory else gpu.mem_info[0]
            self.device = replace(device, memory=max(0, free - _RESERVED_BYTES))

    def supports(self, op: Op) -> bool:
        if not isinstance(op, CacheOp):
            return True
        step = 16 * attention_team(op.cache)  # the warps of a team take equal parts of a head
        return op.cache.head_size % step == op.cache.value_size % step == 0

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "CudaExecutable":
        return self.compile_beside(None, program, source, limits)

    def compile_beside(
        self, host: HostExperts | None, program: Program, source: TensorSource, limits: Limits
    ) -> "CudaExecutable":
        with _explained(), cupy.cuda.Device(self.device.index):
            return CudaExecutable(self.device.index, program, source, limits, host)

    def compile_training(self, program: TrainingProgram, source: TensorSource) -> CudaTraining:
        with _explained(), cupy.cuda.Device(self.device.index):
            return CudaTraining(self.device.index, program, source, _explained)


class _Recording(NamedTuple):
    graphs: list[Any]  # one, and another after each layer whose experts are streamed
    streamed: list[ExpertFfn]
    on_host: tuple[ExpertFfn, ...]  # that the CPU computes while the graph runs


class CudaExecutable(RecordingExecutable[_Recording]):
    def __init__(
        self, device: int, program: Program, source: TensorSource, limits: Limits, host: HostExperts | None
    ) -> None:
        super().__init__(program)
        self._gpu, self._stream = cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True)
        self._side_stream = cupy.cuda.Stream(non_blocking=True)
        with self._stream:
            self._lowering = Lowering(program, source, limits, self._stream, host)
            try:
                self.record_single_rows()
            except BaseException:
                self.close()
                raise
        self._results = {
            buffer: cupyx.empty_pinned(
                (limits.sequences if buffer.per_output else limits.rows, buffer.width), np.float32
            )
            for buffer in {TOP_K, *(segment.result for segment in program.segments)}
        }
        self._draws = cupyx.empty_pinned(limits.sequences * DRAW.itemsize, np.uint8).view(DRAW)
        self._uploaded_draws = 0
        self._drawn = cycle([cupyx.empty_pinned(limits.sequences, np.int32) for _ in range(2)])
        self._drawing: deque[tuple[Any, Ints]] = deque()  # of each step under way: the event of its end, and its tokens
        self._stream.synchronize()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with _explained(), self._gpu, self._stream:
            yield

    def is_prompt(self, batch: Batch) -> bool:
        return batch.rows > max(FUSED_ROWS, 2 * len(batch.counts))

    def overlaps(self, task: Task) -> bool:
        """Overlapping launches pay when kernels are short, and cuBLAS's do not take part in it."""
        return current_card().overlaps_launches and max(task.bucket) <= FUSED_ROWS

    def record(self, task: Task) -> _Recording:
        parts: list[list[Work]] = [[]]
        streamed, stream = [], self._lowering.stream
        for item in self._lowering.work(task):
            if isinstance(item, ExpertFfn):
                streamed.append(item)
                parts.append([])
            else:
                parts[-1].append(item)
        own = self.program.segments[task.segment].ops if stream and not streamed else ()
        on_host = tuple(op for op in own if isinstance(op, ExpertFfn) and stream and op in stream.host.layers)
        return _Recording([self._capture(work, self.overlaps(task)) for work in parts], streamed, on_host)

    def replay(self, recording: _Recording, task: Task, batch: Batch, hidden: Floats | None, rows: int) -> Floats:
        self._start(recording, task, batch, hidden)
        return self._download(task.result, 0, rows)

    def start_drawing(self, batch: Batch, hidden: Floats | None, draws: np.ndarray) -> None:
        task, pinned = self.task_for(batch, hidden, 0, DRAWN), self._draws[: len(draws)]
        with self.on_device():
            self._latest = self.recording_of(task), len(draws)
            if pinned.tobytes() != draws.tobytes() or len(draws) > self._uploaded_draws:
                pinned[:], self._uploaded_draws = draws, len(draws)
                self._lowering.draws.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, self._stream)
            self._start(self._latest[0], task, batch, hidden)
            self._fetch_drawn()

    def draw_again(self) -> None:
        with self.on_device():
            self._latest[0].graphs[0].launch(self._stream)
            self._fetch_drawn()

    def drawn(self) -> Ints:
        event, tokens = self._drawing.popleft()
        with self.on_device():
            event.synchronize()
        return tokens.copy()

    def read_logits(self, row: int) -> Floats:
        return self._download(self.program.result, row, row + 1)[0]

    def reload(self, tensor: Tensor) -> None:
        with self.on_device():
            try:
                self._lowering.reload(tensor)
            finally:
                self._stream.synchronize()

    def open_pinned_staging(self, size: int) -> Bytes:
        with self.on_device():
            return self._lowering.open_pinned_staging(size)

    def release(self) -> None:
        with self._gpu:
            with suppress(RuntimeError):  # a step may still be under way
                self._stream.synchronize()
            self._lowering.close()
            del self._lowering
            cupy.get_default_memory_pool().free_all_blocks()

    def _capture(self, work: list[Work], overlap: bool) -> Any:
        compile_together(item.kernel for item in work if isinstance(item, Launch))
        self._stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
        try:
            latest = None  # the event of the main stream at the latest early launch
            for index, item in enumerate(work):
                if isinstance(item, Launch) and item.is_early:
                    before, latest = latest, self._stream.record()
                    self._side_stream.wait_event(before or latest)
                    item(self._side_stream.ptr)
                    self._stream.wait_event(self._side_stream.record())
                else:
                    item(self._stream.ptr, overlap and index > 0)
        finally:
            graph = self._stream.end_capture()
        return graph

    def _start(self, recording: _Recording, task: Task, batch: Batch, hidden: Floats | None) -> None:
        lowering, given, experts = self._lowering, self.program.segments[task.segment].input, self._lowering.stream
        if experts and recording.streamed:
            experts.fetch(recording.streamed[0])
        if self.program.takes_batch(task.segment):
            for group, source, target in batch.copies.tolist():
                lowering.copiers[group].copy(source, target, self._stream.ptr)
            lowering.upload_step(batch, task.is_prompt, self._stream)
        if given is not None and hidden is not None:
            self._input = hidden = np.ascontiguousarray(hidden)  # must outlive the copy
            lowering.floats(given).data.copy_from_host_async(hidden.ctypes.data, hidden.nbytes, self._stream)
        if experts and recording.on_host:
            experts.host.exchange.flags[:] = 0
            try:
                recording.graphs[0].launch(self._stream)
                _ = self._stream.done  # on Windows, work waits in a queue until the stream is asked about
                experts.host.serve(recording.on_host, batch)
            except BaseException:  # the GPU must neither wait for ever, nor still be waiting in the next step
                experts.host.exchange.release()
                self._stream.synchronize()
                raise
            return
        recording.graphs[0].launch(self._stream)
        for graph, op, following in zip_longest(recording.graphs[1:], recording.streamed, recording.streamed[1:]):
            assert experts and op
            experts.retile(op)
            graph.launch(self._stream)
            if following:
                experts.fetch(following)

    def _fetch_drawn(self) -> None:
        tokens = next(self._drawn)[: self._latest[1]]
        self._lowering.floats(DRAWN).data.copy_to_host_async(tokens.ctypes.data, tokens.nbytes, self._stream)
        self._drawing.append((self._stream.record(), tokens))

    def _download(self, buffer: Buffer, first_row: int, end_row: int) -> Floats:
        rows, on_device = self._results[buffer][first_row:end_row], self._lowering.floats(buffer).data
        (on_device + 4 * first_row * buffer.width).copy_to_host_async(rows.ctypes.data, rows.nbytes, self._stream)
        self._stream.synchronize()
        return rows
