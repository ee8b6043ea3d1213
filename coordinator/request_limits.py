"""Bounds the memory of requests, and runs the work that grows with one off the event loop."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self, TypeVar

from ..engine.errors import OverloadedError
from ..engine.requests.outputs import Piece

MAX_REQUEST_BYTES = 8 << 20  # apart from its images
MAX_BYTES_WITH_IMAGES = 64 << 20
MAX_SHARED_BYTES = 512 << 20  # what all open requests together may have beyond MAX_REQUEST_BYTES each
SMALL_BYTES = 64 << 10
_FEW_SCORES = 16  # the log-probabilities of so many tokens are encoded on the loop

T = TypeVar("T")

# Large requests take turns, so that their memory does not add up and small ones always find a thread.
_LARGE = ThreadPoolExecutor(2, "large-requests")


class Reservation:
    """One request's part of `MAX_SHARED_BYTES`, until the block ends. For the event loop only."""

    _total: ClassVar[int] = 0

    def __init__(self) -> None:
        self._size = 0

    def grow(self, size: int) -> None:
        before, self._size = self._excess, self._size + size
        Reservation._total += self._excess - before
        if self._excess > before and Reservation._total > MAX_SHARED_BYTES:
            raise OverloadedError("too many requests with large images are open: try again shortly")

    @property
    def _excess(self) -> int:
        return max(0, self._size - MAX_REQUEST_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.grow(-self._size)


async def aside(size: int, work: Callable[[], T]) -> T:
    """`size` is the request's, in bytes."""
    return await asyncio.get_running_loop().run_in_executor(_LARGE if size > SMALL_BYTES else None, work)


def has_many_scores(pieces: Iterable[Piece]) -> bool:
    return sum(len(piece.logprobs) + len(piece.prompt_logprobs) for piece in pieces) > _FEW_SCORES
