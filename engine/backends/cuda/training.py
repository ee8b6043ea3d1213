"""Runs a training program on CUDA, op by op. A micro-batch takes long enough to hide the launches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any, assert_never

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...arrays import Floats
from ...graph import training_ops as t
from ...graph.tensors import TensorSource
from ...graph.training_ops import Rows
from ...graph.training_program import RowTables, TrainingProgram, rope_table
from ...units import round_up
from ..training_workspace import cuda_workspace_bytes
from . import training_abi as abi
from .cublas import Block
from .launch import address
from .training_attention import attend
from .training_launcher import Launcher
from .training_linear import Linears
from .weights import Weights

_TABLES = "tokens", "positions", "first_rows", "counts", "token_jobs", "job_tokens", "piece_tokens", "targets"


class CudaTraining:
    def __init__(
        self,
        device: int,
        program: TrainingProgram,
        source: TensorSource,
        explained: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`explained` turns CUDA's errors into ours."""
        self._program, self._explained = program, explained
        self._gpu, self._stream = cupy.cuda.Device(device), cupy.cuda.Stream(non_blocking=True)
        with self._on_device():
            self._launcher = Launcher(self._stream.ptr, cuda_workspace_bytes(program))
            self._weights = weights = Weights(source, self._stream)
            self._memory = cupy.empty(program.floats, np.float32)
            self._gradients = cupy.zeros(program.parameters, np.float32)
            self._parameters = cupy.empty(program.parameters * self._launcher.operand_bytes, np.uint8)
            self._linears = Linears(
                self._launcher, weights, source, self._parameters.data.ptr, self._gradients.data.ptr
            )
            self._rope_table = cache(lambda rope: cupy.asarray(rope_table(rope, source, program.sizes.longest)))
            for weight in program.matrices:
                self._linears.matrix(weight)
            self._stream.synchronize()
        self._tables: dict[str, Any] = {}  # on the device
        self._uploaded: RowTables | None = None

    def run(self, ops: range, slot: int, tables: RowTables) -> None:
        with self._on_device():
            if tables is not self._uploaded:
                self._uploaded, upload = tables, self._weights.staging.upload
                arrays = {name: getattr(tables, name) for name in _TABLES}
                self._tables = {name: upload(array.view(np.uint8)) for name, array in arrays.items() if array.size}
            for op in self._program.ops[ops.start : ops.stop]:
                assert not isinstance(op, t.HostOp)
                self._launcher.start_op()
                self._launch(op, slot, tables)

    def read(self, view: t.View, slot: int, rows: int) -> Floats:
        values = np.empty((rows, view.value.width), np.float32)
        with self._on_device():
            self._download(self._memory.data + 4 * self._program.offset(view.value, slot), values)
        return values[:, view.start : view.start + view.width]

    def write(self, view: t.View, slot: int, values: Floats) -> None:
        with self._on_device():
            source = self._upload(values)
            x = abi.View(source.data.ptr, view.size, view.size, 1)
            self._launcher.rows(
                "sum", abi.RowOp(x=x, out=self._view(view._replace(adds=False), slot), scale=1, rows=len(values))
            )

    def set_parameters(self, parameters: Floats) -> None:
        with self._on_device():
            source = self._upload(parameters) if len(parameters) else None
            for lora in self._program.loras:
                start, size = lora.offset * self._launcher.operand_bytes, (lora.end - lora.offset) // lora.rank
                out = Block(self._parameters.data.ptr + start, self._launcher.operand_bytes, lora.rank, size, size)
                x = abi.View(address(source) + 4 * lora.offset, size, size, 1)  # pyright: ignore[reportOptionalOperand]
                self._launcher.operands(x, lora.rank, out=out)

    def take_gradients(self) -> Floats:
        taken = np.empty(self._program.parameters, np.float32)
        if len(taken):
            with self._on_device():
                self._download(self._gradients.data, taken)
                self._gradients.data.memset_async(0, taken.nbytes, self._stream)
        return taken

    def close(self) -> None:
        with self._gpu:
            with suppress(RuntimeError):  # the device may have failed
                self._stream.synchronize()
            self._launcher.cublas.close()
            vars(self).clear()
            cupy.get_default_memory_pool().free_all_blocks()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._explained(), self._gpu, self._stream:
            yield

    def _upload(self, values: Floats) -> Any:
        return self._weights.staging.upload(np.ascontiguousarray(values).view(np.uint8))

    def _download(self, pointer: Any, values: Floats) -> None:
        pointer.copy_to_host_async(values.ctypes.data, values.nbytes, self._stream)
        self._stream.synchronize()

    def _view(self, view: t.View, slot: int) -> abi.View:
        data = self._memory.data.ptr + 4 * (self._program.offset(view.value, slot) + view.start)
        return abi.View(data, view.value.width, view.size, view.groups, view.step, view.adds)

    def _launch(self, op: t.DeviceOp, slot: int, tables: RowTables) -> None:
        forward = op.forward if isinstance(op, t.AttentionBackward | t.DeltaRuleBackward) else op
        views = {name: self._view(view, slot) for name, view in (forward.views | op.views).items()}
        launcher, weights = self._launcher, self._weights

        def table(name: str) -> int:
            return self._tables[name].data.ptr

        def rows(name: str, kind: Rows | None = None, **settings: object) -> None:
            named = {{"dx": "out", "logits": "x"}.get(key, key): view for key, view in views.items()}
            count = tables.rows(op.writes[0].rows if kind is None else kind)
            launcher.rows(name, abi.RowOp(**named, **settings, rows=count))

        match op:
            case t.Lookup():
                matrix = self._linears.matrix(op.table)
                arguments = matrix.tiles, matrix.spans, self._tables["tokens"], views["out"], op.scale
                launcher.launch(
                    "train_unpack.cu", "look_up", (len(tables.tokens),), 64, *arguments, FORMAT=matrix.format.name
                )
            case t.Linear():
                self._linears.forward(op, views["x"], views["out"], tables)
            case t.LinearBackward():
                self._linears.backward(op, views, tables)
            case t.Norm() | t.NormBackward():
                kernel = "group_norm" if isinstance(op, t.Norm) else "norm_backward"
                rows(kernel, weights=address(weights.vector(op.weight)), scale=op.scale, epsilon=op.epsilon)
            case t.Rotate():
                settings = {"choice": op.rope.half_split, "count": op.rope.dimensions // 2, "is_back": op.is_back}
                rows("turn_pairs", weights=address(self._rope_table(op.rope)), table=table("positions"), **settings)
            case t.Sum():
                rows("sum", scale=weights.scalar(op.scale))
            case t.Gate() | t.GateBackward():
                rows("curve_gate" if isinstance(op, t.Gate) else "gate_backward", choice=op.curve)
            case t.ScaleRows():
                rows("scale_rows")
            case t.RowDots():
                rows("row_dots")
            case t.Gather():
                rows("gather", table=table("job_tokens" if op.out.value.rows == Rows.JOBS else "piece_tokens"), count=1)
            case t.Scatter() if op.x.value.rows == Rows.JOBS:
                rows("gather", table=table("token_jobs"), count=len(tables.token_jobs) // len(tables.tokens))
            case t.Scatter():
                rows("scatter", Rows.PIECE, table=table("piece_tokens"))
            case t.Convolve():
                taps = address(weights.vector(op.taps))
                rows("convolve_tokens", weights=taps, table=table("positions"), is_back=op.is_back)
            case t.CrossEntropy():
                rows("cross_entropy", table=table("targets"), scale=op.cap)
            case t.Attention() | t.AttentionBackward():
                assert isinstance(forward, t.Attention)
                attend(launcher, forward, views, self._program.sizes, tables, table("positions"))
            case t.DeltaRule() | t.DeltaRuleBackward():
                assert isinstance(forward, t.DeltaRule)
                memory = {name: address(weights.vector(getattr(forward, name))) for name in ("decay", "bias")}
                described = abi.DeltaRuleOp(**views, **memory, first_rows=table("first_rows"), counts=table("counts"))
                name, size = "delta_rule" if op is forward else "delta_rule_backward", forward.v.size
                grid = len(tables.counts), forward.v.groups
                launcher.launch("train_delta_rule.cu", name, grid, round_up(size, 32), described, SIZE=size)
            case _:
                assert_never(op)
