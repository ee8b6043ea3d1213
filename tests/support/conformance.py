"""Runs a program on a backend and on the NumPy reference, and compares them."""

import numpy as np
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup

from .numbers import VULKAN_NAME, backend, squared_error

FULL, WINDOW, STATE = CacheGroup
LIMITS = Limits(pages=96, context=1024, rows=200, sequences=40, states=6)
ROW_COUNTS = [1, 2, 7, 13, 33, 64, 65, 200, 3]

# Squared error relative to the signal.
F32_ROUNDING = 1e-11
F16_ROUNDING = 2e-6
INT8_ACTIVATIONS = 2e-4


def matmul_tolerance(name, *formats):
    if name == "cuda":
        return F16_ROUNDING
    dense = F16_ROUNDING if name == VULKAN_NAME else F32_ROUNDING
    return INT8_ACTIVATIONS if any(fmt.block_values > 1 for fmt in formats) else dense


def assert_conforms(name, program, tensors, batches, tolerance, spread=1.0, is_coarse=False):
    tested, reference = (backend(which).compile(program, tensors, LIMITS) for which in (name, "reference"))
    for step, batch in enumerate(batches):
        batch.check(LIMITS, vocabulary=1000)
        hidden = None
        if program.input:
            hidden = tensors.random.standard_normal((batch.rows, program.input.width), np.float32) * spread
        if is_coarse:  # exact in F16, and with many ties
            hidden = np.round(hidden * 16) / 16
        actual, expected = tested.run(batch, hidden), reference.run(batch, hidden)
        assert actual.shape == expected.shape
        for row in range(len(expected)):  # one wrong row must not hide among right ones
            assert squared_error(actual[row], expected[row]) < tolerance, f"step {step}, row {row} of {batch.rows}"
    tested.close()


def interleaved_sequences(random):
    """Three sequences on shuffled pages and slots: ragged prefill and decode. Then a fork, and a slot used again."""
    free = random.permutation(LIMITS.pages).tolist()
    tables = [[free.pop() for _ in range(24)] for _ in range(3)]
    lengths = [0, 0, 0]
    for counts in ([1, 0, 0], [150, 33, 5], [190, 1, 1], [1, 1, 1], [200, 0, 0], [1, 0, 0], [2, 30, 17], [1, 1, 0]):
        yield Batch.of([Chunk(i, [0] * n, lengths[i], tables[i], state=5 - 2 * i) for i, n in enumerate(counts) if n])
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
    fork = [tables[0][0], free.pop()]
    yield Batch.of(
        [Chunk(3, [0, 0], 45, fork, state=0)],
        [CacheCopy(FULL, tables[0][1], fork[1]), CacheCopy(STATE, 3, 2), CacheCopy(STATE, 2, 0)],
    )
    yield Batch.of([Chunk(4, [0, 0], 0, tables[2], state=5)])
