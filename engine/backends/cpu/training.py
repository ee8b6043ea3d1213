"""Turns a training program into phases for the thread pool, one run of them for each slot, and runs them."""

import ctypes
import weakref
from collections.abc import Iterator
from functools import cache, partial
from typing import assert_never

import numpy as np

from ...errors import BackendError
from ...graph import training_ops as t
from ...graph.ops import MAX_EXPERTS, Projection
from ...graph.tensors import TensorSource, read_floats
from ...graph.training_ops import Rows
from ...graph.training_program import RowTables, TrainingProgram, rope_table
from ..host_training import HostTraining
from ..training_workspace import cpu_workspace_bytes
from . import abi, training_abi
from .library import symbol_address
from .memory import allocate
from .weights import Weights

_Phases = Iterator[tuple[str, ctypes.Structure]]


class CpuTraining(HostTraining):
    def __init__(self, library: ctypes.CDLL, program: TrainingProgram, source: TensorSource, threads: int) -> None:
        super().__init__(program, allocate(4 * program.floats, huge_pages=True).view(np.float32))
        self._library, self._source, self._weights = library, source, Weights(library, program.matrices, source)
        self._workspace = allocate(cpu_workspace_bytes(program))
        self._rope_table = cache(partial(rope_table, source=source, positions=program.sizes.longest))
        self._experts = np.zeros((3, MAX_EXPERTS + 1), np.int32)  # the active ones, each one's first job, its number
        self._experts[2] = np.arange(MAX_EXPERTS + 1)
        active, first_jobs, numbers = (row.ctypes.data for row in self._experts)
        self._routing = abi.Routing(active=active, first_jobs=first_jobs, in_layer=numbers)
        self._steps: list[tuple[str, ctypes.Structure]] = []
        self._starts: list[list[int]] = []  # by slot: each op's first phase, and then the end
        for slot in range(program.sizes.slots):
            self._starts.append([len(self._steps)])
            for op in program.ops:
                self._steps += () if isinstance(op, t.HostOp) else self._lower(op, slot)
                self._starts[slot].append(len(self._steps))
        self._phases = (abi.Phase * len(self._steps))(
            *((symbol_address(library, f"kernel_{name}"), ctypes.addressof(op)) for name, op in self._steps)
        )
        self._pool = library.pool_create(self._phases, len(self._phases), threads)
        if not self._pool:
            raise BackendError("cannot start the CPU threads: free some memory")
        self._destroy_pool = weakref.finalize(self, library.pool_destroy, self._pool)
        self._destroy_pool.atexit = False  # another thread may be in the middle of a pass

    def run(self, ops: range, slot: int, tables: RowTables) -> None:
        active = np.flatnonzero(np.diff(tables.first_jobs))
        self._experts[0, : len(active)], self._experts[1, : len(tables.first_jobs)] = active, tables.first_jobs
        self._routing.active_count = len(active)
        step = abi.StepData(len(tables.tokens), len(tables.counts), len(tables.piece_tokens))
        step.tokens, step.row_positions = tables.tokens.ctypes.data, tables.positions.ctypes.data
        step.first_rows, step.counts = tables.first_rows.ctypes.data, tables.counts.ctypes.data
        step.output_rows = tables.piece_tokens.ctypes.data
        lists = (array.ctypes.data for array in (tables.token_jobs, tables.job_tokens, tables.targets))
        whole, starts = training_abi.TrainingStep(step, len(tables.job_tokens), *lists), self._starts[slot]
        self._library.pool_run(self._pool, ctypes.byref(whole), starts[ops.start], starts[ops.stop])

    def close(self) -> None:
        self._destroy_pool()
        del self._weights, self.memory

    def _view(self, view: t.View, slot: int) -> training_abi.View:
        data = self.memory.ctypes.data + 4 * (self.program.offset(view.value, slot) + view.start)
        return training_abi.View(data, view.value.width, view.size, view.groups, view.step, view.adds, view.value.rows)

    def _lower(self, op: t.DeviceOp, slot: int) -> _Phases:
        forward = op.forward if isinstance(op, t.AttentionBackward | t.DeltaRuleBackward) else op
        views = {name: self._view(view, slot) for name, view in (forward.views | op.views).items()}
        floats = self._weights.floats

        def row_op(**settings: object) -> training_abi.RowOp:
            names = {"dx": "out", "logits": "x"}
            return training_abi.RowOp(**{names.get(name, name): view for name, view in views.items()}, **settings)

        match op:
            case t.Lookup():
                table = self._weights.matrix(Projection(op.table))
                table.scale = op.scale
                yield "embed", abi.EmbedOp(table, views["out"].data, 0)
            case t.Linear():
                yield from self._linear(op, views["x"], views["out"])
            case t.LinearBackward():
                yield from self._linear_backward(op, views)
            case t.Norm() | t.NormBackward():
                kernel = "group_norm" if isinstance(op, t.Norm) else "norm_backward"
                yield kernel, row_op(weights=floats(op.weight), scale=op.scale, epsilon=op.epsilon)
            case t.Rotate():
                table, pairs = self._rope_table(op.rope).ctypes.data, op.rope.dimensions // 2
                yield "turn_pairs", row_op(weights=table, choice=op.rope.half_split, pairs=pairs, is_back=op.is_back)
            case t.Sum():
                yield "sum", row_op(scale=read_floats(self._source, op.scale).item() if op.scale else 1.0)
            case t.Gate() | t.GateBackward():
                yield "curve_gate" if isinstance(op, t.Gate) else "gate_backward", row_op(choice=op.curve)
            case t.ScaleRows():
                yield "scale_rows", row_op()
            case t.RowDots():
                yield "row_dots", row_op()
            case t.Gather():
                yield "gather", row_op()
            case t.Scatter():
                yield "sum_jobs" if op.x.value.rows == Rows.JOBS else "scatter_piece", row_op()
            case t.Convolve():
                yield "convolve_tokens", row_op(weights=floats(op.taps, transposed=True), is_back=op.is_back)
            case t.CrossEntropy():
                yield "cross_entropy", row_op(scale=op.cap)
            case t.Attention() | t.AttentionBackward():
                assert isinstance(forward, t.Attention)
                settings = {"alongs": self._workspace.ctypes.data, "scale": forward.scale, "window": forward.window}
                kernels = ("train_attention",) if op is forward else ("query_gradients", "key_gradients")
                yield from ((kernel, training_abi.AttentionOp(**views, **settings)) for kernel in kernels)
            case t.DeltaRule() | t.DeltaRuleBackward():
                assert isinstance(forward, t.DeltaRule)
                kernel = "train_delta_rule" if op is forward else "delta_rule_backward"
                yield kernel, training_abi.DeltaRuleOp(**views, decay=floats(forward.decay), bias=floats(forward.bias))
            case _:
                assert_never(op)

    def _linear(self, op: t.Linear, x: training_abi.View, out: training_abi.View) -> _Phases:
        """The product is that of inference, so its input is quantized as it will be when the adapter is served."""
        kind, quantized = op.x.value.rows, None
        if any(part.weight.format.block_values > 1 for part in op.projections):
            quantized = self._workspace.ctypes.data
            if kind == Rows.JOBS:
                yield "quantize_jobs", abi.NormOp(x.data, None, None, quantized, x.size)
            else:
                yield "norm", abi.NormOp(x.data, None, None, quantized, x.size, kind == Rows.PIECE)
        product = abi.MatmulOp(x.data, quantized, out.data, x.size, out.size, kind == Rows.PIECE)
        product.count, (product.matrices, stride) = len(op.projections), self._matrices(op.projections, kind)
        if kind == Rows.JOBS:
            yield "expert_matmul", abi.ExpertMatmulOp(product, ctypes.addressof(self._routing), (stride,))
        else:
            yield "matmul", product
        if op.lora:
            yield "lora", self._lora(op.lora, x=x, y=out)

    def _linear_backward(self, op: t.LinearBackward, views: dict[str, training_abi.View]) -> _Phases:
        if op.dx:
            matrices, stride = self._matrices(op.projections, op.dx.value.rows)
            routing = ctypes.addressof(self._routing) if op.dx.value.rows == Rows.JOBS else None
            sides = views["dy"], views["dx"], len(op.projections)
            yield "backward_matmul", training_abi.BackwardMatmulOp(*sides, matrices, routing, stride)
        if op.lora:
            lora = self._lora(op.lora, y=views.pop("dy"), **views)
            yield from (("lora_backward", lora), ("lora_gradients", lora))

    def _matrices(self, projections: tuple[Projection, ...], kind: Rows) -> tuple[tuple[abi.Matrix, ...], abi.Stride]:
        if kind != Rows.JOBS:
            return tuple(map(self._weights.matrix, projections)), abi.Stride()
        matrix, stride = self._weights.first_expert(projections[0], 0, t.outputs_of(projections[0]))
        return (matrix,), stride

    def _lora(self, lora: t.LowRank, **views: training_abi.View) -> training_abi.LoraOp:
        op = training_abi.LoraOp(**views, count=len(lora.names), rank=lora.rank, outputs=lora.outputs, scale=lora.scale)
        (op.a, op.b), (op.da, op.db) = (
            [vector.ctypes.data + 4 * offset for offset in (lora.offset, lora.b_offset)]
            for vector in (self.parameters, self.gradients)
        )
        op.ranks = self._workspace.ctypes.data
        op.d_ranks = op.ranks + 4 * self.program.sizes.tokens * lora.ranks
        return op
