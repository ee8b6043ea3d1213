"""Runs a phase table, one native call per step."""

import ctypes
import weakref

import numpy as np

from ...arrays import Floats, Ints
from ...errors import BackendError
from ...graph.batch import Batch, Limits
from ...graph.ops import Op
from ...graph.program import Program
from ...graph.tensors import Tensor, TensorSource
from ...graph.training_program import TrainingProgram
from ..base import Device
from . import abi
from .handoff import Exchange, Turn
from .library import load_library
from .lowering import PhaseTable
from .training import CpuTraining


class CpuBackend:
    max_rows = 192

    def __init__(self, device: Device, threads: int) -> None:
        self.device = device
        self.threads = threads
        self.nominal_speed = 10e9 * min(threads, 6)  # memory limits it from a few threads on

    def supports(self, op: Op) -> bool:
        return True

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "CpuExecutable":
        library = load_library(self.device.backend)
        return CpuExecutable(library, program, PhaseTable(library, program, source, limits), self.threads)

    def compile_training(self, program: TrainingProgram, source: TensorSource) -> CpuTraining:
        return CpuTraining(load_library(self.device.backend), program, source, self.threads)


class CpuExecutable:
    def __init__(self, library: ctypes.CDLL, program: Program, table: PhaseTable, threads: int) -> None:
        self.library, self._program = library, program
        self._table: PhaseTable | None = table
        self._pool = library.pool_create(table.phases, len(table.phases), threads)
        if not self._pool:
            raise BackendError("cannot start the CPU threads: free some memory")
        self._destroy_pool = weakref.finalize(self, library.pool_destroy, self._pool)
        self._destroy_pool.atexit = False  # another thread may be in the middle of a step

    @property
    def table(self) -> PhaseTable:
        if self._table is None:
            raise BackendError("the model was closed: load it again")
        return self._table

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        table, program = self.table, self._program.segments[segment]
        for copy in batch.copies.tolist() if segment == 0 else ():
            table.copy(*copy)
        if program.input is not None and hidden is not None:
            table.buffers[program.input][: batch.rows] = hidden
        step, _arrays = _step_data(batch)
        self.library.pool_run(self._pool, ctypes.byref(step), *table.segment_starts[segment : segment + 2])
        return table.buffers[program.result][: step.outputs if program.result.per_output else batch.rows]

    def serve(self, batch: Batch, exchange: Exchange, turns: "ctypes.Array[Turn]", seconds: int) -> bool:
        """Runs each turn's phases as a GPU asks for them. Returns False if it stayed silent for `seconds`."""
        step, _arrays = _step_data(batch)
        return self.library.serve_turns(
            self._pool, *map(ctypes.byref, (step, exchange.data)), turns, len(turns), seconds
        )

    def reload(self, tensor: Tensor) -> None:
        if self._table:
            self._table.weights.fill(tensor)

    def close(self) -> None:
        self._destroy_pool()
        self._table = None


def _step_data(batch: Batch) -> tuple[abi.StepData, list[Ints]]:
    """With the arrays that it points at, which must outlive it."""
    arrays = batch.tokens, batch.row_positions, batch.row_sequences, batch.first_rows, batch.counts
    arrays += batch.output_rows, batch.block_table, batch.states, batch.adapters, batch.token_types, batch.places
    arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
    sizes = batch.rows, len(batch.counts), len(batch.output_rows), batch.block_table.shape[1], 0
    return abi.StepData(*sizes, *(array.ctypes.data if array.size else None for array in arrays)), arrays
