"""A quick numeric check of a backend against the reference, so that a bad driver or build never serves."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ..arrays import Bytes
from ..errors import BackendError
from ..graph import ops
from ..graph.batch import Batch, Chunk, Limits
from ..graph.formats import F32, Q8_0
from ..graph.program import Program
from ..graph.rope import Rope
from ..graph.tensors import Tensor
from .base import Backend
from .reference.backend import ReferenceExecutable

_WIDTH = 64
_TOLERANCE = 2e-3  # squared error, relative to the signal
_LIMITS = Limits(pages=3, context=96, rows=70, sequences=1)


_GROWTH, _SHRINK = 2.0**17, Tensor("shrink", F32, (1,))


class _SeededWeights:
    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        random = np.random.default_rng(list(tensor.name.encode()))
        if tensor == _SHRINK:
            yield 0, np.array([[1 / _GROWTH]], np.float32).view(np.uint8)
            return
        if tensor.format == F32:
            yield 0, random.uniform(0.5, 1.5, (1, tensor.columns)).astype(np.float32).view(np.uint8)
            return
        blocks = random.integers(256, size=(tensor.nbytes // Q8_0.block_bytes, Q8_0.block_bytes), dtype=np.uint8)
        blocks[:, :2] = np.array([0.002 * (_GROWTH if tensor.name == "large" else 1)], np.float16).view(np.uint8)
        yield 0, blocks.reshape(tensor.rows, -1)


def _program() -> Program:
    def matrix(name: str, rows: int = _WIDTH) -> ops.Projection:
        return ops.Projection(Tensor(name, Q8_0, (_WIDTH, rows)))

    hidden, normed, inner = (ops.Buffer(name, _WIDTH) for name in ("hidden", "normed", "inner"))
    qkv, cache = ops.Buffer("qkv", 3 * _WIDTH), ops.KvCache(0, 1, _WIDTH)
    steps = (
        ops.Embed(matrix("table", _LIMITS.context).weight, hidden),
        ops.Norm(hidden, Tensor("norm", F32, (_WIDTH,)), 1e-6, normed),
        ops.Matmul(normed, (matrix("qkv", qkv.width),), qkv),
        ops.RopeAndCache(qkv, 1, cache, Rope(_WIDTH, 1e4, half_split=True)),
        ops.Attention(qkv, 1, cache, _WIDTH**-0.5, inner),
        ops.Matmul(inner, (matrix("output"),), hidden, accumulate=True),
        ops.GatedMatmul(normed, matrix("gate"), matrix("up"), inner),
        ops.Matmul(inner, (matrix("down"),), hidden, accumulate=True),
        ops.GatedMatmul(normed, matrix("other gate"), matrix("large"), inner),  # beyond F16's range
        ops.Matmul(inner, (ops.Projection(matrix("other down").weight, scale=_SHRINK),), hidden, accumulate=True),
    )
    return Program(steps, None, hidden)


def self_test(backend: Backend) -> None:
    program = _program()
    reference = ReferenceExecutable(program, _SeededWeights(), _LIMITS)
    with closing(backend.compile(program, _SeededWeights(), _LIMITS)) as tested:
        for tokens in (range(_LIMITS.rows), [_LIMITS.rows]):  # a prefill, then a decode step
            batch = Batch.of([Chunk(0, tokens, tokens[0], range(_LIMITS.pages), 0)])
            expected = reference.run(batch, None)
            error = float(((tested.run(batch, None) - expected) ** 2).sum() / (expected**2).sum())
            if not error < _TOLERANCE:
                raise BackendError(
                    f"{backend.device.backend} failed its numeric self-test, with an error of {error:.2g}: "
                    "update the driver or install Layerline again, and please report it"
                )
