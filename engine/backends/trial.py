"""Times a backend on two layers of a typical model's shapes, with made-up weights."""

import time
from contextlib import closing
from typing import NamedTuple

from ..graph import ops
from ..graph.batch import Batch, Chunk, Limits
from ..graph.formats import F32, Q4_K
from ..graph.program import Program
from ..graph.rope import Rope
from ..graph.tensors import Tensor
from ..kv_cache.pages import pages_for
from .base import Backend, Executable
from .filler_weights import FillerWeights

NEEDED_BYTES = 512 << 20
_LAYERS, _HEAD_SIZE = 2, 128
_WIDTH = 4096  # the weights then take 220 MB, which is more than a cache holds
_PROMPT_ROWS = 128
_SECONDS = 0.3  # for each kind of step; an idle GPU takes a while to raise its clock


class Timing(NamedTuple):
    """The seconds of one step."""

    prefill: float
    decode: float

    @property
    def cost(self) -> float:
        """Their geometric mean, so that twice the speed is worth as much in one as in the other."""
        return (self.prefill * self.decode) ** 0.5


def time_backend(backend: Backend, width: int = _WIDTH) -> Timing:
    pages = range(pages_for(_PROMPT_ROWS + 1))
    limits = Limits(pages=len(pages), context=_PROMPT_ROWS + 1, rows=_PROMPT_ROWS, sequences=1)
    prompt, token = Chunk(0, [0] * _PROMPT_ROWS, 0, pages, 1), Chunk(0, [0], _PROMPT_ROWS, pages, 1)
    with closing(backend.compile(_program(width), FillerWeights(), limits)) as executable:
        return Timing(*(_least_seconds(executable, Batch.of([chunk])) for chunk in (prompt, token)))


def _least_seconds(executable: Executable, batch: Batch) -> float:
    """The first run, which may compile kernels, does not count towards the time allowed."""
    seconds: list[float] = []
    while sum(seconds[1:]) < _SECONDS:
        started = time.perf_counter()
        executable.run(batch, None)
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _program(width: int) -> Program:
    heads = width // _HEAD_SIZE
    kv_heads = max(1, heads // 4)
    hidden, normed, attended = (ops.Buffer(name, width) for name in ("hidden", "normed", "attended"))
    qkv, inner = ops.Buffer("qkv", width + 2 * kv_heads * _HEAD_SIZE), ops.Buffer("inner", 3 * width)

    def layer(index: int) -> tuple[ops.Op, ...]:
        def matrix(name: str, given: ops.Buffer, result: ops.Buffer) -> ops.Projection:
            return ops.Projection(Tensor(f"{index}.{name}", Q4_K, (given.width, result.width)))

        cache = ops.KvCache(index, kv_heads, _HEAD_SIZE)
        return (
            ops.Norm(hidden, Tensor(f"{index}.attention_norm", F32, (width,)), 1e-6, normed),
            ops.Matmul(normed, (matrix("qkv", normed, qkv),), qkv),
            ops.RopeAndCache(qkv, heads, cache, Rope(_HEAD_SIZE, 1e4, half_split=True)),
            ops.Attention(qkv, heads, cache, _HEAD_SIZE**-0.5, attended),
            ops.Matmul(attended, (matrix("output", attended, hidden),), hidden, accumulate=True),
            ops.Norm(hidden, Tensor(f"{index}.ffn_norm", F32, (width,)), 1e-6, normed),
            ops.GatedMatmul(normed, matrix("gate", normed, inner), matrix("up", normed, inner), inner),
            ops.Matmul(inner, (matrix("down", inner, hidden),), hidden, accumulate=True),
        )

    embed, result = ops.Embed(Tensor("table", Q4_K, (width, 64)), hidden), ops.Buffer("last", width, per_output=True)
    layers = (op for index in range(_LAYERS) for op in layer(index))
    return Program((embed, *layers, ops.SelectOutputs(hidden, result)), None, result)
