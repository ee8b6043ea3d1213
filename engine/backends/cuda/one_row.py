"""The launches of a product with one row, which is bound by memory and by the gaps between launches: see matvec.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from ...graph import ops
from ...units import ceil_div
from .activations import Activations
from .card import current_card
from .compiler import Kernel, kernel
from .launch import BufferView, Launch, Layout, MatrixData, RmsNorm, address
from .tiling import SPAN, TILE_ROWS
from .weights import Matrix, Weights

# What a block's shared memory holds: inputs, and the sums of tiles. Together they stay within every card's 48 KiB.
MOST_SPANS = 60
_MOST_TILES = 224
_THREADS, _BLOCKS = 256, 2  # as in matvec.cuh


class OneRow(NamedTuple):
    """An input, with the norm that it has yet to get."""

    view: BufferView
    norm: RmsNorm

    @classmethod
    def of(cls, x: ops.Buffer, norm: ops.Norm | None, weights: Weights, activations: Activations) -> "OneRow":
        if not norm:
            return cls(activations.matmul_input(x, 1), RmsNorm())
        view = BufferView(activations.floats(norm.x).data.ptr, x.width, Layout.FLOATS)
        return cls(view, RmsNorm(address(weights.vector(norm.weight)), norm.epsilon))

    @property
    def defines(self) -> dict[str, int]:
        return {"NORMS": int(bool(self.norm.weight)), "MAY_OVERFLOW": int(bool(self.view.peaks))}


def block_strips(strips: int, spans: int, ways: int = 1) -> int:
    """How many strips of TILE_ROWS rows a block takes, so that the blocks of so many `ways` fill the GPU once."""
    blocks = max(1, current_card().multiprocessors * _BLOCKS // ways)
    return min(ceil_div(strips, blocks), _MOST_TILES // spans)


def launch(function: Kernel, grid: tuple[int, ...], strips: int, spans: int, arguments: Sequence[object]) -> Launch:
    """Each block has so many strips, each of so many spans."""
    shared_bytes = spans * (2 * SPAN + 8) + 4 * TILE_ROWS * strips * spans
    return Launch(function, grid, _THREADS, arguments, shared_bytes)


def can_pair(matrix: Matrix, following: Matrix) -> bool:
    """Whether one launch can do both. A kernel has room for one format's grid, and for one budget of registers."""
    return not following.format.has_grid and min(matrix.format.block_values, following.format.block_values) > 1


def matvec(matrices: Sequence[Matrix], x: OneRow, out: BufferView, column: int, epilogue: int) -> Launch:
    """Of one matrix, or of two side by side."""
    first, last, spans = matrices[0], matrices[-1], matrices[0].spans
    counts = [ceil_div(matrix.rows, TILE_ROWS) for matrix in matrices]
    strips = block_strips(sum(counts), spans)
    blocks = [ceil_div(count, strips) for count in counts]
    formats = dict(zip(("FORMAT", "NEXT_FORMAT"), (matrix.format.name for matrix in matrices), strict=False))
    both = (
        MatrixData(address(matrix.tiles), address(matrix.bias), matrix.rows, start, matrix.scale)
        for matrix, start in ((first, column), (last, column + first.rows))
    )
    arguments = *both, blocks[0], strips, spans, x.view, out, epilogue, x.norm
    return launch(kernel("matvec.cu", "matvec", **formats, **x.defines), (sum(blocks),), strips, spans, arguments)
