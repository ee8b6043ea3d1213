"""The launches of RoPE with the cache write, and of attention."""

from collections.abc import Iterator
from typing import Any

from ...graph import ops
from ...graph.batch import Limits
from ...graph.rope import Rope
from ...units import ceil_div
from ..gpu.step_buffer import max_query_tiles
from .activations import FUSED_ROWS, Activations
from .compiler import kernel
from .launch import Heads, Launch, RopeData, StepData, address
from .sources import attention_defines, attention_team
from .weights import Weights

_SPLIT_ROWS = 128  # rows * splits: a few rows need their pages shared out to fill the GPU
_MIN_SPLITS = 4


class AttentionLayer:
    """One op's view of a KV cache."""

    def __init__(
        self, op: ops.CacheOp, pages: Any, weights: Weights, activations: Activations, step: StepData, limits: Limits
    ) -> None:
        self._weights, self._activations, self._step, self._limits = weights, activations, step, limits
        self._defines, size = attention_defines(op, limits.tables), op.cache.head_size
        sketches = ops.Buffer("sketches", 2 * op.heads * size) if self._defines["HAS_SKETCH"] else None
        qkv, for_sinks = (op.out, None) if isinstance(op, ops.RopeAndCacheLatent) else (op.qkv, op.sink_queries)
        first, *others = (part and activations.floats(part).data.ptr for part in (qkv, for_sinks, sketches))
        self._heads = Heads(pages.data.ptr, first, op.heads, op.cache.kv_heads, qkv.width // size, *others)

    def store(self, op: ops.RopeAndCache, rows: int) -> Iterator[Launch]:
        norms = self._weights.vector(op.query_norm), self._weights.vector(op.key_norm), op.epsilon, op.norms_values
        grid, arguments = (ceil_div(self._heads.row_heads, 4), rows), (self._heads, self._step, self._rope(op.rope))
        for for_sinks in (True, False) if op.sink_queries else (False,):
            yield Launch(self._kernel("rope", "rope.cu"), grid, 128, (*arguments, *norms, for_sinks))
        if op.cache.codec:
            yield Launch(self._kernel("encode", "rope.cu"), grid, 128, (self._heads, self._step))

    def store_latent(self, op: ops.RopeAndCacheLatent, rows: int) -> Launch:
        floats = self._activations.floats
        arguments = self._heads, self._step, self._rope(op.rope), floats(op.queries), op.plain.width // op.heads
        arguments += floats(op.compressed), self._weights.vector(op.norm), op.epsilon, floats(op.plain)
        return Launch(self._kernel("rope", "rope.cu"), (ceil_div(op.heads + 1, 4), rows), 128, arguments)

    def attend(self, op: ops.Attention, rows: int) -> Iterator[Launch]:
        step, activations, size = self._step, self._activations, op.cache.value_size
        rotated = ops.Buffer("rotated", op.out.width) if op.cache.codec else None
        out = activations.destination(rotated or op.out, rows)
        splits = max(_MIN_SPLITS, _SPLIT_ROWS // rows) if rows <= FUSED_ROWS else 1
        slots = max(_SPLIT_ROWS, FUSED_ROWS * _MIN_SPLITS) * op.heads
        partials = activations.array(("partials", op.heads, size), slots * (size + 2) * 4)
        tiles = max_query_tiles(rows, self._limits.sequences, op.heads // op.cache.kv_heads)
        grid = ceil_div(tiles * splits * attention_team(op.cache), 4), op.cache.kv_heads
        arguments = self._heads, step, op.scale, self._weights.vector(op.sink_logits), splits, partials, out
        yield Launch(self._kernel("attend"), grid, 128, arguments)
        if splits > 1:
            yield Launch(self._kernel("merge"), (op.heads, rows), 256, (partials, splits, step, out))
        if rotated:
            arguments = activations.floats(rotated), activations.destination(op.out, rows)
            yield Launch(self._kernel("rotate_back"), (ceil_div(op.heads, 4), rows), 128, arguments)

    def _rope(self, rope: Rope) -> RopeData:
        turns, pairs = address(self._weights.turns(rope, self._limits.context)), rope.dimensions // 2
        settings = rope.half_split, rope.original_context, rope.magnitude, rope.temperature
        return RopeData(turns, address(self._weights.axes(rope)), pairs, *settings)

    def _kernel(self, name: str, file: str = "attention.cu") -> int:
        return kernel(file, name, **self._defines)
