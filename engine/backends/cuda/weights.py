"""Uploads weights. They stay quantized, and are repacked into tiles on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...arrays import Bytes
from ...graph.formats import WeightFormat
from ...graph.ops import MAX_EXPERTS, Projection
from ...graph.rope import Rope
from ...graph.tensors import Tensor, TensorSource, read_floats
from ...units import ceil_div, round_up
from ..conversion import held_rows
from .compiler import kernel
from .launch import Affine, Launch, address
from .staging import Staging
from .tiling import SPAN, TILE_ROWS, tile_places

RUN_ROWS = 8  # rows move in runs of this many
_MAX_BLOCK_ROWS = 2 * TILE_ROWS  # a matmul block reads whole tiles, at most two


@dataclass(frozen=True)
class Matrix:
    """One or more projections of one format, which a single kernel multiplies."""

    format: WeightFormat
    tiles: Any
    bias: Any | None
    rows: int
    columns: int
    scale: float = 1.0

    @property
    def spans(self) -> int:
        return ceil_div(self.columns, SPAN)

    @property
    def padded_rows(self) -> int:
        return round_up(self.rows, _MAX_BLOCK_ROWS)


class Weights:
    """Uploads each thing once, when it is first asked for."""

    def __init__(self, source: TensorSource, stream: Any) -> None:
        self._source, self._stream, self.staging = source, stream.ptr, Staging(stream)
        self._uploaded: dict[Any, Any] = {}
        self._writers: dict[Tensor, Callable[[Bytes, int], None]] = {}  # take rows, and the first one's number

    def stacked(self, projections: Sequence[Projection]) -> list[Matrix]:
        """Neighbours of one format become one matrix, unless they have scales of their own."""
        runs = groupby(projections, key=lambda part: (part.weight.held.format, part.scale, part.factor))
        return [self._matrix(tuple(run), interleaved=False) for _, run in runs]

    def interleaved(self, gate: Projection, up: Projection) -> Matrix:
        """Alternating runs of gate and up rows, so that one thread ends up with both factors."""
        return self._matrix((gate, up), interleaved=True)

    def unfused_experts(self, fused: Tensor) -> Matrix:
        """As `interleaved`, from one tensor that has each expert's gate rows and then its up rows."""
        if fused not in self._uploaded:
            held, inner = fused.held, fused.shape[1] // 2
            matrix, repack = self._blank(held.format, held.rows, held.columns)

            def write(piece: Bytes, first: int) -> None:
                for start in (first, *range(first - first % inner + inner, first + len(piece), inner)):
                    expert, row = divmod(start, 2 * inner)
                    rows = piece[start - first :][: inner - row % inner]
                    repack(rows, expert * inner + row % inner, row // inner * RUN_ROWS, 2 * RUN_ROWS)

            self._writers[fused] = write
            self.fill(fused)
            self._uploaded[fused] = matrix
        return self._uploaded[fused]

    def fill(self, tensor: Tensor) -> None:
        for first, piece in held_rows(self._source, tensor):
            self._writers[tensor](piece, first)

    def vector(self, tensor: Tensor | tuple[Tensor, ...] | None) -> Any | None:
        if tensor is not None and tensor not in self._uploaded:
            self._uploaded[tensor] = cupy.asarray(read_floats(self._source, tensor))
        return self._uploaded.get(tensor)

    def scale(self, projection: Projection) -> float:
        if ("scale", projection) not in self._uploaded:
            self._uploaded["scale", projection] = projection.read_scales(self._source).item()
        return self._uploaded["scale", projection]

    def scalar(self, tensor: Tensor | None) -> float:
        return self.scale(Projection(tensor, scale=tensor)) if tensor else 1.0

    def affine(self, parts: tuple[Projection, ...], interleaved: bool) -> Affine:
        """Of the experts in one matrix. Interleaved, `parts` is the gate and up projections, or one that has both."""
        if ("affine", parts) not in self._uploaded:
            scales = biases = None
            if any(part.is_scaled for part in parts):
                experts = max(part.scale.columns if part.scale else MAX_EXPERTS for part in parts)
                sides = (np.resize(part.read_scales(self._source), experts) for part in (parts[0], parts[-1]))
                scales = cupy.asarray(np.column_stack([*sides]).astype(np.float32))
            if bias := next((part.bias for part in parts if part.bias), None):
                blank = np.zeros((bias.rows, bias.columns), np.float32)
                rows = np.hstack([read_floats(self._source, part.bias) if part.bias else blank for part in parts])
                biases = cupy.asarray(rows.reshape(bias.rows, 1 + interleaved, -1, RUN_ROWS).swapaxes(1, 2).ravel())
            self._uploaded["affine", parts] = scales, biases
        return Affine(*map(address, self._uploaded["affine", parts]))

    def turns(self, rope: Rope, context: int) -> Any:
        if rope not in self._uploaded:
            self._uploaded[rope] = cupy.asarray(rope.frequencies(self._source, context) / (2 * np.pi))
        return self._uploaded[rope]

    def axes(self, rope: Rope) -> Any | None:
        if rope.axes and rope.axes not in self._uploaded:
            self._uploaded[rope.axes] = cupy.asarray(np.array(rope.axes, np.int32))
        return self._uploaded.get(rope.axes)

    def _matrix(self, parts: tuple[Projection, ...], interleaved: bool) -> Matrix:
        unscaled = tuple(Projection(part.weight, part.bias) for part in parts)  # a tied head shares the embedding
        if (unscaled, interleaved) not in self._uploaded:
            self._uploaded[unscaled, interleaved] = self._upload(unscaled, interleaved)
        return replace(self._uploaded[unscaled, interleaved], scale=self.scale(parts[0]))

    def _upload(self, parts: tuple[Projection, ...], interleaved: bool) -> Matrix:
        held = [part.weight.held for part in parts]
        fmt, columns, counts = held[0].format, held[0].columns, [weight.rows for weight in held]
        if interleaved:
            rows, offsets, run_stride = 2 * round_up(counts[0], RUN_ROWS), [0, RUN_ROWS], 2 * RUN_ROWS
        else:
            rows, offsets, run_stride = sum(counts), np.cumsum([0, *counts[:-1]]).tolist(), RUN_ROWS
        matrix, repack = self._blank(fmt, rows, columns)
        bias = np.zeros(matrix.padded_rows, np.float32)
        for part, offset in zip(parts, offsets, strict=True):
            self._writers[part.weight] = partial(repack, row_offset=offset, run_stride=run_stride)
            self.fill(part.weight)
            if part.bias is not None:
                row = np.arange(part.weight.held.rows)
                bias[row // RUN_ROWS * run_stride + row % RUN_ROWS + offset] = read_floats(self._source, part.bias)[0]
        return replace(matrix, bias=cupy.asarray(bias) if any(part.bias for part in parts) else None)

    def _blank(self, fmt: WeightFormat, rows: int, columns: int) -> tuple[Matrix, Callable[..., None]]:
        """A matrix of zeros, and what fills it: see `repack` in rowwise.cu."""
        spans, span_bytes, places = ceil_div(columns, SPAN), fmt.row_bytes(SPAN), cupy.asarray(tile_places(fmt))
        tiles = cupy.zeros(round_up(rows, _MAX_BLOCK_ROWS) * spans * span_bytes, np.uint8)
        # A closure that held `self` would keep the GPU's memory until a garbage collection.
        stream, staging, function = self._stream, self.staging, kernel("rowwise.cu", "repack")

        def repack(piece: Bytes, first_row: int, row_offset: int, run_stride: int) -> None:
            source = staging.upload(piece), piece.shape[1], first_row
            target = row_offset, run_stride, places, span_bytes, spans, tiles
            Launch(function, (len(piece),), 256, (*source, *target))(stream)

        return Matrix(fmt, tiles, None, rows, columns), repack
