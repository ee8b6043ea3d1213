"""The launches of a product with many rows on an H100 or H200: see `kernels/hopper_matmul.cu`."""

from typing import NamedTuple

from ...units import ceil_div
from .activations import Activations
from .card import current_card
from .compiler import kernel
from .launch import BufferView, Launch
from .tiling import SPAN, TILE_ROWS
from .weights import Matrix

_TILE_TOKENS = 128


class _BlockShape(NamedTuple):
    token_tiles: int
    warps: int
    stages: int
    microseconds: int  # of a block, for 4,096 columns, as measured on an H100


_SHAPES = [_BlockShape(1, 4, 3, 19), _BlockShape(1, 8, 6, 30), _BlockShape(1, 12, 6, 42), _BlockShape(2, 8, 3, 53)]


class HopperMatmuls:
    def __init__(self, activations: Activations) -> None:
        self._activations, self._card = activations, current_card()

    def takes(self, matrix: Matrix) -> bool:
        """Dense weights would need too many registers, and their rows may have any width."""
        return self._card.has_warpgroups and matrix.format.block_values > 1

    def arrange(self, matrix: Matrix, x: BufferView, rows: int) -> Launch:
        """Must come before the products of `x`."""
        arguments = x, self._slabs(matrix)
        return Launch(kernel("rowwise.cu", "arrange"), (matrix.spans, rows // 32), 256, arguments)

    def multiply(self, matrix: Matrix, x: BufferView, rows: int, out: BufferView, column: int, epilogue: int) -> Launch:
        def grid(shape: _BlockShape) -> tuple[int, int]:
            return ceil_div(rows, shape.token_tiles * _TILE_TOKENS), ceil_div(matrix.rows, shape.warps * TILE_ROWS)

        def duration(shape: _BlockShape) -> int:
            across, down = grid(shape)
            return ceil_div(across * down, self._card.multiprocessors) * shape.microseconds

        token_tiles, warps, stages, _ = shape = min(_SHAPES, key=duration)
        defines = {"FORMAT": matrix.format.name, "TOKEN_TILES": token_tiles, "WARPS": warps, "STAGES": stages}
        arguments = matrix.tiles, matrix.bias, matrix.rows, matrix.spans, self._slabs(matrix), rows
        arguments += x, out, column, epilogue, matrix.scale
        shared_bytes = stages * token_tiles * _TILE_TOKENS * SPAN
        return Launch(
            kernel("hopper_matmul.cu", "multiply", **defines), grid(shape), 32 * warps, arguments, shared_bytes
        )

    def _slabs(self, matrix: Matrix) -> object:
        return self._activations.array(
            ("slabs", matrix.spans), 2 * max(self._activations.largest) * matrix.spans * SPAN
        )
