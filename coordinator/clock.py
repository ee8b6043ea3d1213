"""The coordinator's one source of time for decisions, so that a test can replace it."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    now: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time  # unlike the other, it goes on while the machine is suspended
