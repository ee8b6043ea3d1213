"""Uploads weights. They stay quantized."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.ops import Projection
from ...graph.rope import Rope
from ...graph.tensors import Tensor, TensorSource, read_floats
from ...units import ceil_div
from .gpu import MOST_WORKGROUPS, Region
from .memory import Memory, Pool, Slab
from .tiling import GROUP, TILE_ROWS, Tiling, tiling_of

T = TypeVar("T")

_UPLOAD_BYTES = 2 << 20  # at a time
_REPACKERS = 4  # threads


class Matrix(NamedTuple):
    """What one dispatch multiplies: rows of one format, in one buffer."""

    tiling: Tiling
    tiles: Region
    affine: Region | None
    first_row: int  # among all the op's rows
    rows: int  # with experts, of each
    groups: int
    experts: range = range(0)


class Weights:
    """Uploads each thing once, when it is first asked for."""

    def __init__(self, source: TensorSource, memory: Memory) -> None:
        self._source, self._memory = source, memory
        self._uploaded: dict[Hashable, Any] = {}
        self._experts: dict[Tensor, Pool] = {}

    def stacked(self, projections: tuple[Projection, ...]) -> list[Matrix]:
        """Neighbours of one format join."""
        return self._once(projections, lambda: list(self._stack(projections)))

    def experts(self, projections: tuple[Projection, ...], count: int, layer_experts: int) -> list[Matrix]:
        """The weights may be an expert cache's slots, which layers share. Biases and scales are the layer's own."""
        return self._once(projections, lambda: list(self._stack_experts(projections, count, layer_experts)))

    def head_routes(self, heads: int) -> Region:
        """A row of routes that sends each head to the expert of its own number."""
        return self._once(("heads", heads), lambda: self._memory.upload(np.arange(heads, dtype=np.float32).repeat(2)))

    def floats(self, *tensors: Tensor | None) -> Region | None:
        """One after another, with zeros up to a whole group."""

        def upload() -> Region:
            values = np.concatenate([read_floats(self._source, tensor).ravel() for tensor in given])
            return self._memory.upload(np.pad(values, (0, -len(values) % GROUP)))

        given = tuple(tensor for tensor in tensors if tensor)
        return self._once(given, upload) if given else None

    def number(self, tensor: Tensor) -> float:
        return self._once(tensor, lambda: read_floats(self._source, tensor).item())

    def turns(self, rope: Rope, context: int) -> Region:
        """For turning.wgsl."""

        def upload() -> Region:
            fractions = np.append(rope.frequencies(self._source, context), 0) / (2 * np.pi) % 1  # never empty
            table = np.zeros((len(fractions), 2), np.uint64)
            table[:, 0], table[: len(rope.axes), 1] = (fractions * 2.0**63).astype(np.uint64) * np.uint64(2), rope.axes
            return self._memory.upload(table)

        return self._once(rope, upload)

    def reload(self, experts: Tensor) -> None:
        """The source yields whole experts."""
        self._fill_experts(experts, experts.shape[1])

    def _once(self, key: Hashable, upload: Callable[[], T]) -> T:
        if key not in self._uploaded:
            self._uploaded[key] = upload()
        return self._uploaded[key]

    def _stack(self, projections: Sequence[Projection]) -> Iterator[Matrix]:
        first_row = 0
        for fmt, run in groupby(projections, key=lambda projection: projection.weight.format):
            parts = list(run)
            tiling, columns, rows = tiling_of(fmt), parts[0].weight.columns, sum(part.weight.rows for part in parts)
            pool = self._memory.pool(ceil_div(rows, TILE_ROWS), tiling.tile_bytes(columns), MOST_WORKGROUPS)
            pieces = (piece for part in parts for _, piece in self._source.read_rows(part.weight))
            self._fill(tiling, columns, [([slab.region for slab in pool.slabs], pieces)])
            affine = self._affine(parts, 1, [part.weight.rows for part in parts])
            for slab in pool.slabs:
                own = range(rows)[slab.first * TILE_ROWS :][: slab.items * TILE_ROWS]
                factors = None if affine is None else self._memory.upload(affine[0, own.start : own.stop])
                yield Matrix(tiling, slab.region, factors, first_row + own.start, len(own), ceil_div(columns, GROUP))
            first_row += rows

    def _stack_experts(self, projections: Sequence[Projection], count: int, layer_experts: int) -> Iterator[Matrix]:
        first_row = 0
        for part in projections:
            tensor = part.weight
            tiling, rows = tiling_of(tensor.format), tensor.rows // count
            if tensor not in self._experts:
                self._experts[tensor] = self._memory.pool(count, rows // TILE_ROWS * tiling.tile_bytes(tensor.columns))
                self._fill_experts(tensor, rows)
            affine = self._affine([part], layer_experts, [rows])
            factors = None if affine is None else self._memory.upload(affine)
            for slab in self._experts[tensor].slabs:
                yield Matrix(tiling, slab.region, factors, first_row, rows, tensor.columns // GROUP, _numbers(slab))
            first_row += rows

    def _affine(self, parts: Sequence[Projection], experts: int, rows: Sequence[int]) -> Floats | None:
        """[expert][row][scale, bias]"""
        if not any(part.bias or part.is_scaled for part in parts):
            return None
        blocks = [np.empty((experts, count, 2), np.float32) for count in rows]
        for part, block in zip(parts, blocks, strict=True):
            block[..., 0] = part.read_scales(self._source)[:, None]
            block[..., 1] = read_floats(self._source, part.bias) if part.bias else 0
        return np.concatenate(blocks, axis=1)

    def _fill_experts(self, tensor: Tensor, rows: int) -> None:
        by_expert = groupby(_cut(self._source.read_rows(tensor), rows), key=lambda piece: piece[0])
        jobs = (([self._experts[tensor].item(expert)], (piece for _, piece in own)) for expert, own in by_expert)
        self._fill(tiling_of(tensor.format), tensor.columns, jobs)

    def _fill(self, tiling: Tiling, columns: int, jobs: Iterable[tuple[Sequence[Region], Iterator[Bytes]]]) -> None:
        """Each job is some regions of tiles, and their rows."""
        waiting: deque[tuple[Region, Future[Bytes]]] = deque()
        with ThreadPoolExecutor(_REPACKERS, "repack") as threads:
            for target, rows in (upload for job in jobs for upload in _uploads(tiling, columns, *job)):
                waiting.append((target, threads.submit(tiling.repack, rows)))
                if len(waiting) > _REPACKERS:
                    oldest, packed = waiting.popleft()
                    self._memory.gpu.load(oldest, packed.result())
            for target, packed in waiting:
                self._memory.gpu.load(target, packed.result())


def _numbers(slab: Slab) -> range:
    return range(slab.first, slab.first + slab.items)


def _cut(pieces: Iterable[tuple[int, Bytes]], rows: int) -> Iterator[tuple[int, Bytes]]:
    """Yields (expert, some of its rows)."""
    for first, piece in pieces:
        for expert in range(first // rows, ceil_div(first + len(piece), rows)):
            yield expert, piece[max(0, expert * rows - first) : (expert + 1) * rows - first]


def _uploads(
    tiling: Tiling, columns: int, regions: Sequence[Region], pieces: Iterator[Bytes]
) -> Iterator[tuple[Region, Bytes]]:
    """Copies the rows into portions of whole tiles, with zeros after the last."""
    tile_bytes, rest = tiling.tile_bytes(columns), next(pieces, None)
    step = max(1, _UPLOAD_BYTES // tile_bytes) * tile_bytes
    for region in regions:
        for start in range(0, region.size, step):
            size = min(step, region.size - start)
            rows = empty = np.zeros((size // tile_bytes * TILE_ROWS, tiling.row_bytes(columns)), np.uint8)
            while len(empty) and rest is not None:
                count = min(len(empty), len(rest))
                empty[:count, : rest.shape[1]] = rest[:count]
                empty, rest = empty[count:], rest[count:] if count < len(rest) else next(pieces, None)
            yield region.part(start, size), rows
