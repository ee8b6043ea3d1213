"""Loads weights for the C kernels. Matrices stay quantized, and are repacked into panels."""

import ctypes
from collections.abc import Iterable
from functools import cache

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.formats import WeightFormat
from ...graph.ops import Projection
from ...graph.tensors import Tensor, TensorSource, read_floats
from ...units import round_up
from ..conversion import held_rows
from ..grids import grid_of
from . import abi
from .library import symbol_address
from .memory import Arena


class Weights:
    """Loads each tensor once, when it is first asked for. Gives out addresses, and owns what they point at."""

    def __init__(self, library: ctypes.CDLL, matrices: Iterable[Tensor], source: TensorSource) -> None:
        self._library, self._source = library, source
        self.panel_rows = ctypes.c_int32.in_dll(library, "panel_rows").value
        self.arena = Arena(sum(self._packed_bytes(tensor) + Arena.ALIGNMENT for tensor in matrices))
        self.panels: dict[Tensor, Bytes] = {}
        self._floats: dict[Tensor | tuple[Tensor, ...] | Projection, Floats] = {}

    def matrix(self, projection: Projection) -> abi.Matrix:
        weight, held = projection.weight, projection.weight.held
        if weight not in self.panels:  # a tied embedding serves twice
            self.panels[weight] = self.arena.take(self._packed_bytes(weight))
            self.fill(weight)
        fmt = symbol_address(self._library, f"format_{held.format.name}")
        scale = projection.read_scales(self._source)[0]
        grid = _packed_grid(held.format).ctypes.data if held.format.has_grid else None
        panels = self.panels[weight].ctypes.data
        return abi.Matrix(fmt, panels, self.floats(projection.bias), grid, held.rows, held.columns, scale)

    def first_expert(
        self, experts: Projection, first_row: int, rows: int, height: int = 0
    ) -> tuple[abi.Matrix, abi.Stride]:
        """These rows of the first expert or head, and the way to the next. Both counts are whole panels.

        `height` is each one's rows, if the weight's shape does not say.
        """
        matrix, row_bytes, height = (
            self.matrix(experts),
            experts.weight.held.row_bytes,
            height or experts.weight.shape[1],
        )
        matrix.panels, matrix.rows = matrix.panels + first_row * row_bytes, rows
        matrix.bias = matrix.bias and matrix.bias + 4 * first_row
        scales = self._floats.setdefault(experts, experts.read_scales(self._source))
        return matrix, abi.Stride(height * row_bytes, height, scales.ctypes.data if experts.scale else None)

    def floats(self, tensor: Tensor | tuple[Tensor, ...] | None, transposed: bool = False) -> int | None:
        if tensor is None:
            return None
        if tensor not in self._floats:
            values = read_floats(self._source, tensor)
            self._floats[tensor] = np.ascontiguousarray(values.T if transposed else values)
        return self._floats[tensor].ctypes.data

    def fill(self, weight: Tensor) -> None:
        panels, held = self.panels[weight].ctypes.data, weight.held
        fields = np.array([(field.size, field.unit) for field in held.format.fields], np.int32)
        blocks = held.columns // held.format.block_values
        for first, rows in held_rows(self._source, weight):
            self._library.repack(panels, rows.ctypes.data, first, len(rows), blocks, fields.ctypes.data, len(fields))

    def _packed_bytes(self, weight: Tensor) -> int:
        return round_up(weight.held.rows, self.panel_rows) * weight.held.row_bytes


@cache
def _packed_grid(fmt: WeightFormat) -> Bytes:
    """As kernels/grid_formats.h describes it."""
    grid = grid_of(fmt)
    levels = np.searchsorted(np.unique(grid), grid).astype(np.uint8)
    high = levels << np.uint8(4)
    return levels[:, :4] | high[:, 4:] if grid.shape[1] == 8 else np.vstack([levels, high])
