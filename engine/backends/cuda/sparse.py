"""The launches of sparse attention and of residual streams."""

from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any

from ...graph.batch import Limits
from ...graph.sparse_ops import (
    CachedRowsOp,
    ChooseBlocks,
    ConvolveRows,
    PoolBlock,
    Rotate,
    RowCache,
    SparseAttention,
    StoreRows,
)
from ...graph.stream_ops import STREAMS, GateStreams, ReadStreams, StreamOp, WeighStreams, WriteStreams
from ...units import ceil_div
from .activations import Activations
from .compiler import kernel
from .launch import Launch, RowCacheData, StepData
from .sources import sparse_attention_defines
from .weights import Weights

_THREADS, _QUERIES = 128, 8  # of sparse_attention.cu
_SPLIT_ROWS = 32  # rows * splits: a few rows need their keys shared out to fill the GPU
_SCORED_ROWS = 128  # at once, which bounds the memory for an indexer's scores
_SCORING_BLOCKS = 1024  # of threads, for all those rows


def stream_launch(op: StreamOp, rows: int, weights: Weights, activations: Activations) -> Launch:
    floats, out = activations.floats, activations.floats(op.out)
    match op:
        case WeighStreams():
            arguments = (
                floats(op.streams),
                op.streams.width // STREAMS,
                weights.vector(op.scale),
                weights.vector(op.base),
            )
            arguments += float(op.epsilon), float(op.floor), op.iterations, out, op.out.width
            return Launch(
                kernel("streams.cu", "weigh_streams"), (rows,), min(1024, op.streams.width // STREAMS), arguments
            )
        case ReadStreams():
            given = (floats(op.weights), op.weights.width) if op.weights else (None, 0)
            name, width, arguments = "read_streams", op.out.width, (floats(op.streams), *given)
        case WriteStreams():
            name, width, arguments = (
                "write_streams",
                op.x.width,
                (floats(op.x), floats(op.weights), op.weights.width, op.mixes),
            )
        case GateStreams():
            arguments = floats(op.queries), floats(op.value), out, op.value.width
            return Launch(kernel("streams.cu", "gate_streams"), (STREAMS, rows), 256, arguments)
    return Launch(kernel("streams.cu", name), (ceil_div(width, 256), rows), 256, (*arguments, out, width))


class SparseLayers:
    """`view` says where a cache lies."""

    def __init__(
        self,
        weights: Weights,
        activations: Activations,
        step: StepData,
        limits: Limits,
        view: Callable[[RowCache], RowCacheData],
    ) -> None:
        self._weights, self._activations, self._step, self._limits, self._view = (
            weights,
            activations,
            step,
            limits,
            view,
        )

    def launches(self, op: Rotate | CachedRowsOp, rows: int) -> Iterator[Launch]:
        def by_column(name: str, columns: int, *arguments: Any) -> Launch:
            return Launch(kernel("row_cache.cu", name), (ceil_div(columns, 256), rows), 256, (self._step, *arguments))

        main, vector = op.flow.main, self._weights.vector
        values = self._activations.floats(main), main.width
        match op:
            case Rotate():
                rope, pairs, first = op.rope, op.rope.dimensions // 2, c_void_p(values[0].data.ptr + 4 * op.start)
                turning = self._weights.turns(rope, self._limits.context), pairs, rope.half_split, float(rope.magnitude)
                yield by_column(
                    "rotate",
                    op.heads * pairs,
                    *turning,
                    op.heads,
                    op.head_size,
                    op.block,
                    op.is_back,
                    first,
                    main.width,
                )
            case StoreRows():
                yield by_column("store_rows", op.cache.width, self._view(op.cache), *values)
            case PoolBlock():
                yield by_column("pool_block", main.width, self._view(op.cache), vector(op.bias), op.block, *values)
            case ConvolveRows():
                yield by_column(
                    "convolve_rows", main.width, self._view(op.cache), vector(op.taps), op.dilation, *values
                )
            case ChooseBlocks():
                yield from self._choose(op, rows)
            case SparseAttention():
                yield from self._attend(op, rows)

    def _choose(self, op: ChooseBlocks, rows: int) -> Iterator[Launch]:
        floats, blocks = self._activations.floats, self._limits.context // op.cache.block + 1
        scores = self._activations.array(
            ("scores", blocks), 4 * min(_SCORED_ROWS, self._activations.largest.rows) * blocks
        )
        score, choose = (
            kernel("choose_blocks.cu", name, HEADS=op.heads, SIZE=op.cache.width)
            for name in ("score_blocks", "choose_blocks")
        )
        for first in range(0, rows, _SCORED_ROWS):
            count, shared = (
                min(_SCORED_ROWS, rows - first),
                (self._step, self._view(op.cache), first, op.count, scores, blocks),
            )
            grid = min(ceil_div(blocks, 128), _SCORING_BLOCKS // count), count
            yield Launch(score, grid, 128, (*shared, floats(op.queries), op.weights and floats(op.weights)))
            yield Launch(choose, (count,), 256, (*shared, floats(op.out)))

    def _attend(self, op: SparseAttention, rows: int) -> Iterator[Launch]:
        floats, defines = self._activations.floats, sparse_attention_defines(op)
        splits = max(1, min(_SPLIT_ROWS // rows, ceil_div(op.most_keys(self._limits.context), _THREADS)))
        size = 4 * _SPLIT_ROWS * op.heads * (op.value_size + 4)
        parts, caches = (
            self._activations.array(("parts", size), size),
            map(self._view, (op.cache, op.pooled or op.cache)),
        )
        arguments = self._step, *caches, floats(op.queries), op.queries.width, op.chosen and floats(op.chosen)
        arguments += float(op.scale), self._weights.vector(op.sink_logits), parts, floats(op.out)
        grid = op.kv_heads * ceil_div(op.heads // op.kv_heads, _QUERIES), splits, rows
        yield Launch(kernel("sparse_attention.cu", "attend_sparse", **defines), grid, _THREADS, arguments)
        if splits > 1:
            merge = kernel("sparse_attention.cu", "merge_sparse", **defines)
            yield Launch(merge, (op.heads, rows), _THREADS, (self._step, parts, splits, floats(op.out)))
