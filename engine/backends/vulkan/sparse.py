"""The dispatches of sparse attention and of residual streams."""

from collections.abc import Hashable, Iterator
from typing import Protocol

from ...graph.batch import Limits
from ...graph.buffers import Buffer
from ...graph.sparse_ops import ChooseBlocks, ConvolveRows, PoolBlock, Rotate, RowCache, SparseAttention, StoreRows
from ...graph.stream_ops import STREAMS, GateStreams, ReadStreams, StreamOp, WeighStreams, WriteStreams
from ...units import ceil_div
from ..gpu.step_buffer import Tiling
from .attention import SPLIT_ROWS
from .commands import Argument, Dispatch, Region
from .gpu import Kernel
from .tiling import stride_of
from .weights import Weights

_THREADS, _QUERIES = 128, 8  # every device has so many threads, and no value has more quads
_SCORED_ROWS = 128  # at once, which bounds the memory for an indexer's scores
_SCORING_WORKGROUPS = 1024  # for all those rows


class Layout(Protocol):
    """Where a program's things lie."""

    weights: Weights
    limits: Limits
    step: dict[str | Tiling, Region]

    def floats(self, buffer: Buffer) -> Region: ...

    def row_cache(self, cache: RowCache) -> list[Argument]: ...

    def scratch(self, name: Hashable, size: int) -> Region: ...


def stream_dispatch(op: StreamOp, rows: int, layout: Layout) -> Dispatch:
    floats, out = layout.floats, layout.floats(op.out)
    arguments: list[Argument]
    match op:
        case WeighStreams():
            vectors, quads = map(layout.weights.floats, (op.scale, op.base)), op.streams.width // STREAMS // 4
            function, arguments = (
                0,
                [floats(op.streams), None, out, *vectors, quads, op.out.width, op.iterations, False],
            )
            arguments += [float(op.epsilon), float(op.floor)]
        case ReadStreams():
            weights, width = (floats(op.weights), op.weights.width) if op.weights else (None, 0)
            function, arguments = 1, [floats(op.streams), weights, out, None, None, op.out.width // 4, width]
        case WriteStreams():
            sizes = op.x.width // 4, op.weights.width, 0, op.mixes
            function, arguments = 2, [floats(op.x), floats(op.weights), out, None, None, *sizes]
        case GateStreams():
            function, arguments = 3, [floats(op.value), floats(op.queries), out, None, None, op.value.width // 4]
    grid = STREAMS if isinstance(op, GateStreams) else 1, rows
    return Dispatch(Kernel("streams", _THREADS, ((1, function),)), grid, arguments)


def row_dispatches(
    op: Rotate | StoreRows | PoolBlock | ConvolveRows | ChooseBlocks, rows: int, layout: Layout
) -> Iterator[Dispatch]:
    def by_quad(function: int, cache: RowCache, weights: Region | None = None, span: int = 0) -> Dispatch:
        arguments = [layout.row_cache(cache), layout.step["rows"], layout.floats(main), weights, main.width // 4, span]
        return Dispatch(
            Kernel("cached_rows", _THREADS, ((1, function),)), (ceil_div(main.width // 4, _THREADS), rows), arguments
        )

    main = op.flow.main
    match op:
        case Rotate():
            rope, pairs = op.rope, op.rope.dimensions // 2
            pointers = (
                layout.step["rows"],
                layout.weights.turns(rope, layout.limits.context),
                layout.floats(main).part(4 * op.start),
            )
            settings = stride_of(main), op.heads, op.head_size, pairs, op.block, rope.half_split, op.is_back
            grid = ceil_div(op.heads * pairs, _THREADS), rows
            yield Dispatch(Kernel("rotate", _THREADS), grid, [*pointers, *settings, float(rope.magnitude)])
        case StoreRows():
            yield by_quad(0, op.cache)
        case PoolBlock():
            yield by_quad(1, op.cache, layout.weights.floats(op.bias), op.block)
        case ConvolveRows():
            yield by_quad(2, op.cache, layout.weights.floats(op.taps), op.dilation)
        case ChooseBlocks():
            yield from _choose(op, rows, layout)


def _choose(op: ChooseBlocks, rows: int, layout: Layout) -> Iterator[Dispatch]:
    floats, blocks = layout.floats, layout.limits.context // op.cache.block + 1
    inputs = layout.row_cache(op.cache), layout.step["rows"], floats(op.queries), op.weights and floats(op.weights)
    outputs = layout.scratch("scores", 4 * _SCORED_ROWS * blocks), floats(op.out)
    for first in range(0, rows, _SCORED_ROWS):
        count, arguments = min(_SCORED_ROWS, rows - first), [*inputs, *outputs, first, op.heads, op.count, blocks]
        grid = min(ceil_div(blocks, _THREADS), _SCORING_WORKGROUPS // count), count
        kernel = Kernel("score_blocks", _THREADS, ((1, op.cache.width // 4),))
        yield Dispatch(kernel, grid, arguments, operations=2 * count * blocks * op.queries.width)
        yield Dispatch(Kernel("choose_blocks", _THREADS), (count,), arguments)


def attend_sparsely(op: SparseAttention, rows: int, parts: Region, layout: Layout) -> Dispatch:
    """Its grid's second number is that of the splits, whose `parts` are still to be merged."""
    keys, quads = (
        op.most_keys(layout.limits.context),
        (size // 4 for size in (op.head_size, op.value_start, op.value_size)),
    )
    seen = op.block, op.window, op.chosen.width - 1 if op.chosen else 0, 1 if op.pooled else max(1, op.block)
    kernel = Kernel("attend_sparse", _THREADS, tuple(enumerate((op.heads, op.kv_heads, *quads, *seen), 1)))
    arguments = [layout.row_cache(op.cache), layout.row_cache(op.pooled or op.cache), layout.step["rows"]]
    arguments += [
        layout.floats(op.queries),
        op.chosen and layout.floats(op.chosen),
        parts,
        stride_of(op.queries) // 4,
        float(op.scale),
    ]
    splits = max(1, min(SPLIT_ROWS // rows, ceil_div(keys, _THREADS)))
    grid = op.kv_heads * ceil_div(op.heads // op.kv_heads, _QUERIES), splits, rows
    return Dispatch(kernel, grid, arguments, operations=4 * rows * keys * op.heads * op.head_size)
