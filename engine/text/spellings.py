"""Finds special tokens in a text, in time that does not grow with their number."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from os.path import commonprefix

_WINDOW = 1 << 16  # a search holds the interpreter's lock
_MAX_BRANCHINGS = 16  # the pattern is compiled by recursion


class Spellings:
    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(spellings)
        self._pattern = re.compile(_tree(ordered, _MAX_BRANCHINGS) if ordered else "(?!)")
        self._longest = max(map(len, ordered), default=0)

    def split(self, text: str) -> Iterator[tuple[str, str]]:
        """Pairs of other text and the longest spelling that follows it. The last pair has no spelling."""
        start = at = 0
        while at < len(text):
            match = self._pattern.search(text, at, at + _WINDOW + self._longest)
            if match and match.start() < at + _WINDOW:
                yield text[start : match.start()], match[0]
                start = at = match.end()
            else:
                at += _WINDOW
        yield text[start:], ""


def _tree(ordered: list[str], branchings: int) -> str:
    """A pattern in which shared beginnings are matched once, and the longer spelling is tried first."""
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    rests = [text[len(shared) :] for text in ordered]
    if len(rests) == 1 or not branchings:
        branches = list(map(re.escape, rests))
    else:
        branches = [_tree(list(group), branchings - 1) for _, group in groupby(rests, lambda text: text[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
