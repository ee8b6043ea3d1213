"""Runs the work that grows with a request off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_REQUEST_BYTES = 8 << 20
SMALL_BYTES = 64 << 10
FEW_SCORES = 16  # the log-probabilities of so many tokens are encoded on the loop

T = TypeVar("T")

# Large requests take turns, so that their memory does not add up and small ones always find a thread.
_LARGE = ThreadPoolExecutor(2, "large-requests")


async def aside(size: int, work: Callable[[], T]) -> T:
    """`size` is the request's, in bytes."""
    return await asyncio.get_running_loop().run_in_executor(_LARGE if size > SMALL_BYTES else None, work)
