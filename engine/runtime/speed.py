"""Measures how fast a backend runs a model's layers, before any weights have been fetched."""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ..arrays import Bytes
from ..backends.base import Backend, Executable
from ..graph.batch import Batch, Chunk, Limits
from ..graph.footprint import footprint
from ..graph.formats import F32
from ..graph.program import Program
from ..graph.tensors import Tensor
from ..models import Family

GROUP_ROWS = 8  # a typical decode group

_SECONDS = {1: 0.3, GROUP_ROWS: 0.2}  # by rows; long enough to average over a CPU quota's periods
_SAMPLE_SECONDS = 0.008  # of weights at the nominal speed: more than any cache holds
_LEAST_SAMPLE_BYTES = 100 << 20
_MOST_SAMPLE_BYTES = 1 << 30
_PIECE_ROWS = 256
_INPUTS = 32  # taken in turn, so that the same few experts do not stay in the cache


class _FillerWeights:
    """Bytes that are small, finite numbers in every format. F32 matrices are random, because routers are among them."""

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        piece = np.full((min(tensor.rows, _PIECE_ROWS), tensor.row_bytes), 0x11, np.uint8)
        if tensor.format == F32:
            values = piece.view(np.float32)
            values[:] = np.random.default_rng(0).uniform(-1e-3, 1e-3, values.shape)
            values += -1 if tensor.name.endswith("ssm_a") else len(tensor.shape) == 1
        for first in range(0, tensor.rows, _PIECE_ROWS):
            yield first, piece[: tensor.rows - first]


def measure_speed(backend: Backend, family: Family, memory: int) -> tuple[float, float]:
    """Bytes of weights a second, in steps of one row and of GROUP_ROWS."""
    wanted = min(max(backend.nominal_speed * _SAMPLE_SECONDS, _LEAST_SAMPLE_BYTES), _MOST_SAMPLE_BYTES, memory * 0.8)
    layer_bytes = footprint(_layers(family, 1), 0).total(0)
    if layer_bytes > memory:
        return backend.nominal_speed, backend.nominal_speed  # it will hold no layer anyway
    program = _layers(family, min(family.layers, max(1, int(wanted // layer_bytes))))
    limits = Limits(pages=2 * GROUP_ROWS, context=64, rows=GROUP_ROWS, sequences=GROUP_ROWS, states=GROUP_ROWS)
    with closing(backend.compile(program, _FillerWeights(), limits)) as executable:
        single, batched = (_step_seconds(executable, rows, family.carried.width) for rows in _SECONDS)
    size = footprint(program, 0).read
    return size / single, size / batched


def _layers(family: Family, count: int) -> Program:
    ops = tuple(op for index in range(count) for op in family.layer(index))
    return Program(ops, family.carried, family.carried, carried=family.carried)


def _step_seconds(executable: Executable, rows: int, width: int) -> float:
    batch = Batch.of([Chunk(index, [0], 63, [2 * index, 2 * index + 1], 0, index) for index in range(rows)])
    inputs = np.random.default_rng(0).standard_normal((_INPUTS, rows, width), np.float32)
    executable.run(batch, inputs[-1])
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _SECONDS[rows] and steps < 300:
        executable.run(batch, inputs[steps % _INPUTS])
        steps += 1
    return elapsed / steps
