"""The pool of KV cache pages with attention sinks. A sequence's pages are a ring buffer, so none are shared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Ints
from ..graph.batch import common_length
from ..kv_cache.pages import PAGE_TOKENS, pages_for
from ..kv_cache.streaming import ENDLESS, STEP_ROWS, Sinks
from .page_pool import Lease

_OVERRUN = 96  # tokens that a multi-step decode or draft tokens may have written past those that were kept


@dataclass(eq=False)
class _Kept:
    """A finished sequence's pages, which its next turn may take over."""

    lease: Lease
    tokens: Ints

    def reusable(self, tokens: Ints, salt: bytes, cache_tokens: int) -> int:
        length, written = common_length(self.tokens, tokens), self.lease.high_water
        has_its_window = written <= cache_tokens or length >= written - STEP_ROWS
        is_worth_it = 2 * length >= len(self.tokens)  # since the rest is lost
        return length if has_its_window and is_worth_it and salt == self.lease.salt else 0


class RingPool:
    """Offers what `PagePool` does."""

    def __init__(self, size: int, sinks: Sinks, keeps_prefixes: bool = True) -> None:
        self.size = size
        self._cache_tokens, self._keeps_prefixes = sinks.cache_tokens, keeps_prefixes
        self._free = list(reversed(range(size)))
        self._kept: list[_Kept] = []  # the oldest first

    @property
    def available(self) -> int:
        return len(self._free) + sum(len(kept.lease.pages) for kept in self._kept)

    def pages_needed(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> int:
        return self._pages_for(len(tokens))

    def lease(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> Lease:
        length, kept = self._best(tokens[: len(tokens) - 1 if reusable is None else reusable], salt)
        lease = Lease(salt=salt)
        if kept and reusable in (None, length):  # a recurrent state is of use at its own position alone
            self._kept.remove(kept)
            lease, kept.lease.reused = kept.lease, length
        self.extend(lease, len(tokens))
        return lease

    def extend(self, lease: Lease, length: int) -> bool:
        missing = self._pages_for(length) - len(lease.pages)
        if missing > self.available:
            return False
        while missing > len(self._free):
            self._free += self._kept.pop(0).lease.pages
        lease.pages += [self._free.pop() for _ in range(missing)]
        return True

    def reach(self, lease: Lease) -> int:
        tokens = len(lease.pages) * PAGE_TOKENS
        return ENDLESS if tokens == self._cache_tokens else tokens

    def surplus(self, lease: Lease, length: int) -> int:
        return max(0, len(lease.pages) - self._pages_for(length))

    def trim(self, lease: Lease, length: int) -> None:
        self._free += [lease.pages.pop() for _ in range(self.surplus(lease, length))]

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        pass

    def release(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        lease.high_water = max(lease.high_water, computed + _OVERRUN)
        if self._keeps_prefixes:
            self._kept.append(_Kept(lease, np.array(tokens[:computed], np.int32)))
        else:
            self._free += lease.pages

    def cached_length(self, tokens: Sequence[int], salt: bytes) -> int:
        return self._best(tokens[:-1], salt)[0]

    def take_copies(self) -> list[tuple[int, int]]:
        return []

    def _best(self, tokens: Sequence[int], salt: bytes) -> tuple[int, _Kept | None]:
        text = np.array(tokens, np.int32)
        options = ((kept.reusable(text, salt, self._cache_tokens), kept) for kept in self._kept)
        return max((option for option in options if option[0]), key=lambda option: option[0], default=(0, None))

    def _pages_for(self, length: int) -> int:
        return pages_for(min(length, self._cache_tokens))
