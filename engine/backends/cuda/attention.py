"""The launches of RoPE with the cache write, and of attention."""

from collections.abc import Iterator
from typing import Any

from ...graph import ops
from ...graph.batch import Limits
from ...graph.rope import Rope
from ...kv_cache.pages import PAGE_TOKENS
from ...units import ceil_div
from ..gpu.step_buffer import max_query_tiles
from .activations import FUSED_ROWS, Activations
from .card import current_card
from .compiler import Kernel, kernel
from .launch import Heads, Launch, RopeData, StepData, address
from .sources import attention_defines, attention_team
from .weights import Weights

_SPLIT_ROWS = 128  # rows * splits: a few rows need their pages shared out to fill the GPU
_MIN_SPLITS = 4
_WARP_QUERIES, PROMPT_QUERIES = 16, 128
_HOPPER_HEAD_SIZES, _HOPPER_PAGES = (64, 128), 12  # the second in shared memory
_SMALL_HEAD_SIZE = 128  # see QUERY_TILES in prompt_attention.cu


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

    def store_latent(self, op: ops.RopeAndCacheLatent, rows: int) -> Launch:
        floats = self._activations.floats
        arguments = self._heads, self._step, self._rope(op.rope), floats(op.queries), op.plain.width // op.heads
        arguments += floats(op.compressed), self._weights.vector(op.norm), op.epsilon, floats(op.plain)
        return Launch(self._kernel("rope", "rope.cu"), (ceil_div(op.heads + 1, 4), rows), 128, arguments)

    def attend(self, op: ops.Attention, rows: int, tile_queries: int) -> Iterator[Launch]:
        step, activations, size = self._step, self._activations, op.cache.value_size
        splits = max(_MIN_SPLITS, _SPLIT_ROWS // rows) if rows <= FUSED_ROWS else 1
        rotated = ops.Buffer("rotated", op.out.width) if op.cache.codec and splits == 1 else None
        out = activations.destination(rotated or op.out, rows)
        tiles = max_query_tiles(rows, self._limits.sequences, op.heads // op.cache.kv_heads, tile_queries)
        arguments = self._heads, step, op.scale, self._weights.vector(op.sink_logits)
        if tile_queries == PROMPT_QUERIES:
            yield self._attend_prompt(op, tiles, (*arguments, out))
        else:
            slots = max(_SPLIT_ROWS, FUSED_ROWS * _MIN_SPLITS) * op.heads
            partials = activations.array(("partials", op.heads, size), slots * (size + 2) * 4)
            grid = ceil_div(tiles * splits * attention_team(op.cache), 4), op.cache.kv_heads
            yield Launch(self._kernel("attend"), grid, 128, (*arguments, splits, partials, out))
            if splits > 1:
                yield Launch(
                    self._kernel("merge"),
                    (op.heads, rows),
                    256,
                    (partials, splits, step, out),
                )
        if rotated:
            arguments = activations.floats(rotated), activations.destination(op.out, rows)
            yield Launch(self._kernel("rotate_back"), (ceil_div(op.heads, 4), rows), 128, arguments)

    def _attend_prompt(self, op: ops.Attention, tiles: int, arguments: tuple[Any, ...]) -> Launch:
        size, grid = op.cache.head_size, (op.cache.kv_heads, tiles)
        if current_card().has_warpgroups and size in _HOPPER_HEAD_SIZES:
            function = self._kernel("attend_prompt", "hopper_attention.cu")
            return Launch(function, grid, 384, arguments, _HOPPER_PAGES * _page_bytes(op))
        function = self._kernel("attend_prompt", "prompt_attention.cu")
        return Launch(function, grid, 128 if size <= _SMALL_HEAD_SIZE else 256, arguments, _prompt_shared_bytes(op))

    def _rope(self, rope: Rope) -> RopeData:
        turns, pairs = address(self._weights.turns(rope, self._limits.context)), rope.dimensions // 2
        settings = rope.half_split, rope.original_context, rope.magnitude, rope.temperature
        return RopeData(turns, address(self._weights.axes(rope)), pairs, *settings)

    def _kernel(self, name: str, file: str = "attention.cu") -> Kernel:
        return kernel(file, name, **self._defines)


def tile_queries(op: ops.Attention, is_prompt: bool) -> int:
    """How many queries share a read of the cache: a block's in a prompt, if the kernels for that take the op."""
    cache = op.cache
    is_plain = attention_team(cache) == 1 and not (
        cache.latent or cache.sinks or (cache.codec and cache.codec.has_sketch)
    )
    fits = _prompt_shared_bytes(op) <= current_card().shared_bytes
    return PROMPT_QUERIES if is_prompt and is_plain and fits else _WARP_QUERIES


def _prompt_shared_bytes(op: ops.Attention) -> int:
    """Two pages, and for a small head half of the queries, which are as large as a third."""
    return (2 + (op.cache.head_size <= _SMALL_HEAD_SIZE)) * _page_bytes(op)


def _page_bytes(op: ops.Attention) -> int:
    """Of one head's keys and values, as F16."""
    return 4 * PAGE_TOKENS * op.cache.head_size
