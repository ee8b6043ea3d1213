"""The KV cache is paged: a sequence's block table lists its pages, which need not lie together."""

from enum import IntEnum
from typing import NamedTuple

from ..units import ceil_div

PAGE_TOKENS = 32  # the kernels are written for this size


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class CacheGroup(IntEnum):
    """Layers whose caches have the same lifetime share a pool, and a block table in each sequence."""

    FULL = 0  # keys and values of every token
    WINDOW = 1  # of a sliding window's tokens alone
    STATE = 2  # recurrent state: one slot, in place of a block table


class CacheCopy(NamedTuple):
    """Of a page or a slot, in every layer of the group."""

    group: CacheGroup
    source: int
    target: int
