"""The pool of cache pages, and the prefix cache over it. Every stage holds the same pages for its own layers."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engine.batch import PAGE_TOKENS, pages_for

_ROOT = b""


class _Label(NamedTuple):
    """What a cached page holds: `tokens`, after the text whose digest is `parent`."""

    parent: bytes
    tokens: tuple[int, ...]

    def digest(self) -> bytes:
        return hashlib.blake2b(self.parent + array("i", self.tokens).tobytes(), digest_size=16).digest()


@dataclass
class Lease:
    """One sequence's pages."""

    pages: list[int] = field(default_factory=list)
    reused: int = 0  # tokens that the cache already held
    copy: tuple[int, int] | None = None  # (from, to): must reach the stages before the sequence's first step
    published: int = 0  # full pages that the cache knows of
    digest: bytes = _ROOT  # of those pages' tokens


class PagePool:
    """A page is in use, cached (unused, but findable by its tokens until it is needed) or free."""

    def __init__(self, size: int, keeps_prefixes: bool = True) -> None:
        self.size = size
        self._keeps_prefixes = keeps_prefixes
        self._users = [0] * size
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._labels: dict[int, _Label] = {}
        self._children: dict[bytes, dict[tuple[int, ...], int]] = {}  # parent digest -> tokens -> page

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def lease(self, tokens: Sequence[int], spare: int = 0, reusable: int | None = None) -> Lease | None:
        """Pages for all of `tokens`, sharing what the cache holds of the first `reusable`.

        None unless `spare` pages would be left over.
        """
        lease, label = self._match(tokens if reusable is None else tokens[: reusable + 1])
        taken = pages_for(len(tokens)) - sum(self._users[page] > 0 for page in lease.pages)
        if taken + spare > self.available:
            return None
        for page in lease.pages:
            self._users[page] += 1
            self._cached.pop(page, None)
        # A page that matches only in part is copied, since the rest of it will be overwritten.
        shared, source = self._closest(label)
        self.extend(lease, len(tokens))
        if shared:
            lease.copy, lease.reused = (source, lease.pages[lease.published]), lease.reused + shared
        return lease

    def extend(self, lease: Lease, length: int) -> bool:
        """Makes the lease hold `length` tokens, or leaves it as it is."""
        missing = pages_for(length) - len(lease.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._free.pop() if self._free else self._evict()
            self._users[page] = 1
            lease.pages.append(page)
        return True

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Offers the full pages among the first `computed` tokens to other sequences."""
        while (start := lease.published * PAGE_TOKENS) + PAGE_TOKENS <= computed:
            label = _Label(lease.digest, tuple(tokens[start : start + PAGE_TOKENS]))
            self._label(lease.pages[lease.published], label)
            lease.published, lease.digest = lease.published + 1, label.digest()

    def release(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        self.publish(lease, tokens, computed)
        if tail := tuple(tokens[lease.published * PAGE_TOKENS : computed]):
            self._label(lease.pages[lease.published], _Label(lease.digest, tail))
        for page in reversed(lease.pages):  # so that the end of a text is evicted before its beginning
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._labels:
                self._cached[page] = None
            else:
                self._free.append(page)

    def cached_length(self, tokens: Sequence[int]) -> int:
        lease, label = self._match(tokens)
        return lease.reused + self._closest(label)[0]

    def _match(self, tokens: Sequence[int]) -> tuple[Lease, _Label]:
        """The full pages that the cache has for `tokens`, not yet held; and what the next page would have to be."""
        lease, reusable = Lease(), len(tokens) - 1  # the last token must be computed, for its logits
        while True:
            label = _Label(lease.digest, tuple(tokens[lease.reused : min(lease.reused + PAGE_TOKENS, reusable)]))
            page = self._children.get(label.parent, {}).get(label.tokens)
            if page is None or len(label.tokens) < PAGE_TOKENS:
                return lease, label
            lease.pages.append(page)
            lease.reused, lease.published, lease.digest = lease.reused + PAGE_TOKENS, len(lease.pages), label.digest()

    def _label(self, page: int, label: _Label) -> None:
        if self._keeps_prefixes and self._children.setdefault(label.parent, {}).setdefault(label.tokens, page) == page:
            self._labels[page] = label

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        label = self._labels.pop(page)
        del self._children[label.parent][label.tokens]
        if not self._children[label.parent]:
            del self._children[label.parent]
        return page

    def _closest(self, wanted: _Label) -> tuple[int, int]:
        """(tokens in common, page) of the sibling that begins most like `wanted`."""
        best = 0, 0
        for tokens, page in self._children.get(wanted.parent, {}).items():
            shared, limit = 0, min(len(tokens), len(wanted.tokens))
            while shared < limit and tokens[shared] == wanted.tokens[shared]:
                shared += 1
            best = max(best, (shared, page))
        return best
