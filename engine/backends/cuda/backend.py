"""Runs each step as one CUDA graph, recorded once per bucket of batch sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ...arrays import Bytes, Floats
from ...errors import BackendError
from ...graph.batch import Batch, Limits
from ...graph.ops import Buffer, CacheOp, Op
from ...graph.program import Program
from ...graph.tensors import Tensor, TensorSource
from ...sampling.top_k import TOP_K
from ..base import Device

try:
    import cupy  # pyright: ignore[reportMissingImports]
    import cupyx  # pyright: ignore[reportMissingImports]
except ImportError as error:
    raise BackendError(f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}): install it again") from None

from ..gpu.recording import RecordingExecutable, Task
from . import driver
from .activations import FUSED_ROWS
from .compiler import kernel
from .lowering import Lowering
from .sources import attention_team

_RESERVED_BYTES = 768 << 20  # for cuBLAS, expanded weights and graphs
_OVERLAP_CAPABILITY = 90


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise BackendError("the GPU is out of memory: lower the context, set --memory, or add a worker") from None
    except (RuntimeError, OSError, cupy.cuda.compiler.CompileException) as error:
        raise BackendError(f"CUDA failed ({' '.join(str(error).split())[:300]}): try --backend cpu") from None


class CudaBackend:
    efficient_rows = 512
    max_rows = 2048
    nominal_speed = 400e9

    def __init__(self, device: Device) -> None:
        with _explained(), cupy.cuda.Device(device.index) as gpu:
            kernel("rowwise.cu", "rms_norm")  # proves that NVRTC works, while another backend can still be chosen
            driver.yield_while_waiting(device.index)
            self.device = replace(device, memory=max(0, gpu.mem_info[0] - _RESERVED_BYTES))

    def supports(self, op: Op) -> bool:
        if not isinstance(op, CacheOp):
            return True
        step = 16 * attention_team(op.cache)  # the warps of a team take equal parts of a head
        return op.cache.head_size % step == op.cache.value_size % step == 0

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "CudaExecutable":
        with _explained(), cupy.cuda.Device(self.device.index):
            return CudaExecutable(self.device.index, program, source, limits)


class CudaExecutable(RecordingExecutable[Any]):
    """A recording is a CUDA graph."""

    def __init__(self, device: int, program: Program, source: TensorSource, limits: Limits) -> None:
        super().__init__(program)
        self._gpu, self._stream = cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True)
        self._overlap = int(self._gpu.compute_capability) >= _OVERLAP_CAPABILITY
        with self._stream:
            self._lowering = Lowering(program, source, limits, self._stream)
            self.record_single_rows()
        self._results = {
            buffer: cupyx.empty_pinned(
                (limits.sequences if buffer.per_output else limits.rows, buffer.width), np.float32
            )
            for buffer in {TOP_K, *(segment.result for segment in program.segments)}
        }
        self._stream.synchronize()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with _explained(), self._gpu, self._stream:
            yield

    def record(self, task: Task) -> Any:
        work = self._lowering.work(task.bucket, task.segment)
        if task.result == TOP_K and task.bucket.outputs:
            work.append(self._lowering.top_k(task.bucket.outputs))
        # Overlap pays when kernels are short, and cuBLAS's do not take part in it.
        overlap = self._overlap and max(task.bucket) <= FUSED_ROWS
        self._stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
        try:
            for index, item in enumerate(work):
                item(self._stream.ptr, overlap and index > 0)
        finally:
            graph = self._stream.end_capture()
        return graph

    def replay(self, recording: Any, task: Task, batch: Batch, hidden: Floats | None, rows: int) -> Floats:
        lowering, given = self._lowering, self.program.segments[task.segment].input
        if task.segment == 0:
            for group, source, target in batch.copies.tolist():
                lowering.copiers[group].copy(source, target, self._stream.ptr)
            lowering.upload_step(batch, self._stream)
        if given is not None and hidden is not None:
            hidden = np.ascontiguousarray(hidden)  # must outlive the copy
            lowering.floats(given).data.copy_from_host_async(hidden.ctypes.data, hidden.nbytes, self._stream)
        recording.launch(self._stream)
        return self._download(task.result, 0, rows)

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
            self._lowering.close()
            del self._lowering
            cupy.get_default_memory_pool().free_all_blocks()

    def _download(self, buffer: Buffer, first_row: int, end_row: int) -> Floats:
        rows, on_device = self._results[buffer][first_row:end_row], self._lowering.floats(buffer).data
        (on_device + 4 * first_row * buffer.width).copy_to_host_async(rows.ctypes.data, rows.nbytes, self._stream)
        self._stream.synchronize()
        return rows
