"""Chooses the shader, and its sizes, for attention."""

from typing import NamedTuple

from ...graph.ops import Attention, KvCache
from ...kv_cache.pages import PAGE_TOKENS
from ...units import ceil_div
from .gpu import Gpu, Kernel, power_of_two_from
from .products import is_few

SPLIT_ROWS = 64  # rows * splits: a few rows need their keys shared out to fill the GPU
_MOST_LANES = 8  # attend_cooperative.comp's threads to a query


class AttentionPlan(NamedTuple):
    kernel: Kernel
    queries: int  # of a workgroup
    splits: int


def cache_constants(cache: KvCache) -> tuple[tuple[int, int], ...]:
    """Of heads.glsl and coded.glsl."""
    constants = {2: cache.head_size, 17: cache.latent}
    if cache.sinks:
        constants |= {10: cache.sinks.sink_pages, 11: cache.sinks.ring_pages}
    if codec := cache.codec:
        constants |= {12: codec.keys.bits, 13: codec.values.bits, 14: codec.keys.is_turbo, 15: codec.has_sketch}
    return tuple((number, int(value)) for number, value in constants.items())


def head_kernel(shader: str, cache: KvCache) -> Kernel:
    """With a thread for each value of a head."""
    return Kernel(shader, max(32, power_of_two_from(cache.head_size)), cache_constants(cache))


def needs_plain_shader(cache: KvCache) -> bool:
    """It alone scores keys with more than one query. It also does its own rotating."""
    return bool(cache.sinks or (cache.codec and cache.codec.has_sketch))


def plan_attention(gpu: Gpu, op: Attention, rows: int, context: int) -> AttentionPlan:
    tuning, size = gpu.tuning, op.cache.head_size
    blocks = ceil_div(min(context, op.window or context), tuning.attention_threads)
    splits = max(1, min(tuning.attention_splits, SPLIT_ROWS // rows, blocks))
    if needs_plain_shader(op.cache):
        return AttentionPlan(head_kernel("attend_any", op.cache), 1, splits)
    threads = min(tuning.attention_threads, 256 if size <= 64 else 128)  # what shared memory has room for
    shader, threads = "attend", max(threads, power_of_two_from(op.cache.value_size // 4))
    constants, queries = dict(cache_constants(op.cache)), tuning.attention_queries
    while queries > 4 and 4 * queries * (size + threads + 9) > gpu.hardware.limits.maxComputeSharedMemorySize:
        queries //= 2
    if is_few(gpu, rows):
        constants[4] = tuning.attention_in_flight
        queries = min(queries, max(4, power_of_two_from(op.heads // op.cache.kv_heads)))
    elif not op.cache.latent and (fitting := _fit_cooperative(gpu, size)):
        shader, (threads, queries) = "attend_cooperative", fitting
    return AttentionPlan(Kernel(shader, threads, (*constants.items(), (3, queries))), queries, splits)


def _fit_cooperative(gpu: Gpu, head_size: int) -> tuple[int, int] | None:
    """(threads, queries)"""
    hardware = gpu.hardware
    if not gpu.tuning.cooperative_matrices or head_size > gpu.tuning.attention_head_limit:
        return None
    fragment = hardware.fragments[0]
    if not 1 <= hardware.subgroup_size // fragment.m <= _MOST_LANES:
        return None
    page_bytes, query_bytes = PAGE_TOKENS * (2 * head_size + 16), 6 * PAGE_TOKENS + 32 + 4 * fragment.n
    subgroups = min(gpu.tuning.attention_subgroups, hardware.max_threads // hardware.subgroup_size)
    while page_bytes + subgroups * fragment.m * query_bytes > hardware.limits.maxComputeSharedMemorySize:
        subgroups //= 2
    return subgroups * hardware.subgroup_size, subgroups * fragment.m
