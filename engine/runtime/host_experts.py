"""Experts in host memory, for a stage whose GPU has no room for them. With an expert cache, the rest stay on disk."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ..arrays import Bytes, Floats
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.handoff import Exchange, Turn
from ..backends.gpu.recording import bucket_size
from ..errors import BackendError
from ..graph.batch import Batch, Limits
from ..graph.footprint import expert_bytes, expert_tensors
from ..graph.ops import Buffer, ExpertFfn
from ..graph.program import Program
from ..graph.tensors import TensorSource
from .expert_cache import ExpertSlots

# The CPU takes about as long over so many rows of one expert as the bus does over its weights, on a desktop with
# PCIe 4 as on a server with PCIe 5. It is a constant, so that a step is computed alike in every run.
_CPU_ROWS_PER_EXPERT = 8
_LEAST_CPU_ROWS = 64
_PATIENCE_SECONDS = 30  # for the GPU's part of one layer


def cpu_rows(layers: Sequence[ExpertFfn]) -> int:
    """Steps of more rows are quicker on the GPU, although all the experts must then cross to it."""
    return bucket_size(max(_LEAST_CPU_ROWS, min(_CPU_ROWS_PER_EXPERT * op.count // op.used for op in layers)))


class CpuExperts:
    """A `HostExperts`. `cache_size` limits the bytes that it holds, unless it is 0."""

    def __init__(
        self,
        cpu: CpuBackend,
        layers: Sequence[ExpertFfn],
        source: TensorSource,
        limits: Limits,
        streams: bool,
        cache_size: int,
    ) -> None:
        self.layers = {op: _routed_sum(op) for op in layers}
        self.cpu_rows = min(cpu_rows(layers), bucket_size(limits.rows)) if streams else bucket_size(limits.rows)
        self.slots, ops = None, list(self.layers.values())
        if 0 < cache_size < sum(op.count * expert_bytes(op) for op in layers):
            self.slots = ExpertSlots(ops, source, cache_size)
            ops = list(map(self.slots.stand_in, ops))
        self._segments = {layer: (index, op) for index, (layer, op) in enumerate(zip(layers, ops, strict=True))}
        program = Program.joined([Program((op,), op.x, op.out) for op in ops])
        self._executable = cpu.compile(program, self.slots or source, replace(limits, rows=self.cpu_rows))
        if self.slots:
            self.slots.attach(self._executable)
        weights = self._executable.table.weights
        self.lanes, self.weights = weights.panel_rows // 2, weights.arena.bytes
        self.exchange = Exchange(self.cpu_rows, max(op.x.width for op in ops), max(op.routes.width for op in ops))
        self.reuses_panels = self.slots is not None
        self._turns = cache(self._turns_of)

    def run(self, op: ExpertFfn, batch: Batch, x: Floats, routes: Floats) -> Floats:
        (segment, own), buffers = self._segments[op], self._executable.table.buffers
        buffers[self.layers[op].routes][: batch.rows] = routes
        if self.slots:
            buffers[own.routes][: batch.rows] = self.slots.routes_to_slots(self.layers[op], routes)
        return self._executable.run(batch, x, segment)

    def serve(self, ops: tuple[ExpertFfn, ...], batch: Batch) -> None:
        if self.slots:
            was_in_time = all(self._take_turn(number, op, batch) for number, op in enumerate(ops, 1))
        else:
            was_in_time = self._executable.serve(batch, self.exchange, self._turns(ops), _PATIENCE_SECONDS)
        if not was_in_time:
            raise BackendError(f"the GPU did not answer for {_PATIENCE_SECONDS} s: check its driver")

    def panels(self, op: ExpertFfn) -> list[list[Bytes]]:
        tensors = [self._executable.table.weights.panels[tensor] for tensor in expert_tensors(self._segments[op][1])]
        if not self.slots:
            return [[whole] for whole in tensors]
        slots = self.slots.slots_of(self.layers[op], range(op.count), is_passing=True)
        runs, count = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1), self._segments[op][1].count
        return [[pool.reshape(count, -1)[run[0] : run[-1] + 1].ravel() for run in runs] for pool in tensors]

    def close(self) -> None:
        self._turns.cache_clear()
        if self.slots:
            self.slots.close()
        self._executable.close()
        self.weights = self.weights[:0].copy()  # the memory goes now, and not with the next garbage collection

    def _take_turn(self, number: int, op: ExpertFfn, batch: Batch) -> bool:
        library, exchange, rows = self._executable.library, self.exchange, batch.rows
        if not library.await_rows(ctypes.byref(exchange.data), rows, number, _PATIENCE_SECONDS):
            return False
        x, routes = exchange.x[: rows * op.x.width], exchange.routes[: rows * 2 * op.used]
        exchange.sums[: len(x)] = self.run(op, batch, x.reshape(rows, -1), routes.reshape(rows, -1)).ravel()
        library.end_turn(ctypes.byref(exchange.data), number)
        return True

    def _turns_of(self, ops: tuple[ExpertFfn, ...]) -> "ctypes.Array[Turn]":
        table, turns = self._executable.table, []
        for segment, op in map(self._segments.__getitem__, ops):
            addresses = map(table.address, (op.x, op.routes, op.out))
            turns.append(Turn(*addresses, op.x.width, op.routes.width, *table.segment_starts[segment : segment + 2]))
        return (Turn * len(turns))(*turns)


def _routed_sum(op: ExpertFfn) -> ExpertFfn:
    """The CPU's part. The GPU adds the shared expert and the hidden state."""
    routes, out = Buffer("routes", 2 * op.used), Buffer("routed_sum", op.x.width)
    return replace(op, routes=routes, out=out, shared=None, accumulate=False)
