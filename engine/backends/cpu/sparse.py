"""The phases of sparse attention and of residual streams."""

from collections.abc import Iterator
from ctypes import Structure
from typing import Protocol

from ...graph.batch import Limits
from ...graph.buffers import Buffer
from ...graph.sparse_ops import (
    CachedRowsOp,
    ChooseBlocks,
    ConvolveRows,
    PoolBlock,
    RowCache,
    SparseAttention,
    StoreRows,
)
from ...graph.stream_ops import STREAMS, GateStreams, ReadStreams, StreamOp, WeighStreams, WriteStreams
from . import abi
from .weights import Weights

_SCORED_ROWS = 32  # at once, which bounds the memory for an indexer's scores


class Memory(Protocol):
    """Where a program's things lie."""

    weights: Weights

    def address(self, buffer: Buffer) -> int: ...

    def row_cache(self, cache: RowCache) -> abi.RowCache: ...

    def scratch(self, rows: int, width: int) -> int: ...


def stream_phase(op: StreamOp, memory: Memory) -> tuple[str, Structure]:
    at, floats = memory.address, memory.weights.floats
    match op:
        case WeighStreams():
            settings = op.streams.width // STREAMS, op.out.width, False, op.iterations, op.epsilon, op.floor
            return "weigh_streams", abi.StreamsOp(
                at(op.streams), None, at(op.out), floats(op.scale), floats(op.base), *settings
            )
        case ReadStreams():
            weights, width = (at(op.weights), op.weights.width) if op.weights else (None, 0)
            return "read_streams", abi.StreamsOp(at(op.streams), weights, at(op.out), None, None, op.out.width, width)
        case WriteStreams():
            sizes = op.x.width, op.weights.width, op.mixes
            return "write_streams", abi.StreamsOp(at(op.x), at(op.weights), at(op.out), None, None, *sizes)
        case GateStreams():
            return "gate_streams", abi.StreamsOp(at(op.value), at(op.queries), at(op.out), width=op.value.width)


def cached_rows_phases(op: CachedRowsOp, memory: Memory, limits: Limits) -> Iterator[tuple[str, Structure]]:
    at, floats, cache = memory.address, memory.weights.floats, memory.row_cache(op.cache)
    match op:
        case StoreRows():
            yield "store_rows", abi.CachedRowsOp(cache, at(op.x), None, op.x.width)
        case PoolBlock():
            yield "pool_block", abi.CachedRowsOp(cache, at(op.out), floats(op.bias), op.out.width, op.block)
        case ConvolveRows():
            taps = floats(op.taps, transposed=True)
            yield "convolve_rows", abi.CachedRowsOp(cache, at(op.out), taps, op.out.width, op.dilation)
        case ChooseBlocks():
            blocks = limits.context // op.cache.block + 1
            pointers = at(op.queries), op.weights and at(op.weights), memory.scratch(_SCORED_ROWS, blocks), at(op.out)
            for first in range(0, limits.rows, _SCORED_ROWS):
                settings = abi.ChooseOp(cache, *pointers, op.heads, op.count, blocks, first, _SCORED_ROWS)
                yield from (("score_blocks", settings), ("choose_blocks", settings))
        case SparseAttention():
            pooled = memory.row_cache(op.pooled) if op.pooled else abi.RowCache()
            pointers = at(op.queries), op.chosen and at(op.chosen), floats(op.sink_logits), at(op.out)
            sizes = op.queries.width, op.heads, op.kv_heads, op.head_size, op.value_start, op.value_size
            seen = op.block, op.chosen.width - 1 if op.chosen else 0, op.window
            yield "sparse_attention", abi.SparseAttentionOp(cache, pooled, *pointers, *sizes, *seen, op.scale)
