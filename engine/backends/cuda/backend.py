"""Runs each step as one CUDA graph, recorded once per bucket of batch sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ...batch import Batch, Limits
from ...errors import BackendError
from ...ops import Op, head_size_of
from ...program import Program
from ...shortlists import SHORTLIST_LEAST, SHORTLIST_MOST, SHORTLISTS, Shortlists
from ...tensors import Bytes, Floats, Tensor, TensorSource
from ..base import Device
from ..conversion import warn_of_conversions

try:
    import cupy  # pyright: ignore[reportMissingImports]
    import cupyx  # pyright: ignore[reportMissingImports]
except ImportError as error:
    raise BackendError(f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}): install it again") from None

from ..bucket import Bucket
from . import driver
from .activations import FUSED_ROWS, bucket_size
from .compiler import kernel
from .launch import Launch
from .lowering import Lowering
from .pools import Pools

_RESERVED_BYTES = 768 << 20  # for cuBLAS, expanded weights and graphs
_OVERLAP_CAPABILITY = 90
_MAX_HEAD_SIZE = 256  # a warp keeps a head's sums in its registers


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
        return head_size_of(op) <= _MAX_HEAD_SIZE

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "CudaExecutable":
        warn_of_conversions(program.tensors)
        with _explained(), cupy.cuda.Device(self.device.index):
            return CudaExecutable(self.device.index, program, source, limits)


class CudaExecutable:
    def __init__(self, device: int, program: Program, source: TensorSource, limits: Limits) -> None:
        self._program, self._gpu = program, cupy.cuda.Device(device)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._overlap = int(self._gpu.compute_capability) >= _OVERLAP_CAPABILITY
        self._graphs: dict[tuple[Bucket, int], Any] = {}
        with self._stream:
            self._lowering = lowering = Lowering(program, source, limits, self._stream)
            for index, segment in enumerate(program.segments):
                self._graph(Bucket(1, int(segment.gives_logits)), index)  # uploads every weight
            pages = [(array, cache.page_bytes) for cache, array in lowering.caches.items()]
            self._pages = Pools(pages, limits.pages, limits.host_pages)
            self._slots = Pools([(array, state.slot_bytes) for state, array in lowering.states.items()], limits.states)
        self._results = {
            buffer: cupyx.empty_pinned(
                (limits.sequences if buffer.per_output else limits.rows, buffer.width), np.float32
            )
            for buffer in {segment.result for segment in program.segments}
        }
        self._shortlists = cupyx.empty_pinned((limits.sequences, SHORTLISTS.width), np.int32)
        self._stream.synchronize()

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        program = self._program.segments[segment]
        result = self._results[program.result][: len(batch.output_rows) if program.gives_logits else batch.rows]
        with _explained(), self._gpu, self._stream:
            self._launch(batch, hidden, segment)
            return self._download(self._lowering.floats(program.result), result)

    def run_shortlisted(self, batch: Batch, hidden: Floats | None) -> Shortlists:
        buffer, table = self._program.result, self._shortlists[: len(batch.output_rows)]

        def whole_row(row: int) -> Floats:
            with _explained(), self._gpu:
                return self._download(logits, self._results[buffer][row], 4 * row * buffer.width)

        with _explained(), self._gpu, self._stream:
            self._launch(batch, hidden, 0)
            logits = self._lowering.floats(buffer)
            on_device = self._lowering.floats(SHORTLISTS)
            if len(table):
                function = kernel("shortlist.cu", "shortlist", LEAST=SHORTLIST_LEAST, MOST=SHORTLIST_MOST)
                Launch(function, (len(table),), 1024, (logits, buffer.width, on_device))(self._stream.ptr)
            return Shortlists(self._download(on_device, table), whole_row)

    def reload(self, tensor: Tensor) -> None:
        with _explained(), self._gpu, self._stream:
            try:
                self._lowering.reload(tensor)
            finally:
                self._stream.synchronize()

    def open_dock(self, size: int) -> Bytes:
        with _explained(), self._gpu:
            return self._lowering.open_dock(size)

    def close(self) -> None:
        if self._graphs:
            self._graphs.clear()
            with self._gpu:
                self._lowering.close()
                del self._lowering, self._pages, self._slots
                cupy.get_default_memory_pool().free_all_blocks()

    def _launch(self, batch: Batch, hidden: Floats | None, segment: int) -> None:
        if not self._graphs:
            raise BackendError("the model was closed: load it again")
        program = self._program.segments[segment]
        outputs = len(batch.output_rows) if program.gives_logits else 0
        graph = self._graph(Bucket(bucket_size(batch.rows), bucket_size(outputs)), segment)
        if segment == 0:
            self._begin_step(batch)
        if program.input is not None and hidden is not None:
            self._input = np.ascontiguousarray(hidden)  # must outlive the copy
            target = self._lowering.floats(program.input).data
            target.copy_from_host_async(self._input.ctypes.data, self._input.nbytes, self._stream)
        graph.launch(self._stream)

    def _download(self, array: Any, into: Any, offset: int = 0) -> Any:
        (array.data + offset).copy_to_host_async(into.ctypes.data, into.nbytes, self._stream)
        self._stream.synchronize()
        return into

    def _begin_step(self, batch: Batch) -> None:
        self._pages.copy(batch.copies, self._stream.ptr)
        self._slots.copy(batch.state_copies, self._stream.ptr)
        self._lowering.step.upload(batch, self._stream)

    def _graph(self, bucket: Bucket, segment: int) -> Any:
        if (bucket, segment) not in self._graphs:
            work = self._lowering.work(bucket, segment)
            # Overlap pays when kernels are short, and cuBLAS's do not take part in it.
            overlap = self._overlap and max(bucket) <= FUSED_ROWS
            self._stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                for index, item in enumerate(work):
                    item(self._stream.ptr, overlap and index > 0)
            finally:
                graph = self._stream.end_capture()
            self._graphs[bucket, segment] = graph
        return self._graphs[bucket, segment]
