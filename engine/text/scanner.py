"""Reads text that is still arriving. Its methods are generators, which yield while they wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from .markers import unfinished_match

T = TypeVar("T")
Waiting = Generator[None, None, T]

_LONGEST_MATCH = 512  # of any pattern that is looked for


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived, and is not yet taken
        self.is_last = False
        self._taken: list[str] | None = None

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if self._taken is not None:
            self._taken.append(taken)
        return taken

    def mark(self) -> None:
        """Keeps what is taken from here on, until `release`."""
        self._taken = []

    def release(self) -> str:
        taken, self._taken = "".join(self._taken or ()), None
        return taken

    def rewind(self) -> None:
        self.text = self.release() + self.text

    def has_more(self) -> Waiting[bool]:
        while not self.text and not self.is_last:
            yield
        return bool(self.text)

    def skip_space(self) -> Waiting[None]:
        while (yield from self.has_more()) and self.text[0].isspace():
            self.take(len(self.text) - len(self.text.lstrip()))

    def accept(self, marker: str) -> Waiting[bool]:
        """Takes the marker if it comes next."""
        while len(self.text) < len(marker) and marker.startswith(self.text) and not self.is_last:
            yield
        return self.text.startswith(marker) and bool(self.take(len(marker)))

    def match(
        self, pattern: re.Pattern[str], may_come: Callable[[str], bool] | None = None
    ) -> Waiting[re.Match[str] | None]:
        """Takes the first match to arrive, so the pattern must not end in anything optional."""
        while not (found := pattern.match(self.text, 0, _LONGEST_MATCH)):
            if self.is_last or len(self.text) >= _LONGEST_MATCH or (may_come and not may_come(self.text)):
                return None
            yield
        self.take(found.end())
        return found

    def until(self, markers: Sequence[str], emit: Callable[[str], object], keeps_space: bool = False) -> Waiting[str]:
        """Takes and emits the text before the first marker, and returns that marker, or "" at the end.

        The marker is not taken. With `keeps_space`, neither is the whitespace before it.
        """
        while True:
            at, marker = min(((at, one) for one in markers if (at := self.text.find(one)) >= 0), default=(-1, ""))
            if not marker and self.is_last:
                emit(self.take(len(self.text)))
                return ""
            certain = self.text[: at if marker else unfinished_match(self.text, markers)]
            emit(self.take(len(certain.rstrip() if keeps_space and markers else certain)))
            if marker:
                return marker
            yield
