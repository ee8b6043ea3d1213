"""The pool of pages for sliding-window layers. A sequence holds only the pages that its next token attends to.

Pages that have left a window stay in the prefix cache until they are needed. A cached prefix is of use only up to a
position whose whole window is still there.
"""

from collections.abc import Collection, Sequence

from ..kv_cache.pages import PAGE_TOKENS, pages_for
from ..kv_cache.sliding_window import first_window_page, window_span
from .page_pool import Label, Lease, PagePool


class WindowPool(PagePool):
    """Each lease has a quota of one window, which nobody else can take. So a prompt, once admitted, always gets on."""

    def __init__(
        self, size: int, window: int, keeps_prefixes: bool = True, host_size: int = 0, whole_rows: int = 0
    ) -> None:
        """A prompt with images has a larger quota, since up to `whole_rows` of them must pass in one chunk."""
        super().__init__(size, keeps_prefixes, host_size)
        self._window, self._whole_rows = window, whole_rows
        self._quotas: dict[Lease, int] = {}

    @property
    def available(self) -> int:
        """A shared page counts for each of its users, since each may slide past it and need another."""
        return self.size - sum(max(quota, _held(lease)) for lease, quota in self._quotas.items())

    def room(self, lease: Lease) -> int:
        return self.available + max(0, self._quotas[lease] - _held(lease))

    def pages_needed(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> int:
        chunk = self._whole_rows if self._whole_rows and min(tokens) < 0 else 0
        return min(pages_for(len(tokens)), window_span(self._window + chunk))

    def longest_prefix(self, tokens: Sequence[int], salt: bytes) -> int:
        """How many of `tokens` a sequence can skip, as far as this pool goes."""
        pages, rest = self._find(tokens, salt)
        best, last_missing = 0, -1
        for index, page in enumerate([*pages, None]):
            end = index * PAGE_TOKENS + (self._closest(rest)[0] if index == len(pages) else 0)
            if last_missing < first_window_page(end, self._window):
                best = end
            if page is None:
                last_missing = index
        return best

    def lease(self, tokens: Sequence[int], reusable: int | None, salt: bytes) -> Lease:
        """The window before `reusable`, which must come from `longest_prefix`. Later pages are taken chunk by chunk."""
        pages, rest = self._find(tokens[: reusable or 0], salt)
        first = first_window_page(reusable or 0, self._window)
        table = [0] * first + [page for page in pages[first:] if page is not None]
        lease = Lease(table, first, salt, len(pages) * PAGE_TOKENS, len(pages), rest.parent)
        self._quotas[lease] = self.pages_needed(tokens, reusable, salt)
        self._hold(lease, rest)
        return lease

    def slide(self, lease: Lease, position: int, resume_points: Collection[int]) -> None:
        """Lets go of the published pages that the token at `position` does not attend to.

        Those in the window of a point where another request is likely to resume are evicted in their turn. The others
        go first, or one long prompt would push every conversation out of the cache.
        """
        for index in range(lease.first, min(lease.published, first_window_page(position, self._window))):
            page, lease.pages[index], lease.first = lease.pages[index], 0, index + 1
            self._let_go(page)
            is_wanted = any(first_window_page(at, self._window) <= index <= at // PAGE_TOKENS for at in resume_points)
            if page in self._cached and not is_wanted and index >= lease.reused // PAGE_TOKENS:
                self._cached.move_to_end(page, last=False)

    def release(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        super().release(lease, tokens, computed)
        del self._quotas[lease]

    def _find(self, tokens: Sequence[int], salt: bytes) -> tuple[list[int | None], Label]:
        """The cached page, if any, for each full page of `tokens`; and the label of the rest."""
        pages, digest = [], salt
        for start in range(0, len(tokens) + 1, PAGE_TOKENS):
            label = Label(digest, tuple(tokens[start : start + PAGE_TOKENS]))
            if len(label.tokens) < PAGE_TOKENS:
                return pages, label
            pages.append(self._children.get(digest, {}).get(label.tokens))
            digest = label.digest()
        raise AssertionError("the last label is never full")


def _held(lease: Lease) -> int:
    return len(lease.pages) - lease.first
