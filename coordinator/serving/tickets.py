"""A ticket follows one request of a client from its arrival to its end, over all its choices or texts."""

import secrets
import time
from collections.abc import Callable, Sequence

from ...engine.errors import CancelledByAdminError
from .served import ServedSequence


class Ticket:
    def __init__(self, key: str, identity: str, model: str, release: Callable[[ServedSequence], None]) -> None:
        """`key` is the key's name. `release` frees a sequence's work, and may be called twice."""
        self.id, self.key, self.identity, self.model = secrets.token_hex(4), key, identity, model
        self.outcome = "cancelled"  # unless something else is known by its end
        self.is_admitted = self.is_cancelled = False
        self._release, self._came_at = release, time.monotonic()
        self._open: dict[ServedSequence, int] = {}  # each with the tokens that it had: it may resume an answer
        self._prompt_tokens = self._generated_tokens = 0  # of those that are closed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._came_at

    @property
    def prompt_tokens(self) -> int:
        """That have been read, or found in the cache."""
        return self._prompt_tokens + sum(_read_of(served, had) for served, had in self._open.items())

    @property
    def generated_tokens(self) -> int:
        return self._generated_tokens + sum(len(served.sequence.tokens) - had for served, had in self._open.items())

    def open(self, sequences: Sequence[ServedSequence]) -> None:
        if self.is_cancelled:
            raise self._error()
        self.is_admitted = True
        self._open |= {served: len(served.sequence.tokens) for served in sequences}

    def close(self, served: ServedSequence) -> None:
        had = self._open.pop(served)
        self._prompt_tokens += _read_of(served, had)
        self._generated_tokens += len(served.sequence.tokens) - had
        self._release(served)

    def cancel(self) -> None:
        """The work is freed at once, even if the client is not reading."""
        self.is_cancelled = True
        unfinished = [served for served in self._open if not served.is_over]
        for served in reversed(unfinished):  # or each would make room for the next to start
            served.fail(self._error())
            self._release(served)

    def _error(self) -> CancelledByAdminError:
        return CancelledByAdminError(f"an admin has cancelled this request ({self.id}): ask them before you repeat it")


def _read_of(served: ServedSequence, had: int) -> int:
    sequence = served.sequence
    return served.prompt_length if len(sequence.tokens) > had else min(sequence.sent, served.prompt_length)
