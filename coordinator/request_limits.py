"""Runs the work that grows with a request off the event loop."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..engine.requests.outputs import Piece

MAX_REQUEST_BYTES = 8 << 20
SMALL_BYTES = 64 << 10
_FEW_SCORES = 16  # the log-probabilities of so many tokens are encoded on the loop

T = TypeVar("T")

# Large requests take turns, so that their memory does not add up and small ones always find a thread.
_LARGE = ThreadPoolExecutor(2, "large-requests")


async def aside(size: int, work: Callable[[], T]) -> T:
    """`size` is the request's, in bytes."""
    return await asyncio.get_running_loop().run_in_executor(_LARGE if size > SMALL_BYTES else None, work)


def has_many_scores(pieces: Iterable[Piece]) -> bool:
    return sum(len(piece.logprobs) + len(piece.prompt_logprobs) for piece in pieces) > _FEW_SCORES
