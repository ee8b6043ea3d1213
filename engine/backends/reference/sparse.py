"""The ops of `graph/sparse_ops.py` that use a cache, one row at a time."""

from collections.abc import Callable, Mapping

import numpy as np

from ...arrays import Floats
from ...graph.buffers import Buffer
from ...graph.sparse_ops import ChooseBlocks, ConvolveRows, PoolBlock, RowCache, SparseAttention
from ...graph.tensors import Tensor
from .functions import activate, softmax

Reader = Callable[[RowCache, np.ndarray], Floats]  # gives the rows with these numbers, of the token's own sequence


def row_result(
    op: PoolBlock | ConvolveRows | ChooseBlocks | SparseAttention,
    length: int,
    values: Mapping[Buffer, Floats],
    read: Reader,
    weights: Mapping[Tensor, Floats],
) -> Floats:
    """For the token that makes its text `length` long. `values` has that token's rows."""
    match op:
        case PoolBlock():
            return _pooled(op, length, read, weights[op.bias] if op.bias else None)
        case ConvolveRows():
            tokens = length - 1 - op.dilation * np.arange(4)[::-1]
            products = weights[op.taps].T[tokens >= 0] * read(op.cache, tokens[tokens >= 0])
            return values[op.out] + activate(products.sum(axis=0))
        case ChooseBlocks():
            return _chosen(op, read(op.cache, np.arange(length // op.cache.block)), values)
        case SparseAttention():
            return _attended(op, length, values, read, weights[op.sink_logits].T if op.sink_logits else None)


def _pooled(op: PoolBlock, length: int, read: Reader, bias: Floats | None) -> Floats:
    if length % op.block:
        return np.zeros(op.out.width, np.float32)
    tokens = np.arange(max(0, length - (1 + op.overlaps) * op.block), length)
    if bias is None:
        return read(op.cache, tokens).mean(axis=0)
    values, gates = np.split(read(op.cache, tokens), 2, axis=1)
    gates = gates + bias[tokens % op.block]
    if op.overlaps:
        is_earlier = (tokens < length - op.block)[:, None]
        values, gates = (np.where(is_earlier, *np.split(part, 2, axis=1)) for part in (values, gates))
    return (values * softmax(gates, 0)).sum(axis=0)


def _chosen(op: ChooseBlocks, keys: Floats, values: Mapping[Buffer, Floats]) -> Floats:
    weights = values[op.weights] if op.weights else np.ones(op.heads, np.float32)
    scores = np.maximum(keys @ values[op.queries].reshape(op.heads, -1).T, 0) @ weights
    best, out = np.sort(np.argsort(-scores, kind="stable")[: op.count]), np.zeros(op.out.width, np.float32)
    out[: len(best)], out[-1] = best, 0 if len(keys) <= op.count or np.isfinite(scores).all() else np.nan
    return out


def _attended(
    op: SparseAttention, length: int, values: Mapping[Buffer, Floats], read: Reader, sinks: Floats | None
) -> Floats:
    blocks, poison = np.arange(length // op.block if op.block else 0), 0
    if op.chosen:
        blocks, poison = values[op.chosen][:-1][: len(blocks)].astype(np.intp), values[op.chosen][-1]
    latest = np.arange(length - (min(op.window, length) if op.window else length % op.block), length)
    far = (
        read(op.pooled, blocks)
        if op.pooled
        else read(op.cache, (blocks[:, None] * op.block + np.arange(op.block)).ravel())
    )
    rows = np.vstack([far, read(op.cache, latest)])
    keys, cached = (
        rows[:, start:][:, : op.kv_heads * op.head_size].reshape(len(rows), op.kv_heads, -1).swapaxes(0, 1)
        for start in (0, op.value_start)
    )
    queries = values[op.queries][: op.heads * op.head_size].reshape(op.kv_heads, -1, op.head_size)
    scores = (queries @ keys.swapaxes(1, 2)).reshape(op.heads, -1) * np.float32(op.scale)
    shares = softmax(scores if sinks is None else np.hstack([scores, sinks]), 1)[:, : len(rows)]
    return (shares.reshape(op.kv_heads, -1, len(rows)) @ cached[..., : op.value_size]).ravel() + poison
