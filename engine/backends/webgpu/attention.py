"""Lowers the ops that write and read the KV cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...graph import ops
from ...kv_cache.pages import PAGE_TOKENS
from ...units import ceil_div
from ..gpu.step_buffer import Tiling, max_query_tiles
from .gpu import MOST_THREADS, WORKGROUP_BYTES, Dispatch, Region
from .memory import Slab, stride_of
from .resources import Argument, Resources, power_of_two_from
from .tuning import Tuning

MOST_HEAD_SIZE = 640  # four queries of that size leave room in workgroup memory for the rest

_THREADS = 64
_SPLIT_ROWS = 64  # rows * splits: a few rows need their keys shared out to fill the GPU
_NO_WINDOW = 1 << 30


class AttentionPlan(NamedTuple):
    threads: int
    tiling: Tiling


def plan_attention(tuning: Tuning, op: ops.Attention, rows: int) -> AttentionPlan:
    size, group = op.cache.head_size, op.heads // op.cache.kv_heads
    threads, queries = min(tuning.attention_threads, _THREADS), tuning.attention_queries
    if rows <= tuning.vector_limit:
        threads, queries = tuning.attention_threads, min(queries, max(4, power_of_two_from(group)))
    threads = min(MOST_THREADS, max(threads, power_of_two_from(op.cache.value_size // 4)))
    while queries > 4 and 4 * (queries * (size + threads + 1) + 2 * threads) > WORKGROUP_BYTES:
        queries //= 2
    return AttentionPlan(threads, Tiling(group, queries))


def attend(resources: Resources, op: ops.Attention, rows: int, packing: dict[str, Region]) -> Iterator[Dispatch]:
    tuning, cache, limits = resources.tuning, op.cache, resources.limits
    (threads, tiling), value_quads = plan_attention(tuning, op, rows), cache.value_size // 4
    blocks = ceil_div(min(limits.context, op.window or limits.context), threads)
    splits = max(1, min(tuning.attention_splits, _SPLIT_ROWS // rows, blocks))
    part_rows = max(min(_SPLIT_ROWS, resources.largest.rows * tuning.attention_splits), resources.largest.rows)
    parts = resources.memory.scratch("parts", 16 * part_rows * op.heads * (value_quads + 1))
    in_flight, slice_keys = max(1, 4 * tuning.attention_in_flight // tiling.queries), power_of_two_from(value_quads)
    constants = {
        "queries": tiling.queries,
        "head_quads": cache.head_size // 4,
        "value_quads": value_quads,
        "slice_keys": slice_keys,
        "is_latent": bool(cache.latent),
        "keys_in_flight": math.gcd(in_flight, cache.head_size // 4),
        "values_in_flight": min(in_flight, slice_keys),
    }
    for slab in resources.pools[cache].slabs:
        yield resources.dispatch(
            "attend",
            threads,
            (cache.kv_heads, splits, max_query_tiles(rows, min(rows, limits.sequences), *tiling)),
            constants | {"goes_on": slab.first > 0},
            **_pages(resources, op, slab),
            stride=stride_of(op.qkv) // 4,
            query_tiles=resources.section(tiling),
            window=op.window or _NO_WINDOW,
            ahead=op.ahead,
            ahead_only_in_images=op.ahead_only_in_images,
            scale=op.scale,
            qkv=resources.floats(op.qkv),
            parts=parts,
        )
    yield resources.dispatch(
        "merge",
        _THREADS,
        (ceil_div(op.heads * value_quads, _THREADS), rows),
        {"in_flight": tuning.in_flight, "packs": bool(packing)},
        **packing,
        heads=op.heads,
        value_quads=value_quads,
        splits=splits,
        block_keys=threads,
        has_sink_logits=bool(op.sink_logits),
        parts=parts,
        sink_logits=resources.weights.floats(op.sink_logits),
        out=resources.floats(op.out),
    )


def rope_and_cache(resources: Resources, op: ops.RopeAndCache, rows: int) -> Iterator[Dispatch]:
    """Queries turn in place, and so only in the first dispatch."""
    rope, size, slabs = op.rope, op.cache.head_size, resources.pools[op.cache].slabs
    for slab in slabs if op.stores else slabs[:1]:
        first_head = op.heads if slab.first else 0
        yield resources.dispatch(
            "rope",
            max(32, power_of_two_from(size // 4)),
            (op.qkv.width // size - first_head, rows),
            {},
            **_turning(resources, op, slab),
            first_head=first_head,
            stride=stride_of(op.qkv) // 4,
            pairs=rope.dimensions // 2,
            half_split=rope.half_split,
            has_axes=bool(rope.axes),
            norms_queries=bool(op.query_norm),
            norms_keys=bool(op.key_norm),
            norms_values=op.norms_values,
            original_context=rope.original_context,
            temperature=rope.temperature,
            query_norm=resources.weights.floats(op.query_norm),
            key_norm=resources.weights.floats(op.key_norm),
            qkv=resources.floats(op.qkv),
        )


def rope_and_cache_latent(resources: Resources, op: ops.RopeAndCacheLatent, rows: int) -> Iterator[Dispatch]:
    for slab in resources.pools[op.cache].slabs:
        yield resources.dispatch(
            "rope_latent",
            _THREADS,
            (1 if slab.first else 1 + op.heads, rows),
            {},
            **_turning(resources, op, slab),
            latent=op.cache.latent // 4,
            plain_quads=op.plain.width // op.heads // 4,
            queries=resources.floats(op.queries),
            compressed=resources.floats(op.compressed),
            norm=resources.weights.floats(op.norm),
            plain=resources.floats(op.plain),
            out=resources.floats(op.out),
        )


def _turning(resources: Resources, op: ops.RopeAndCache | ops.RopeAndCacheLatent, slab: Slab) -> dict[str, Argument]:
    turns = resources.weights.turns(op.rope, resources.limits.context)
    return _pages(resources, op, slab) | {"turns": turns, "magnitude": op.rope.magnitude, "epsilon": op.epsilon}


def _pages(resources: Resources, op: ops.CacheOp, slab: Slab) -> dict[str, Argument]:
    cache = op.cache
    return {
        "block_table": resources.section("block_table") + resources.pool_sizes[cache].group,
        "tables": resources.limits.tables,
        "first_page": slab.first,
        "pages": slab.items,
        "page_quads": (1 if cache.latent else 2) * cache.kv_heads * PAGE_TOKENS * cache.head_size // 4,
        "kv_heads": cache.kv_heads,
        "head_quads": cache.head_size // 4,
        "heads": op.heads,
        "cache": slab.region,
    }
