"""Turns a program into the launches of one step, for a given number of rows."""

from collections.abc import Iterator
from ctypes import c_void_p
from functools import cached_property
from typing import Any, NamedTuple

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ... import ops
from ...batch import Limits
from ...errors import BackendError
from ...tensors import TensorSource
from ...units import ceil_div, round_up
from .compiler import kernel
from .cublas import Cublas, Gemm
from .launch import Heads, Launch, Layout, Sink
from .step_buffer import StepBuffer, max_query_tiles
from .tiling import SPAN, TILE_ROWS
from .weights import RUN_ROWS, Matrix, Weights

FUSED_ROWS = 64  # up to here our own matmul reads the quantized weights; beyond, they are expanded for cuBLAS
_STORE, _ACCUMULATE, _GATED = range(3)  # matmul.cu's Epilogue
_SPLIT_ROWS = 128  # rows * splits of attention: a few rows need their pages shared out to fill the GPU
_MIN_SPLITS = 4
_EXPANDED_BYTES = 256 << 20  # of F16 weights at a time
# By tiles of 8 tokens: (row tiles, warps) of a block, as measured on an H100. Two row tiles share their activations.
_MATMUL_SHAPES = {1: (1, 16), 2: (1, 8), 4: (2, 8), 8: (2, 4)}

Work = Launch | Gemm


class Bucket(NamedTuple):
    """The sizes that a graph is recorded for. Rows beyond a step's own hold leftovers, and are ignored."""

    rows: int
    outputs: int

    def rows_of(self, buffer: ops.Buffer) -> int:
        return self.outputs if buffer.per_output else self.rows


def bucket_size(rows: int) -> int:
    if rows <= FUSED_ROWS:
        return rows and 1 << (rows - 1).bit_length()
    return round_up(rows, 64 if rows <= 512 else 128)


class Lowering:
    """Owns a program's device memory."""

    def __init__(self, program: ops.Program, source: TensorSource, limits: Limits, stream: int) -> None:
        self._program, self._limits, self._stream = program, limits, stream
        self.largest = Bucket(bucket_size(limits.rows), bucket_size(limits.sequences))
        self._weights = Weights(source, stream)
        self._arrays: dict[Any, Any] = {}
        # What only matmuls read is written as F16 straight away, and never exists as F32.
        self._halves = {op.out for op in program.ops if isinstance(op, ops.Norm | ops.GatedMatmul | ops.Attention)}
        self._halves -= {program.input, program.result}
        self._halves -= {op.x for op in program.ops if isinstance(op, ops.Norm | ops.SelectOutputs)}
        self._halves -= {op.out for op in program.ops if isinstance(op, ops.Matmul)}
        self.caches = {cache: cupy.zeros(limits.pages * cache.page_bytes, np.uint8) for cache in program.caches}
        groups = {op.heads // op.cache.kv_heads for op in program.ops if isinstance(op, ops.Attention)} or {1}
        if len(groups) > 1:
            raise BackendError("this model's layers differ in their heads, which CUDA cannot run: use --backend cpu")
        self.step = StepBuffer(limits, self.largest.rows, groups.pop())

    def work(self, bucket: Bucket, segment: int) -> list[Work]:
        """Uploads, allocates and compiles whatever is missing, so that recording the result does none of that."""
        return [item for op in self._program.segments[segment].ops for item in self._lower(op, bucket)]

    def floats(self, buffer: ops.Buffer) -> Any:
        return self._array((buffer, Layout.FLOATS), self.largest.rows_of(buffer) * buffer.width * 4)

    def close(self) -> None:
        if "_cublas" in vars(self):
            self._cublas.close()

    def _lower(self, op: ops.Op, bucket: Bucket) -> Iterator[Work]:
        rows, step = bucket.rows_of(op.qkv if isinstance(op, ops.RopeAndCache) else op.out), self.step.argument
        if not rows:
            return
        match op:
            case ops.Embed():
                (table,) = self._weights.stacked([ops.Projection(op.table)])
                arguments = table.tiles, table.spans, step, self.floats(op.out), op.out.width
                yield Launch(kernel("unpack.cu", "embed", FORMAT=table.format.name), (rows,), 64, arguments)
            case ops.Norm():
                yield self._norm(op.x, self._weights.vector(op.weight), op.epsilon, self._sink(op.out, rows), rows)
            case ops.Matmul():
                yield from self._as_halves(op.x, rows)
                matrices, epilogue = self._weights.stacked(op.projections), _ACCUMULATE if op.accumulate else _STORE
                yield from self._multiply(matrices, op.x, rows, self._sink(op.out, rows), epilogue)
            case ops.GatedMatmul():
                yield from self._as_halves(op.x, rows)
                yield from self._gated(op, rows)
            case ops.RopeAndCache():
                rope = self._weights.turns(op.rope), op.rope.dimensions // 2, op.rope.half_split, op.rope.magnitude
                norms = self._weights.vector(op.query_norm), self._weights.vector(op.key_norm), op.epsilon
                function = kernel("attention.cu", "rope", HEAD_SIZE=op.cache.head_size)
                grid = ceil_div(op.heads + 2 * op.cache.kv_heads, 4), rows
                yield Launch(function, grid, 128, (self._heads(op), step, *rope, *norms))
            case ops.Attention():
                yield from self._attention(op, rows)
            case ops.SelectOutputs():
                arguments = self.floats(op.x), op.x.width, step, self.floats(op.out)
                yield Launch(kernel("rowwise.cu", "select_outputs"), (rows,), 1024, arguments)
            case _:
                raise BackendError(f"CUDA cannot run this model's {type(op).__name__}: use --backend cpu")

    def _norm(self, x: ops.Buffer, weight: Any, epsilon: float, out: Sink, rows: int) -> Launch:
        threads = min(1024, round_up(ceil_div(x.width, 8), 32))
        return Launch(kernel("rowwise.cu", "rms_norm"), (rows,), threads, (self.floats(x), weight, epsilon, out))

    def _as_halves(self, x: ops.Buffer, rows: int) -> Iterator[Work]:
        if x not in self._halves:
            yield self._norm(x, None, 0.0, self._matmul_input(x, rows), rows)

    def _gated(self, op: ops.GatedMatmul, rows: int) -> Iterator[Work]:
        out = self._sink(op.out, rows)
        if op.gate.weight.format == op.up.weight.format:
            matrices, run = [self._weights.interleaved(op.gate, op.up)], RUN_ROWS
            if rows <= FUSED_ROWS:
                yield from self._multiply(matrices, op.x, rows, out, _GATED)
                return
        else:
            matrices, run = self._weights.stacked((op.gate, op.up)), op.out.width
        both = ops.Buffer("gate_and_up", sum(matrix.rows for matrix in matrices), op.out.per_output)
        yield from self._multiply(matrices, op.x, rows, self._sink(both, rows), _STORE)
        grid = ceil_div(op.out.width, 1024), rows
        yield Launch(kernel("rowwise.cu", "gate"), grid, 256, (self.floats(both), both.width, run, out))

    def _multiply(self, matrices: list[Matrix], x: ops.Buffer, rows: int, out: Sink, epilogue: int) -> Iterator[Work]:
        inputs, column = self._matmul_input(x, rows).data, 0
        for matrix in matrices:
            if rows <= FUSED_ROWS:
                yield self._fused_matmul(matrix, inputs, rows, out, column, epilogue)
            else:
                yield from self._expanded_matmul(matrix, inputs, rows, out, column, epilogue == _ACCUMULATE)
            column += matrix.rows

    def _fused_matmul(self, matrix: Matrix, x: int, rows: int, out: Sink, column: int, epilogue: int) -> Launch:
        row_tiles, warps = _MATMUL_SHAPES[ceil_div(rows, 8)]
        shape = {"TOKEN_TILES": ceil_div(rows, 8), "ROW_TILES": row_tiles, "WARPS": warps}
        function = kernel("matmul.cu", "matmul", FORMAT=matrix.format.name, **shape)
        arguments = matrix.tiles, matrix.bias, matrix.rows, matrix.spans, c_void_p(x), rows, out, column, epilogue
        return Launch(function, (ceil_div(matrix.rows, row_tiles * TILE_ROWS),), 32 * warps, arguments)

    def _expanded_matmul(
        self, matrix: Matrix, x: int, rows: int, out: Sink, column: int, accumulate: bool
    ) -> Iterator[Work]:
        stride, row_bytes = matrix.spans * SPAN, matrix.tiles.size // matrix.padded_rows
        piece_rows = self._expanded_bytes // (2 * stride) // TILE_ROWS * TILE_ROWS
        expanded, target = self._array("expanded", self._expanded_bytes), out.data + 4 * column
        function = kernel("unpack.cu", "dequantize", FORMAT=matrix.format.name)
        for first in range(0, matrix.rows, piece_rows):
            count = min(piece_rows, matrix.rows - first)
            tiles = c_void_p(matrix.tiles.data.ptr + first * row_bytes)
            yield Launch(function, (ceil_div(count, TILE_ROWS) * matrix.spans,), 64, (tiles, matrix.spans, expanded))
            sizes = rows, count, matrix.columns
            yield Gemm(self._cublas, expanded.data.ptr, stride, x, target + 4 * first, out.width, *sizes, accumulate)
        if matrix.bias is not None:
            arguments = matrix.bias, matrix.rows, c_void_p(target), out.width
            yield Launch(kernel("rowwise.cu", "add_bias"), (rows,), 256, arguments)

    def _attention(self, op: ops.Attention, rows: int) -> Iterator[Work]:
        size, step, out = op.cache.head_size, self.step.argument, self._sink(op.out, rows)
        splits = max(_MIN_SPLITS, _SPLIT_ROWS // rows) if rows <= FUSED_ROWS else 1
        slots = max(_SPLIT_ROWS, FUSED_ROWS * _MIN_SPLITS) * op.heads
        partials = self._array(("partials", op.heads, size), slots * (size + 2) * 4)
        tiles = max_query_tiles(rows, self._limits.sequences, op.heads // op.cache.kv_heads)
        grid, arguments = (ceil_div(tiles * splits, 4), op.cache.kv_heads), (step, op.scale, splits, partials, out)
        yield Launch(kernel("attention.cu", "attend", HEAD_SIZE=size), grid, 128, (self._heads(op), *arguments))
        if splits > 1:
            function = kernel("attention.cu", "merge", HEAD_SIZE=size)
            yield Launch(function, (op.heads, rows), 256, (partials, splits, step, out))

    def _heads(self, op: ops.RopeAndCache | ops.Attention) -> Heads:
        return Heads(self.caches[op.cache].data.ptr, self.floats(op.qkv).data.ptr, op.heads, op.cache.kv_heads)

    def _sink(self, buffer: ops.Buffer, rows: int) -> Sink:
        if buffer in self._halves:
            return self._matmul_input(buffer, rows)
        return Sink(self.floats(buffer).data.ptr, buffer.width, Layout.FLOATS)

    def _matmul_input(self, buffer: ops.Buffer, rows: int) -> Sink:
        if rows <= FUSED_ROWS:  # the padding stays zero
            layout, values = Layout.FRAGMENTS, FUSED_ROWS * round_up(buffer.width, SPAN)
        else:
            layout, values = Layout.HALVES, self.largest.rows_of(buffer) * buffer.width
        return Sink(self._array((buffer, layout), 2 * values).data.ptr, buffer.width, layout)

    def _array(self, key: Any, size: int) -> Any:
        if key not in self._arrays:
            self._arrays[key] = cupy.zeros(size, np.uint8)
        return self._arrays[key]

    @cached_property
    def _expanded_bytes(self) -> int:
        """Room for the largest fused matrix, which is at most three tensors, unless that is too much."""
        held = (tensor.held for tensor in self._program.tensors)
        sizes = (round_up(tensor.rows, TILE_ROWS) * round_up(tensor.columns, SPAN) * 2 for tensor in held)
        return min(_EXPANDED_BYTES, 3 * max(sizes))

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self._stream)
