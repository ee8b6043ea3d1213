"""Lowers matrix products, and chooses their shaders and tile sizes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph import ops
from ...units import ceil_div
from ..gpu.recording import Bucket
from .gpu import MOST_THREADS, Dispatch, Region
from .memory import stride_of
from .resources import Argument, Resources, power_of_two_from
from .tiling import GROUP, TILE_ROWS
from .weights import Matrix

_THREADS = 64
_MOST_PLAIN_BLOCK = 64  # rows and tokens, whose F32 values then fill workgroup memory
_EXPERT_BLOCKS = 2  # of tokens, side by side; a workgroup loops over any more


class Routing(NamedTuple):
    """Makes a product one of experts."""

    routes: Region
    layer_routes: Region  # see ExpertFfn
    stride: int
    experts: int
    used: int
    sharing: int = 1  # so many consecutive choices read the same row


class Products:
    """Of one bucket."""

    def __init__(self, resources: Resources, bucket: Bucket) -> None:
        self._resources, self._tuning, self._bucket = resources, resources.tuning, bucket
        self.packed: set[ops.Buffer] = set()  # whose operands are up to date

    def packing(self, buffer: ops.Buffer) -> dict[str, Region]:
        """The argument for a shader that writes the whole buffer, if it is to pack it too. That saves a dispatch."""
        if buffer not in self._resources.operands or self._bucket.rows_of(buffer) < self._tuning.packed_rows:
            return {}
        self.packed.add(buffer)
        return {"operand": self._resources.operands[buffer]}

    def multiply(
        self,
        matrices: Sequence[Matrix],
        x: ops.Buffer,
        out: ops.Buffer,
        accumulate: bool = False,
        routing: Routing | None = None,
    ) -> Iterator[Dispatch]:
        resources, rows = self._resources, self._bucket.rows_of(x)
        for matrix in matrices:
            is_packed = self._tuning.packed_dot and rows >= self._tuning.packed_rows and not matrix.tiling.is_dense
            if is_packed and x not in self.packed:
                groups, buffers = stride_of(x) // GROUP, {"x": resources.floats(x), **self.packing(x)}
                grid = ceil_div(groups, _THREADS), rows
                yield resources.dispatch("quantize", _THREADS, grid, {}, groups=groups, **buffers)
            constants = {"tiling": matrix.tiling, "tile_rows": TILE_ROWS, "is_packed": is_packed}
            arguments: dict[str, Argument] = {
                "rows": matrix.rows,
                "groups": matrix.groups,
                "tokens": rows,
                "out_stride": stride_of(out) // (routing.used if routing else 1),
                "first_column": matrix.first_row,
                "accumulate": accumulate,
                "has_affine": bool(matrix.affine),
                "used": routing.used if routing else 0,
                "sharing": routing.sharing if routing else 1,
                "routes_stride": routing.stride if routing else 0,
                "first_expert": matrix.experts.start,
                "experts": len(matrix.experts),
                "weight_quads": matrix.tiles,
                "weight_words": matrix.tiles,
                "affine": matrix.affine,
                "x": resources.operands[x] if is_packed else resources.floats(x),
                "layer_routes": routing and routing.layer_routes,
                "out": resources.floats(out),
            }
            if rows <= self._tuning.vector_limit:
                threads, grid, sizes = self._plan_matvec(matrix, rows, routing)
                routes = routing and routing.routes
                yield resources.dispatch("matvec", threads, grid, constants | sizes, routes=routes, **arguments)
            else:
                threads, grid, sizes = self._plan_matmul(matrix, rows, routing, is_packed)
                lists = routing and self._lists(x, routing)
                yield resources.dispatch("matmul", threads, grid, constants | sizes, lists=lists, **arguments)

    def gather(self, x: ops.Buffer, routing: Routing) -> Iterator[Dispatch]:
        """Many rows are multiplied expert by expert, from lists."""
        if (rows := self._bucket.rows_of(x)) > self._tuning.vector_limit:
            yield self._resources.dispatch(
                "gather",
                self._tuning.row_threads,
                (routing.experts,),
                {},
                rows=rows,
                count_word=x.per_output,
                used=routing.used,
                routes_stride=routing.stride,
                routes=routing.routes,
                lists=self._lists(x, routing),
            )

    def _lists(self, x: ops.Buffer, routing: Routing) -> Region:
        return self._resources.memory.scratch("lists", 4 * routing.experts * (self._resources.largest.rows_of(x) + 1))

    def _plan_matvec(
        self, matrix: Matrix, rows: int, routing: Routing | None
    ) -> tuple[int, tuple[int, ...], dict[str, int]]:
        tuning = self._tuning
        threads = min(tuning.vector_threads, max(_THREADS, TILE_ROWS * power_of_two_from(ceil_div(matrix.groups, 2))))
        tokens = 1 if routing else min(rows, tuning.vector_tokens, threads // TILE_ROWS)
        # Registers bound the loads in flight.
        in_flight = max(1, tuning.vector_in_flight // (2 if tokens > 2 else 1) // max(1, matrix.tiling.bits[0] // 8))
        grid = rows * routing.used if routing else rows // tokens, ceil_div(matrix.rows, TILE_ROWS)
        return threads, grid, {"tokens": tokens, "in_flight": in_flight}

    def _plan_matmul(
        self, matrix: Matrix, rows: int, routing: Routing | None, is_packed: bool
    ) -> tuple[int, tuple[int, ...], dict[str, int]]:
        tuning = self._tuning
        expected = ceil_div(rows * routing.used, routing.experts) if routing else rows
        block_rows, block_tokens = tuning.block_rows, min(tuning.block_tokens, max(16, power_of_two_from(expected)))
        if not is_packed:
            block_rows, block_tokens = min(block_rows, _MOST_PLAIN_BLOCK), min(block_tokens, _MOST_PLAIN_BLOCK)
        patch_rows, patch_tokens = tuning.patch_rows, tuning.patch_tokens
        # Each row and each token needs a thread to fetch it.
        while patch_rows * patch_tokens > min(block_rows, block_tokens):
            patch_rows, patch_tokens = sorted((max(patch_rows, patch_tokens) // 2, min(patch_rows, patch_tokens)))
        while (threads := block_rows * block_tokens // (patch_rows * patch_tokens)) > MOST_THREADS:
            patch_rows *= 2
        grid = ceil_div(expected, block_tokens), ceil_div(matrix.rows, block_rows), 1
        if routing:
            grid = _EXPERT_BLOCKS * grid[0], grid[1], len(matrix.experts)
        blocks = {"block_rows": block_rows, "block_tokens": block_tokens}
        return threads, grid, blocks | {"patch_rows": patch_rows, "patch_tokens": patch_tokens}
