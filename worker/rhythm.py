"""Foresees when a step that laps the ring alone will next leave, so that its link can send an empty message first.

In the milliseconds between two laps, whatever shares a core's caches pushes gRPC's code out of them, at both ends of
the link. The empty message brings it back. In a virtual machine, the step then crosses in little over half the time.
"""

import time
from collections import deque

_LEAD_SECONDS = 0.0007  # long enough for the empty message to be out of the way
_LONGEST_LAP_SECONDS = 0.025  # of a longer one, less than a hundredth could be saved


class Rhythm:
    def __init__(self) -> None:
        self._step, self._beats = 0, deque[float](maxlen=3)

    def beat(self, step: int) -> None:
        if step != self._step:
            self._step = step
            self._beats.clear()
        self._beats.append(time.monotonic())

    def seconds_to_warm_up(self) -> float | None:
        """None if there is no call for it, or no time."""
        if len(self._beats) < 3:
            return None
        first, second, latest = self._beats
        lap = min(second - first, latest - second)
        wait = latest + lap - _LEAD_SECONDS - time.monotonic()
        return wait if wait > 0 and lap < _LONGEST_LAP_SECONDS else None
