"""Bounds the work that a grammar may cost, since every sequence of a step waits for it.

llguidance's own limits count parser items in a mask. They are not enough: under an ambiguous grammar one item costs
ever more, and tokens that are checked or consumed one by one are not counted. So this counts the thread's CPU time,
which other load on the machine does not add to.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import thread_time

from ..errors import RequestError

TOO_COSTLY = (
    "the grammar takes too much work for each token: remove rules that can match the same text in many ways, "
    "such as `e ::= e e` or a repetition of a repetition, or give it fewer alternatives"
)

_RESERVE_SECONDS = 0.5  # for costly places, such as the first visit to each part of a schema
_TOKEN_SECONDS = 0.01
_MASK_SECONDS, _MASK_SECONDS_PER_TOKEN = 0.05, 0.5e-6  # the second for each token of the vocabulary


class Budget:
    """A token bucket of seconds."""

    def __init__(self) -> None:
        self._left = _RESERVE_SECONDS

    def for_token(self) -> AbstractContextManager[None]:
        return self.spending(_TOKEN_SECONDS)

    def for_mask(self, vocabulary: int) -> AbstractContextManager[None]:
        return self.spending(_MASK_SECONDS + _MASK_SECONDS_PER_TOKEN * vocabulary)

    @contextmanager
    def spending(self, allowance: float = 0.0) -> Iterator[None]:
        started = thread_time()
        yield
        self._left = min(_RESERVE_SECONDS, self._left + allowance - (thread_time() - started))
        if self._left < 0:
            raise RequestError(TOO_COSTLY)
