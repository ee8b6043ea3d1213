"""The pool of KV cache pages, and the prefix cache over it. Every stage holds the same pages for its own layers."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..kv_cache.pages import PAGE_TOKENS, pages_for


class Label(NamedTuple):
    """What a cached page holds: `tokens`, after the text whose digest is `parent`."""

    parent: bytes
    tokens: tuple[int, ...]

    def digest(self) -> bytes:
        return hashlib.blake2b(self.parent + array("q", self.tokens).tobytes(), digest_size=16).digest()


@dataclass(eq=False)
class Lease:
    """One sequence's pages in one pool."""

    pages: list[int] = field(default_factory=list)  # its block table
    first: int = 0  # in a sliding window: the entries before this one are no longer held
    salt: bytes = b""
    reused: int = 0  # tokens that the cache already held
    published: int = 0  # full pages that the cache knows of
    digest: bytes = b""  # of the salt and those pages' tokens
    high_water: int = 0  # in a ring buffer: no later position has been written


class PagePool:
    """A page is in use, cached (unused, but findable by its tokens until it is needed) or free.

    A cached page that must make room moves to host memory, if there is any. Pages there are numbered on from `size`.
    """

    def __init__(self, size: int, keeps_prefixes: bool = True, host_size: int = 0) -> None:
        self.size = size
        self._keeps_prefixes = keeps_prefixes
        self._users = [0] * (size + host_size)
        self._free, self._free_on_host = list(reversed(range(size))), list(range(size, size + host_size))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._on_host: OrderedDict[int, None] = OrderedDict()  # likewise
        self._labels: dict[int, Label] = {}
        self._children: dict[bytes, dict[tuple[int, ...], int]] = {}  # parent digest -> tokens -> page
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def pages_needed(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> int:
        """How many of the available pages `lease` would take."""
        if not self._keeps_prefixes:
            return pages_for(len(tokens))
        lease, _ = self._match(tokens if reusable is None else tokens[: reusable + 1], salt)
        return pages_for(len(tokens)) - sum(self._users[page] > 0 for page in lease.pages)

    def lease(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> Lease:
        """Pages for all of `tokens`, sharing what the cache holds of the first `reusable` under the same salt."""
        lease = Lease(salt=salt, digest=salt)
        if self._keeps_prefixes:
            lease, label = self._match(tokens if reusable is None else tokens[: reusable + 1], salt)
            self._hold(lease, label)
        self.extend(lease, len(tokens))
        return lease

    def take_copies(self) -> list[tuple[int, int]]:
        """(from, to), which must reach the stages, in this order, before any more pages are used."""
        copies, self._copies = self._copies, []
        return copies

    def room(self, lease: Lease) -> int:
        """How many more pages the lease may take."""
        return self.available

    def reach(self, lease: Lease) -> int:
        return len(lease.pages) * PAGE_TOKENS

    def extend(self, lease: Lease, length: int) -> bool:
        """Makes the lease hold `length` tokens, or leaves it as it is."""
        missing = pages_for(length) - len(lease.pages)
        if missing > 0 and missing > self.room(lease):
            return False
        lease.pages += [self._take() for _ in range(missing)]
        return True

    def surplus(self, lease: Lease, length: int) -> int:
        """How many pages the lease holds beyond `length` tokens."""
        return max(0, len(lease.pages) - pages_for(length))

    def trim(self, lease: Lease, length: int) -> None:
        for _ in range(self.surplus(lease, length)):
            self._users[page := lease.pages.pop()] = 0
            self._free.append(page)

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Offers the full pages among the first `computed` tokens to other sequences."""
        while (start := lease.published * PAGE_TOKENS) + PAGE_TOKENS <= computed:
            label = Label(lease.digest, tuple(tokens[start : start + PAGE_TOKENS]))
            self._label(lease.pages[lease.published], label)
            lease.published, lease.digest = lease.published + 1, label.digest()

    def release(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        self.publish(lease, tokens, computed)
        if tail := tuple(tokens[lease.published * PAGE_TOKENS : computed]):
            self._label(lease.pages[lease.published], Label(lease.digest, tail))
        for page in reversed(lease.pages[lease.first :]):  # so that the end of a text is evicted before its beginning
            self._let_go(page)

    def cached_length(self, tokens: Sequence[int], salt: bytes) -> int:
        lease, label = self._match(tokens, salt)
        return lease.reused + self._closest(label)[0]

    def _hold(self, lease: Lease, following: Label) -> None:
        """Takes the pages that were found in the cache, and as much of the next one as matches `following`."""
        # A page that matches only in part is copied, since the rest of it will be overwritten.
        (shared, source), found = self._closest(following), lease.pages[lease.first :]
        for page in (*found, source) if shared else found:  # none of them may be evicted meanwhile
            (self._cached if page < self.size else self._on_host).pop(page, None)
        for page in found:
            self._users[page] += page < self.size
        copies = [self._copy_of(source)] if shared else []
        lease.pages[lease.first :] = [page if page < self.size else self._fetch(page) for page in found] + copies
        lease.reused += shared

    def _let_go(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._labels:
            self._cached[page] = None
        else:
            self._free.append(page)

    def _match(self, tokens: Sequence[int], salt: bytes) -> tuple[Lease, Label]:
        """The full pages that the cache has for `tokens`, not yet held; and what the next page would have to be."""
        lease = Lease(salt=salt, digest=salt)
        reusable = (len(tokens) - 1) * self._keeps_prefixes  # the last token must be computed, for its logits
        while True:
            label = Label(lease.digest, tuple(tokens[lease.reused : min(lease.reused + PAGE_TOKENS, reusable)]))
            page = self._children.get(label.parent, {}).get(label.tokens)
            if page is None or len(label.tokens) < PAGE_TOKENS:
                return lease, label
            lease.pages.append(page)
            lease.reused, lease.published, lease.digest = lease.reused + PAGE_TOKENS, len(lease.pages), label.digest()

    def _label(self, page: int, label: Label) -> None:
        if self._keeps_prefixes and self._children.setdefault(label.parent, {}).setdefault(label.tokens, page) == page:
            self._labels[page] = label

    def _take(self) -> int:
        page = self._free.pop() if self._free else self._evict()
        self._users[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        if not self._free_on_host and self._on_host:
            self._free_on_host.append(oldest := self._on_host.popitem(last=False)[0])
            self._forget(oldest)
        if self._free_on_host:
            self._on_host[target := self._free_on_host.pop()] = None
            self._move(page, target)
        else:
            self._forget(page)
        return page

    def _fetch(self, on_host: int) -> int:
        self._move(on_host, page := self._take())
        self._free_on_host.append(on_host)
        return page

    def _copy_of(self, source: int) -> int:
        """`source` has been taken off its list, and goes back on."""
        if source < self.size and not self._users[source]:
            self._cached[source] = None  # if it is the very page that gets evicted, it still holds the same
        page = self._take()
        if source >= self.size:
            self._on_host[source] = None
        if page != source:
            self._copies.append((source, page))
        return page

    def _move(self, source: int, target: int) -> None:
        self._labels[target] = label = self._labels.pop(source)
        self._children[label.parent][label.tokens] = target
        self._copies.append((source, target))

    def _forget(self, page: int) -> None:
        label = self._labels.pop(page)
        del self._children[label.parent][label.tokens]
        if not self._children[label.parent]:
            del self._children[label.parent]

    def _closest(self, wanted: Label) -> tuple[int, int]:
        """(tokens in common, page) of the sibling that begins most like `wanted`."""
        best = 0, 0
        for tokens, page in self._children.get(wanted.parent, {}).items():
            shared, limit = 0, min(len(tokens), len(wanted.tokens))
            while shared < limit and tokens[shared] == wanted.tokens[shared]:
                shared += 1
            best = max(best, (shared, page))
        return best
