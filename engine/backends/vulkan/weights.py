"""Uploads weights. They stay quantized, and the device repacks them into tiles."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.formats import WeightFormat
from ...graph.ops import Projection
from ...graph.rope import Rope
from ...graph.tensors import Tensor, TensorSource, read_floats
from ...kv_cache.quantization import Codec
from ...units import ceil_div, round_up
from ..conversion import held_rows
from ..grids import grid_of
from ..pinned_staging import offset_in
from .commands import Commands, Copy, Dispatch, Region
from .gpu import Kernel
from .memory import Mapped, Memory, Pool
from .tiling import GROUP, TILE_ROWS, Tiling, tiling_of

T = TypeVar("T")

MAX_GRID = 65535  # in each dimension, on every device
_UPLOAD_BYTES = 16 << 20  # at a time
_REPACK_THREADS = 256


class Matrix(NamedTuple):
    """What one dispatch multiplies: rows of one format, in one allocation."""

    tiling: Tiling
    tiles: Region  # or, for experts, a table of their addresses
    affine: Region | None
    first_row: int  # among all the op's rows
    rows: int
    groups: int
    grid: Region | None  # see grids.py


class Weights:
    """Uploads each thing once, when it is first asked for."""

    def __init__(self, source: TensorSource, memory: Memory, commands: Commands) -> None:
        self._source, self._memory, self._commands = source, memory, commands
        self._uploaded: dict[Hashable, Any] = {}
        self._pools: dict[Tensor, Pool] = {}
        self._pinned: Mapped | None = None

    def stacked(self, projections: tuple[Projection, ...], alignment: int = 1) -> list[Matrix]:
        """Each projection's rows are padded to a multiple of `alignment`. Neighbours of one format join."""
        return self._once((projections, alignment), lambda: list(self._stack(projections, alignment)))

    def experts(self, projections: tuple[Projection, ...], count: int, layer_experts: int) -> list[Matrix]:
        """The weights may be an expert cache's slots, which layers share. Biases and scales are the layer's own."""
        return self._once(projections, lambda: list(self._stack_experts(projections, count, layer_experts)))

    def stream_into(self, experts: Tensor, pool: Pool) -> None:
        """Whoever calls this fills the pool, before each product."""
        self._pools[experts] = pool

    def head_routes(self, heads: int) -> Region:
        """A row of routes that sends each head to the expert of its own number."""
        return self._once(("heads", heads), lambda: self._memory.upload(np.arange(heads, dtype=np.float32).repeat(2)))

    def floats(self, tensor: Tensor | tuple[Tensor, ...] | None) -> Region | None:
        if tensor is None:
            return None
        return self._once(
            tensor, lambda: self._memory.upload(_padded(read_floats(self._source, tensor).ravel(), GROUP))
        )

    def turns(self, rope: Rope, context: int) -> Region:
        def upload() -> Region:
            fractions = np.append(rope.frequencies(self._source, context), 0) / (2 * np.pi) % 1  # never empty
            return self._memory.upload((fractions * 2.0**63).astype(np.uint64) * np.uint64(2))

        return self._once(rope, upload)

    def axes(self, rope: Rope) -> Region | None:
        return self._once(rope.axes, lambda: self._memory.upload(np.array(rope.axes, np.uint32))) if rope.axes else None

    def levels(self, codec: Codec | None) -> Region | None:
        if codec is None:
            return None
        table = np.concatenate([_padded(np.array(part.levels[:16], np.float32), 16) for part in codec.parts])
        return self._once(codec, lambda: self._memory.upload(table))

    def open_pinned_staging(self, size: int) -> Bytes:
        self._pinned = self._memory.mapped(size)
        return self._pinned.bytes

    def reload(self, experts: Tensor) -> None:
        """The source yields whole experts. Many go in one submit, through buffers that are kept."""
        held, rows = experts.held, experts.shape[1]
        stride = round_up(rows * held.row_bytes, 256)
        room = max(stride, _UPLOAD_BYTES)
        staging, stored = self._memory.staging(room), self._once(room, lambda: self._memory.take(room))
        copies: list[Copy] = []
        repacks: list[Dispatch] = []

        def submit() -> None:
            self._commands.do(*copies, *repacks)
            copies.clear()
            repacks.clear()

        for index, pieces in groupby(held_rows(self._source, experts), key=lambda piece: piece[0] // rows):
            if (len(repacks) + 1) * stride > room:
                submit()
            start = at = len(repacks) * stride
            for _, piece in pieces:
                if self._pinned and (offset := offset_in(self._pinned.bytes, piece)) is not None:
                    source = self._pinned.region.part(offset, piece.size)
                else:
                    source = staging.region.part(at, piece.size)
                    staging.bytes[at : at + piece.size] = piece.reshape(-1)
                copies.append(Copy(source, stored.part(at), waits=False))
                at += piece.size
            moving = repack(held, stored.part(start), self._pools[experts].item(index), rows // TILE_ROWS)
            repacks.append(moving._replace(waits=not repacks))
        if repacks:
            submit()

    def _once(self, key: Hashable, upload: Callable[[], T]) -> T:
        if key not in self._uploaded:
            self._uploaded[key] = upload()
        return self._uploaded[key]

    def _stack(self, projections: Sequence[Projection], alignment: int) -> Iterator[Matrix]:
        first_row = 0
        for fmt, run in groupby(projections, key=lambda projection: projection.weight.held.format):
            parts = list(run)
            tiling, held = tiling_of(fmt), parts[0].weight.held
            rows, tile_bytes = (
                sum(round_up(part.weight.held.rows, alignment) for part in parts),
                tiling.tile_bytes(held.columns),
            )
            tiles = ceil_div(rows, TILE_ROWS)
            slabs = [
                slab
                for first in range(0, tiles, MAX_GRID)
                for slab in self._memory.take_items(min(MAX_GRID, tiles - first), tile_bytes)
            ]
            self._fill(slabs, held, (piece for part in parts for piece in self._rows(part.weight, alignment)))
            affine, done = self._affine(parts, alignment), 0
            for slab in slabs:
                count = min(slab.size // tile_bytes * TILE_ROWS, rows - done)
                own_affine = affine.part(8 * done) if affine else None
                groups = ceil_div(held.columns, GROUP)
                yield Matrix(tiling, slab, own_affine, first_row + done, count, groups, self._grid(fmt))
                done += count
            first_row += rows

    def _stack_experts(self, projections: Sequence[Projection], count: int, layer_experts: int) -> Iterator[Matrix]:
        first_row = 0
        for part in projections:
            tensor = part.weight
            tiling, columns, rows = tiling_of(tensor.held.format), tensor.held.columns, tensor.held.rows // count
            if tensor not in self._pools:
                self._pools[tensor] = self._memory.pool(count, rows // TILE_ROWS * tiling.tile_bytes(columns))
                self._fill(self._pools[tensor].slabs, tensor.held, self._rows(tensor, 1))
            is_affine, tiles = part.bias or part.is_scaled, self._pools[tensor].addresses
            affine = self._memory.upload(self._scales_and_biases(part, layer_experts, rows)) if is_affine else None
            yield Matrix(tiling, tiles, affine, first_row, rows, columns // GROUP, self._grid(tensor.format))
            first_row += rows

    def _grid(self, fmt: WeightFormat) -> Region | None:
        return self._once(fmt, lambda: self._memory.upload(grid_of(fmt))) if fmt.has_grid else None

    def _rows(self, tensor: Tensor, alignment: int) -> Iterator[Bytes]:
        yield from (piece for _, piece in held_rows(self._source, tensor))
        yield np.zeros((-tensor.held.rows % alignment, tensor.held.row_bytes), np.uint8)

    def _affine(self, parts: Sequence[Projection], alignment: int) -> Region | None:
        if not any(part.bias or part.is_scaled for part in parts):
            return None
        blocks = (self._scales_and_biases(part, 1, part.weight.held.rows) for part in parts)
        return self._memory.upload(np.concatenate([_padded(block, 2 * alignment) for block in blocks]))

    def _scales_and_biases(self, part: Projection, experts: int, rows: int) -> Floats:
        """[expert][row][scale, bias]"""
        block = np.empty((experts, rows, 2), np.float32)
        block[..., 0] = part.read_scales(self._source)[:, None]
        block[..., 1] = read_floats(self._source, part.bias) if part.bias else 0
        return block.ravel()

    def _fill(self, slabs: Sequence[Region], held: Tensor, pieces: Iterable[Bytes]) -> None:
        """Fills the slabs' tiles with the rows in `pieces`, which are like those of `held`."""
        tiling, row_bytes = tiling_of(held.format), held.row_bytes
        tile_bytes, queue = tiling.tile_bytes(held.columns), _RowQueue(pieces)
        step = max(1, min(_UPLOAD_BYTES // tile_bytes, slabs[0].size // tile_bytes, MAX_GRID)) * tile_bytes
        staging, stored = self._memory.staging(step), self._memory.temporary(step)
        for slab in slabs:
            for start in range(0, slab.size, step):
                tiles = min(step, slab.size - start) // tile_bytes
                size = tiles * TILE_ROWS * row_bytes
                queue.move_into(staging.bytes[:size].reshape(-1, row_bytes))
                moving = repack(held, stored, slab.part(start), tiles)
                self._commands.do(Copy(staging.region.part(0, size), stored), moving)
        queue.finish()
        self._memory.free(stored)


class _RowQueue:
    """Hands on rows in other portions than they come in, and zeros after the last."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest: Bytes | None = np.empty((0, 0), np.uint8)

    def move_into(self, target: Bytes) -> None:
        while len(target) and self._rest is not None:
            if count := min(len(target), len(self._rest)):
                target[:count] = self._rest[:count]
                target, self._rest = target[count:], self._rest[count:]
            else:
                self._rest = next(self._pieces, None)
        target[:] = 0

    def finish(self) -> None:
        """A source drops a piece's pages when the next is asked for."""
        assert not any(len(piece) for piece in self._pieces)


def repack(
    held: Tensor, stored: Region, target: Region, tiles: int, panels: tuple[int, Region | None, int] = (0, None, 1)
) -> Dispatch:
    """`stored` has rows like those of `held`, as the file has them.

    Or else it has the CPU's panels, `panels` is (their lanes, their places, the experts), and `target` has each one's
    address.
    """
    tiling, (lanes, places, experts) = tiling_of(held.format), panels
    sizes = tiling.block_groups, tiling.block_bytes, tiling.factor_bytes, lanes, held.format.block_bytes
    kernel = Kernel("repack", _REPACK_THREADS, tuple(enumerate(map(int, (*tiling.low, *tiling.high, *sizes)), 1)))
    grid = ceil_div(tiling.tile_bytes(held.columns) // 4, _REPACK_THREADS), tiles, experts
    return Dispatch(kernel, grid, [stored, target, places, held.row_bytes, ceil_div(held.columns, GROUP)])


def _padded(values: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(values, (0, -len(values) % multiple))
