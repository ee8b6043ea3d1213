"""The launches of RoPE with the cache write, and of attention."""

from collections.abc import Iterator
from typing import Any

from ...graph import ops
from ...units import ceil_div
from ..gpu.step_buffer import max_query_tiles
from .activations import FUSED_ROWS, Activations
from .compiler import kernel
from .launch import Heads, Launch, StepData
from .sources import attention_defines
from .weights import Weights

_SPLIT_ROWS = 128  # rows * splits: a few rows need their pages shared out to fill the GPU
_MIN_SPLITS = 4


class AttentionLayer:
    """One op's view of a KV cache."""

    def __init__(
        self,
        op: ops.RopeAndCache | ops.Attention,
        pages: Any,
        activations: Activations,
        step: StepData,
        cache_groups: int,
    ) -> None:
        self._activations, self._step, self._defines = activations, step, attention_defines(op, cache_groups)
        sketches = ops.Buffer("sketches", 2 * op.heads * op.cache.head_size) if self._defines["HAS_SKETCH"] else None
        qkv, *others = (part and activations.floats(part).data.ptr for part in (op.qkv, op.sink_queries, sketches))
        self._heads = Heads(pages.data.ptr, qkv, op.heads, op.cache.kv_heads, *others)

    def store(self, op: ops.RopeAndCache, rows: int, weights: Weights) -> Iterator[Launch]:
        rope = weights.turns(op.rope), op.rope.dimensions // 2, op.rope.half_split, op.rope.magnitude
        norms = weights.vector(op.query_norm), weights.vector(op.key_norm), op.epsilon
        grid = ceil_div(op.heads + 2 * op.cache.kv_heads, 4), rows
        for for_sinks in (True, False) if op.sink_queries else (False,):
            yield Launch(self._kernel("rope"), grid, 128, (self._heads, self._step, *rope, *norms, for_sinks))
        if op.cache.codec:
            yield Launch(self._kernel("encode"), grid, 128, (self._heads, self._step))

    def attend(self, op: ops.Attention, rows: int, sequences: int) -> Iterator[Launch]:
        step, activations, size = self._step, self._activations, op.cache.head_size
        rotated = ops.Buffer("rotated", op.out.width) if op.cache.codec else None
        out = activations.destination(rotated or op.out, rows)
        splits = max(_MIN_SPLITS, _SPLIT_ROWS // rows) if rows <= FUSED_ROWS else 1
        slots = max(_SPLIT_ROWS, FUSED_ROWS * _MIN_SPLITS) * op.heads
        partials = activations.array(("partials", op.heads, size), slots * (size + 2) * 4)
        tiles = max_query_tiles(rows, sequences, op.heads // op.cache.kv_heads)
        grid = ceil_div(tiles * splits, 4), op.cache.kv_heads
        yield Launch(self._kernel("attend"), grid, 128, (self._heads, step, op.scale, splits, partials, out))
        if splits > 1:
            yield Launch(self._kernel("merge"), (op.heads, rows), 256, (partials, splits, step, out))
        if rotated:
            arguments = activations.floats(rotated), activations.destination(op.out, rows)
            yield Launch(self._kernel("rotate_back"), (ceil_div(op.heads, 4), rows), 128, arguments)

    def _kernel(self, name: str) -> int:
        return kernel("attention.cu", name, **self._defines)
