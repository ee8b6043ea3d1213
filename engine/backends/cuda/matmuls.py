"""The launches of a matrix product: our own kernels for a few rows, and for many on Hopper; otherwise cuBLAS."""

from collections.abc import Iterator
from ctypes import c_void_p
from functools import cached_property
from itertools import cycle

from ...graph import ops
from ...graph.program import Program
from ...units import ceil_div, round_up
from .activations import FUSED_ROWS, Activations
from .card import current_card
from .compiler import kernel
from .cublas import Cublas, Gemm
from .hopper import HopperMatmuls
from .launch import BufferView, Epilogue, Launch, Layout
from .one_row import MOST_SPANS, OneRow, can_pair, matvec
from .tiling import SPAN, TILE_ROWS
from .weights import RUN_ROWS, Matrix, Weights

_EXPANDED_BYTES = 128 << 20  # of F16 weights in each of two buffers: one is filled while cuBLAS reads the other
_EXPANDED_ROW_BYTES = 256 << 10  # and for each row of the step: a short one gains from pieces that stay in the L2 cache
# By tiles of 8 tokens: (row tiles, warps) of a block, as measured on an H100. Two row tiles share their activations.
_MATMUL_SHAPES = {1: (1, 16), 2: (1, 8), 4: (2, 8), 8: (2, 4)}
# staged_matmul.cu is the faster from so many rows on, where a multiprocessor has room for its blocks.
_STAGED_ROWS, _STAGED_WARPS, _STAGED_BLOCKS = 32, 4, 3
# Up to so many rows, running those kernels on FUSED_ROWS at a time is faster than expanding the weights for cuBLAS.
_SLICED_ROWS = 128

Work = Launch | Gemm


class Matmuls:
    def __init__(self, program: Program, weights: Weights, activations: Activations, stream: int) -> None:
        self._program, self._weights, self._activations, self._stream = program, weights, activations, stream
        self._hopper, self._buffers = HopperMatmuls(activations), cycle(range(2))

    def plain(self, op: ops.Matmul, rows: int, norm: ops.Norm | None) -> Iterator[Work]:
        """`norm` is one that a single row has yet to get."""
        out, epilogue = (
            self._activations.destination(op.out, rows),
            Epilogue.ACCUMULATE if op.accumulate else Epilogue.STORE,
        )
        yield from self._multiply(self._weights.stacked(op.projections), op.x, rows, out, epilogue, norm)

    def gated(self, op: ops.GatedMatmul, rows: int, norm: ops.Norm | None) -> Iterator[Work]:
        out = self._activations.destination(op.out, rows, may_overflow=True)
        if op.gate.weight.format == op.up.weight.format and not (op.gate.is_scaled or op.up.is_scaled):
            matrices, run = [self._weights.interleaved(op.gate, op.up)], RUN_ROWS
            if rows <= FUSED_ROWS or self._hopper.takes(matrices[0]) or _is_sliced(matrices[0], rows):
                yield from self._multiply(matrices, op.x, rows, out, Epilogue.GATED + op.activation, norm)
                return
        else:
            matrices, run = self._weights.stacked((op.gate, op.up)), op.out.width
        both = ops.Buffer("gate_and_up", sum(matrix.rows for matrix in matrices), op.out.per_output)
        yield from self._multiply(matrices, op.x, rows, self._activations.destination(both, rows), Epilogue.STORE, norm)
        grid = ceil_div(op.out.width, 1024), rows
        yield Launch(
            kernel("rowwise.cu", "gate"),
            grid,
            256,
            (self._activations.floats(both), both.width, run, out, op.activation),
        )

    def by_head(self, op: ops.HeadMatmul, rows: int) -> Launch:
        (matrix,), floats = self._weights.stacked([ops.Projection(op.weight)]), self._activations.floats
        token_tiles, warps = (1, 4) if rows <= 32 else (8, 8)
        tiles = matrix.rows // op.heads // TILE_ROWS
        defines = {"FORMAT": matrix.format.name, "TOKEN_TILES": token_tiles, "WARPS": warps}
        arguments = matrix.tiles, matrix.spans, tiles, floats(op.x), rows, op.heads, matrix.columns
        arguments += floats(op.out), op.out.width // op.heads
        grid = ceil_div(rows, 8 * token_tiles), op.heads * ceil_div(tiles, warps)
        return Launch(kernel("head_matmul.cu", "multiply_heads", **defines), grid, 32 * warps, arguments)

    def close(self) -> None:
        if "_cublas" in vars(self):
            self._cublas.close()

    def _multiply(
        self, matrices: list[Matrix], x: ops.Buffer, rows: int, out: BufferView, epilogue: int, norm: ops.Norm | None
    ) -> Iterator[Work]:
        column, is_arranged, is_matvec = 0, False, rows == 1 and matrices[0].spans <= MOST_SPANS
        if is_matvec and len(matrices) == 2 and can_pair(*matrices):
            yield matvec(matrices, OneRow.of(x, norm, self._weights, self._activations), out, 0, epilogue)
            return
        for matrix in matrices:
            inputs = self._activations.matmul_input(x, rows)
            if is_matvec:
                yield matvec([matrix], OneRow.of(x, norm, self._weights, self._activations), out, column, epilogue)
            elif rows <= FUSED_ROWS:
                yield self._fused_matmul(matrix, inputs, rows, out, column, epilogue)
            elif self._hopper.takes(matrix):
                if not is_arranged:
                    yield self._hopper.arrange(matrix, inputs, rows)
                is_arranged = True
                yield self._hopper.multiply(matrix, inputs, rows, out, column, epilogue)
            elif _is_sliced(matrix, rows):
                fragments = self._fragments(x, inputs)
                if not is_arranged:
                    grid = ceil_div(x.width, 8 * 256), rows
                    yield Launch(kernel("rowwise.cu", "to_fragments"), grid, 256, (inputs, fragments))
                is_arranged = True
                for first in range(0, rows, FUSED_ROWS):
                    given, result = fragments.from_row(first), out.from_row(first)
                    yield self._fused_matmul(matrix, given, FUSED_ROWS, result, column, epilogue)
            else:
                yield from self._expanded_matmul(matrix, x, rows, out, column, epilogue == Epilogue.ACCUMULATE)
            column += matrix.rows

    def _fragments(self, x: ops.Buffer, halves: BufferView) -> BufferView:
        """Where a sliced product reads `halves`, rearranged. The padding stays zero."""
        array = self._activations.array((x, "sliced"), 2 * _SLICED_ROWS * round_up(x.width, SPAN))
        return BufferView(array.data.ptr, x.width, Layout.FRAGMENTS, halves.peaks)

    def _fused_matmul(
        self, matrix: Matrix, x: BufferView, rows: int, out: BufferView, column: int, epilogue: int
    ) -> Launch:
        token_tiles = ceil_div(rows, 8)
        defines = {"FORMAT": matrix.format.name, "TOKEN_TILES": token_tiles, "MAY_OVERFLOW": int(bool(x.peaks))}
        arguments = matrix.tiles, matrix.bias, matrix.rows, matrix.spans, x, rows, out, column, epilogue, matrix.scale
        shared_bytes, card = 2 * rows * 2 * SPAN, current_card()
        if (
            rows >= _STAGED_ROWS
            and _STAGED_BLOCKS * shared_bytes <= card.shared_bytes
            and matrix.format.block_values > 1
        ):
            blocks, wanted = ceil_div(matrix.rows, _STAGED_WARPS * TILE_ROWS), _STAGED_BLOCKS * card.multiprocessors
            splits, gating = max(1, min(wanted // blocks, matrix.spans // 2, 8)), max(0, epilogue + 1 - Epilogue.GATED)
            partials = self._activations.array("partial sums", 4 * wanted * _STAGED_WARPS * TILE_ROWS * FUSED_ROWS)
            arguments += partials, self._activations.array("arrivals", 4 * wanted)
            layout = Layout.HALVES if out.layout == Layout.HALVES else Layout.FRAGMENTS
            function = kernel("staged_matmul.cu", "matmul", **defines, GATING=gating, HALF_LAYOUT=layout.name)
            return Launch(function, (splits, blocks), 32 * _STAGED_WARPS, arguments, shared_bytes)
        row_tiles, warps = _MATMUL_SHAPES[token_tiles]
        shape = {"ROW_TILES": row_tiles, "WARPS": warps, "IS_GATED": int(epilogue >= Epilogue.GATED)}
        function = kernel("matmul.cu", "matmul", **defines, **shape)
        return Launch(function, (ceil_div(matrix.rows, row_tiles * TILE_ROWS),), 32 * warps, arguments)

    def _expanded_matmul(
        self, matrix: Matrix, x: ops.Buffer, rows: int, out: BufferView, column: int, accumulate: bool
    ) -> Iterator[Work]:
        stride, row_bytes = matrix.spans * SPAN, matrix.tiles.size // matrix.padded_rows
        piece_rows = min(self._expanded_bytes, rows * _EXPANDED_ROW_BYTES) // (2 * stride) // TILE_ROWS * TILE_ROWS
        function, target = kernel("unpack.cu", "dequantize", FORMAT=matrix.format.name), out.data + 4 * column
        inputs = self._activations.matmul_input(x, rows)
        if inputs.originals or (inputs.peaks and accumulate):
            arguments = inputs, matrix.rows, c_void_p(target if accumulate else None), out.width
            yield Launch(kernel("rowwise.cu", "rescale_rows"), (rows,), 256, arguments)
            self._activations.note_rescaled(x)
        for first in range(0, matrix.rows, piece_rows):
            count = min(piece_rows, matrix.rows - first)
            tiles = c_void_p(matrix.tiles.data.ptr + first * row_bytes)
            expanded = self._activations.array(("expanded", next(self._buffers)), self._expanded_bytes)
            grid = (ceil_div(count, TILE_ROWS) * matrix.spans,)
            yield Launch(function, grid, 64, (tiles, matrix.spans, expanded), is_early=True)
            settings = rows, count, matrix.columns, accumulate, matrix.scale
            yield Gemm(self._cublas, expanded.data.ptr, stride, inputs.data, target + 4 * first, out.width, *settings)
        if inputs.peaks or matrix.bias is not None:
            arguments = inputs, matrix.bias, matrix.rows, c_void_p(target), out.width
            yield Launch(kernel("rowwise.cu", "finish_rows"), (rows,), 256, arguments)

    @cached_property
    def _expanded_bytes(self) -> int:
        """Room for the largest fused matrix, which is at most three tensors, unless that is too much."""
        held = (tensor.held for tensor in self._program.matrices)
        sizes = (round_up(tensor.rows, TILE_ROWS) * round_up(tensor.columns, SPAN) * 2 for tensor in held)
        return min(_EXPANDED_BYTES, 3 * max(sizes))

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self._stream)


def _is_sliced(matrix: Matrix, rows: int) -> bool:
    """Not dense weights, whose rows may have any width."""
    return rows <= _SLICED_ROWS and matrix.format.block_values > 1
