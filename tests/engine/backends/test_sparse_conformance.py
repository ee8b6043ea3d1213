"""Sparse attention and residual streams, on every backend, against the NumPy reference."""

import numpy as np
import pytest
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.graph.ops import Buffer, Function, Pointwise
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.graph.sparse_ops import (
    ChooseBlocks,
    ConvolveRows,
    PoolBlock,
    Rotate,
    RowCache,
    SparseAttention,
    StoreRows,
)
from layerline.engine.graph.stream_ops import STREAM_WEIGHTS, GateStreams, ReadStreams, WeighStreams, WriteStreams

from support.conformance import F16_ROUNDING, F32_ROUNDING, LIMITS, assert_conforms, interleaved_sequences
from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, prompt

pytestmark = pytest.mark.parametrize("name", NATIVE_BACKENDS)


def inputs(**widths):
    """(one input, the ops that divide it, its parts)"""
    parts, starts = [Buffer(*named) for named in widths.items()], np.cumsum([0, *widths.values()]).tolist()
    x = Buffer("x", starts[-1] + 4)
    return x, [Pointwise(Function.COPY, x, part, start) for part, start in zip(parts, starts, strict=False)], parts


@pytest.mark.parametrize("width", [32, 1184])
def test_weighing_reading_and_writing_streams(name, width):
    tensors, hidden = RandomTensors(), Buffer("hidden", width)
    x, steps, (streams, weights, last) = inputs(streams=4 * width, weights=STREAM_WEIGHTS, last=4)
    for buffer, scales in (weights, 3), (last, 1):
        steps.append(
            WeighStreams(streams, tensors.vector(scales), tensors.floats(-1, 1, buffer.width), 0.1, 1e-3, 3, buffer)
        )
    steps += [ReadStreams(streams, weights, hidden), WriteStreams(hidden, weights, streams, mixes=True)]
    steps += [ReadStreams(streams, last, hidden), WriteStreams(hidden, weights, streams, mixes=False)]
    assert_conforms(name, Program(tuple(steps), x, streams), tensors, map(prompt, [1, 9, 70]), F32_ROUNDING, spread=3)


def test_gating_streams_by_their_mean(name):
    (x, steps, (keys, queries)), mean = inputs(keys=384, queries=384), Buffer("mean", 96)
    steps += [ReadStreams(keys, None, mean), GateStreams(queries, mean, keys)]
    assert_conforms(name, Program(tuple(steps), x, keys), RandomTensors(), map(prompt, [1, 9, 70]), 10 * F32_ROUNDING)


@pytest.mark.parametrize(("half_split", "block", "is_back"), [(False, 4, False), (True, 1, True)])
def test_rotate(name, half_split, block, is_back):
    tensors, x, rope = RandomTensors(), Buffer("x", 3 * 48 + 8), Rope(16, 1e4, half_split, 4.0, 64)
    program = Program((Rotate(x, rope, 3, 48, 32, block, is_back),), x, x)
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), 1e-10)


@pytest.mark.parametrize(
    ("block", "parts"), [(4, 1), (16, 2), (128, 2), (4, 4)], ids=["mean", "gated", "long", "overlapping"]
)
def test_pool_block(name, block, parts):
    tensors, cache, out = RandomTensors(), RowCache(0, "rows", 48 * parts), Buffer("out", 48)
    x, bias = Buffer("x", cache.width + 4), tensors.floats(-1, 1, cache.width // 2, block) if parts > 1 else None
    steps = StoreRows(x, cache), PoolBlock(cache, block, bias, out), Pointwise(Function.ADD, out, x)
    assert_conforms(name, Program(steps, x, x), tensors, interleaved_sequences(tensors.random), 1e-10)


def test_convolve_rows(name):
    tensors, cache, x = RandomTensors(), RowCache(0, "rows", 304), Buffer("x", 304)
    steps = StoreRows(x, cache), ConvolveRows(cache, tensors.floats(-1, 1, 4, 304), 3, x)
    assert_conforms(name, Program(steps, x, x), tensors, interleaved_sequences(tensors.random), 1e-10)


@pytest.mark.parametrize(("heads", "block", "count", "is_weighted"), [(1, 1, 300, False), (20, 4, 7, True)])
def test_choose_blocks_is_exact_and_breaks_ties_alike(name, heads, block, count, is_weighted):
    x, steps, (queries, weights, key) = inputs(queries=heads * 16, weights=20, key=16)
    cache, chosen = RowCache(0, "keys", 16, block), Buffer("chosen", count + 1)
    steps += [StoreRows(key, cache), ChooseBlocks(queries, weights if is_weighted else None, cache, chosen)]
    tensors = RandomTensors()
    tested, reference = (
        backend(which).compile(Program(tuple(steps), x, chosen), tensors, LIMITS) for which in (name, "reference")
    )
    for batch in interleaved_sequences(tensors.random):
        hidden = tensors.random.integers(-2, 3, (batch.rows, x.width)).astype(np.float32)
        assert np.array_equal(tested.run(batch, hidden), reference.run(batch, hidden))
    tested.close()


def attention_program(tensors, heads, size, row, value_size, block, count, window):
    """With a window, blocks are pooled. The indexer's inputs are coarse, so that no rounding changes its choice."""
    x, steps, (queries, token, index_query, key) = inputs(queries=heads * size, token=row, index_query=16, key=16)
    cache, keys, out = (
        RowCache(0, "tokens", row),
        RowCache(0, "keys", 16, block or 1),
        Buffer("out", heads * value_size),
    )
    pooled, chosen = (
        RowCache(0, "pooled", row, block) if window and block else None,
        Buffer("chosen", count + 1) if count else None,
    )
    steps += [StoreRows(token, cache), *([StoreRows(queries, pooled)] if pooled else [])]
    steps += [StoreRows(key, keys), ChooseBlocks(index_query, None, keys, chosen)] if chosen else []
    sinks = tensors.floats(-2, 4, heads) if window else None
    steps.append(SparseAttention(queries, heads, size, cache, size**-0.5, out, block, chosen, pooled, window, sinks))
    return Program(tuple(steps), x, out)


@pytest.mark.parametrize(
    "shape",
    [
        (3, 576, 576, 512, 1, 150, 0),
        (20, 32, 128, 32, 4, 40, 0),
        (2, 48, 48, 48, 4, 9, 20),
        (9, 16, 16, 16, 128, 0, 140),
        (1, 32, 32, 32, 0, 0, 7),
    ],
    ids=["latent", "grouped", "pooled", "all pooled", "window alone"],
)
def test_sparse_attention(name, shape):
    tensors = RandomTensors()
    program = attention_program(tensors, *shape)
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), F16_ROUNDING, is_coarse=True)


def test_an_index_key_beyond_f16_is_reported(name):
    tensors = RandomTensors()
    program = attention_program(tensors, 1, 32, 32, 32, 1, 8, 0)
    hidden = np.abs(tensors.random.standard_normal((20, program.input.width), np.float32))
    hidden[12, -10] = 1e6
    result = backend(name).compile(program, tensors, LIMITS).run(Batch.of([Chunk(0, [0] * 20, 0, [3])]), hidden)
    assert np.isfinite(result).all(axis=1).tolist() == [True] * 12 + [False] * 8
