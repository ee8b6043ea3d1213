"""How many pages the layers with a sliding window need. They keep each sequence's window, not its whole text."""

from .pages import PAGE_TOKENS, pages_for

# A pool holds at least this many windows, for running requests and cached conversations, and a chunk of a prompt.
LEAST_WINDOWS = 4
_CHUNK_PAGES = 32


def window_span(window: int) -> int:
    """The most pages that one window touches."""
    return pages_for(window) + 1


def first_window_page(position: int, window: int) -> int:
    """The index of the oldest page that the token at `position` attends to."""
    return max(0, position - window + 1) // PAGE_TOKENS


def window_pool_pages(window: int, windows: int = LEAST_WINDOWS) -> int:
    return windows * window_span(window) + _CHUNK_PAGES if window else 0
