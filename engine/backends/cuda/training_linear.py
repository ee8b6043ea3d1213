"""Training's matrix products on CUDA. Weights are dequantized a piece at a time, for cuBLAS."""

from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from functools import cache, partial
from itertools import accumulate, pairwise

from ...graph import training_ops as t
from ...graph.ops import Projection
from ...graph.tensors import TensorSource
from ...graph.training_ops import LowRank, Rows
from ...graph.training_program import RowTables
from ...units import ceil_div
from ..training_workspace import cuda_expanded_rows
from .cublas import Block
from .tiling import SPAN, TILE_ROWS
from .training_abi import RowOp, View
from .training_launcher import Launcher, block_of
from .weights import Matrix, Weights


class Linears:
    def __init__(
        self, launcher: Launcher, weights: Weights, source: TensorSource, parameters: int, gradients: int
    ) -> None:
        """`parameters` is the address of their operands, and `gradients` that of their F32 gradients."""
        self._launcher, self._weights, self._multiply = launcher, weights, launcher.cublas.multiply
        self._parameters, self._gradients = (parameters, launcher.operand_bytes), (gradients, 4)
        self._scales = cache(partial(Projection.read_scales, source=source))
        self.matrix = cache(lambda weight: weights.stacked([Projection(weight)])[0])

    def forward(self, op: t.Linear, x: View, out: View, tables: RowTables) -> None:
        """What else goes into the result comes first: cuBLAS then adds to it while it is busy anyway."""
        launcher, rows = self._launcher, tables.rows(op.x.value.rows)
        inputs, result = launcher.operands(x, rows), block_of(out, rows)
        columns, has_bias = _columns(op.projections), any(part.bias for part in op.projections)
        for part, (start, width) in zip(op.projections, columns, strict=True) if has_bias else ():
            bias = View(self._weights.vector(part.bias).data.ptr, 0, width, 1) if part.bias else View()  # pyright: ignore[reportOptionalMemberAccess]
            launcher.rows(
                "sum", RowOp(x=bias, out=View(out.data + 4 * start, out.stride, width, 1), scale=1, rows=rows)
            )
        if lora := op.lora:
            ranks, (_, b) = self._ranks(lora, inputs), _a_and_b(lora, *self._parameters)
            for index, own in enumerate(columns):
                mine = ranks.part(0, rows, index * lora.rank, lora.rank)
                self._multiply(mine, b.part(0, lora.rank, *own), result.part(0, rows, *own), adds=has_bias)
        for weights, scale, own_rows, start in self._pieces(op.projections, op.x.value.rows, tables):
            target = result.part(*own_rows, start, weights.rows)
            self._multiply(inputs.part(*own_rows), weights.transposed, target, scale, has_bias or bool(op.lora))

    def backward(self, op: t.LinearBackward, views: dict[str, View], tables: RowTables) -> None:
        launcher, rows, adds = self._launcher, tables.rows(op.dy.value.rows), bool(op.dx and op.dx.adds)
        dy = launcher.operands(views["dy"], rows)
        if lora := op.lora:
            x, d_ranks = launcher.operands(views["x"], rows), launcher.take(rows, lora.ranks)
            ranks, (a, b), (da, db) = (
                self._ranks(lora, x),
                *(_a_and_b(lora, *one) for one in (self._parameters, self._gradients)),
            )
            for index, own in enumerate(_columns(op.projections)):
                mine, own_dy = (0, rows, index * lora.rank, lora.rank), dy.part(0, rows, *own)
                self._multiply(own_dy, b.part(0, lora.rank, *own).transposed, d_ranks.part(*mine), lora.scale)
                self._multiply(ranks.part(*mine).transposed, own_dy, db.part(0, lora.rank, *own), adds=True)
            self._multiply(d_ranks.transposed, x, da, adds=True)
            if op.dx:
                self._multiply(d_ranks, a, block_of(views["dx"], rows), adds=adds)
        for weights, scale, own_rows, start in self._pieces(op.projections, op.dy.value.rows, tables) if op.dx else ():
            target = block_of(views["dx"], rows).part(*own_rows)
            self._multiply(dy.part(*own_rows, start, weights.rows), weights, target, scale, adds or bool(lora or start))

    def _ranks(self, lora: LowRank, x: Block) -> Block:
        """With the scale."""
        ranks = self._launcher.take(x.rows, lora.ranks)
        self._multiply(x, _a_and_b(lora, *self._parameters)[0].transposed, ranks, lora.scale)
        return ranks

    def _pieces(
        self, projections: Sequence[Projection], kind: Rows, tables: RowTables
    ) -> Iterator[tuple[Block, float, tuple[int, int], int]]:
        """Yields dequantized weights, their scale, the first and count of their rows, and their first result column."""
        matrices, rows = [self.matrix(part.weight) for part in projections], (0, tables.rows(kind))
        capacity = cuda_expanded_rows(projections, self._launcher.operand_bytes)
        expanded = self._launcher.take(capacity + TILE_ROWS, matrices[0].spans * SPAN)
        expanded = expanded._replace(columns=matrices[0].columns)
        if kind == Rows.JOBS:
            yield from self._expert_pieces(projections[0], expanded, capacity, tables)
            return
        start, filled, scales = 0, 0, [self._scales(part).item() for part in projections]
        for matrix, scale, following in zip(matrices, scales, [*scales[1:], None], strict=True):
            done = 0
            while done < matrix.rows:
                count = min(matrix.rows - done, (capacity - filled) // TILE_ROWS * TILE_ROWS)
                self._expand(matrix, done, expanded.part(filled, count))
                done, filled = done + count, filled + count
                if capacity - filled < TILE_ROWS or (done == matrix.rows and following != scale):
                    yield expanded.part(0, filled), scale, rows, start
                    start, filled = start + filled, 0

    def _expert_pieces(
        self, experts: Projection, expanded: Block, capacity: int, tables: RowTables
    ) -> Iterator[tuple[Block, float, tuple[int, int], int]]:
        matrix, height, scales, held = (
            self.matrix(experts.weight),
            t.outputs_of(experts),
            self._scales(experts),
            range(0),
        )
        for expert, (first, end) in enumerate(pairwise(tables.first_jobs.tolist())):
            for start in range(0, height if end > first else 0, capacity):
                row, count = expert * height + start, min(capacity, height - start)
                if row + count > held.stop:
                    held = range(row, min(matrix.rows, row + capacity))
                    self._expand(matrix, row, expanded.part(0, len(held)))
                yield expanded.part(row - held.start, count), scales[expert % len(scales)], (first, end - first), start

    def _expand(self, matrix: Matrix, first: int, out: Block) -> None:
        """It writes whole tiles, so up to 15 rows too many."""
        tiles = c_void_p(matrix.tiles.data.ptr + first * (matrix.tiles.size // matrix.padded_rows))
        arguments = (ceil_div(out.rows, TILE_ROWS) * matrix.spans,), 64, tiles, matrix.spans, c_void_p(out.address)
        self._launcher.launch("train_unpack.cu", "expand", *arguments, FORMAT=matrix.format.name)


def _columns(projections: Sequence[Projection]) -> list[tuple[int, int]]:
    """The first and the count of each one's results."""
    widths = list(map(t.outputs_of, projections))
    return list(zip(accumulate(widths, initial=0), widths, strict=False))


def _a_and_b(lora: LowRank, address: int, item_bytes: int) -> tuple[Block, Block]:
    outputs = sum(lora.outputs)
    a = Block(address + item_bytes * lora.offset, item_bytes, lora.ranks, lora.inputs, lora.inputs)
    return a, Block(address + item_bytes * lora.b_offset, item_bytes, lora.rank, outputs, outputs)
