"""Streaming with attention sinks: attention sees a text's first tokens, the sinks, and a window of its latest.

Keys are rotated by their places in the text, and the window is scored as usual. The sinks are scored as if the query
stood at the end of the cache, so no distance ever exceeds the cache's length.
"""

import re
from dataclasses import dataclass

import numpy as np

from ..arrays import Ints
from .pages import PAGE_TOKENS, pages_for

ENDLESS = 2**30  # tokens in one request
STEP_ROWS = 512  # the most in a step: its first row must still find its window after its last is written

_SINKS = re.compile(r"sinks:(\d{1,9}),(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class Sinks:
    """A sequence's pages are those of the sinks, then a ring buffer that the rest of the text goes round."""

    tokens: int
    window: int

    @classmethod
    def parse(cls, text: str) -> "Sinks | None":
        plain = "".join(text.lower().split())
        if plain == "full":
            return None
        match = _SINKS.fullmatch(plain)
        if not match or not (int(match[1]) and int(match[2])):
            raise ValueError(f"{text!r} is no kind of attention: use full, or sinks:FIRST,LATEST such as sinks:64,4096")
        return cls(int(match[1]), int(match[2]))

    @property
    def sink_pages(self) -> int:
        return pages_for(self.tokens)

    @property
    def ring_pages(self) -> int:
        return pages_for(self.window + STEP_ROWS) + 1

    @property
    def cache_tokens(self) -> int:
        return (self.sink_pages + self.ring_pages) * PAGE_TOKENS

    @property
    def last_place(self) -> int:
        return self.tokens + self.window - 1

    def table_columns(self, positions: Ints) -> Ints:
        pages = positions // PAGE_TOKENS
        return np.where(pages < self.sink_pages, pages, self.sink_pages + (pages - self.sink_pages) % self.ring_pages)
