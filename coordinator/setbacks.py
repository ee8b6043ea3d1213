"""Workers on which a model has failed. They stay out for as long as there is a plan without them."""

import math
import time
from typing import NamedTuple

from .member import Member

RETRY_SECONDS = 5.0

_STEP_MEMORY_SECONDS = 600.0  # a step may fail by chance; a load that has failed is likely to fail again


class _Setback(NamedTuple):
    reason: str
    retry_at: float  # if there is no plan without it
    ends_at: float


class Setbacks:
    def __init__(self) -> None:
        self._all: dict[Member, _Setback] = {}

    def add(self, member: Member, reason: str, in_step: bool) -> None:
        now = time.monotonic()
        times = (now, now + _STEP_MEMORY_SECONDS) if in_step else (now + RETRY_SECONDS, math.inf)
        self._all[member] = _Setback(reason, *times)

    def reasons(self) -> dict[str, str]:
        return {member.name: setback.reason for member, setback in self._all.items()}

    def resting(self) -> dict[str, str]:
        """Too soon to try again, even as a last resort."""
        return {member.name: s.reason for member, s in self._all.items() if time.monotonic() < s.retry_at}

    def next_retry(self) -> float:
        return min((s.retry_at for s in self._all.values() if time.monotonic() < s.retry_at), default=0.0)

    def clear(self, members: list[Member]) -> None:
        self._all = {member: setback for member, setback in self._all.items() if member not in members}

    def pardon_steps(self) -> None:
        """When a request has turned out to be the cause."""
        self.clear([member for member, setback in self._all.items() if setback.ends_at < math.inf])

    def expire(self, members: list[Member]) -> bool:
        """Forgets old failures, and those of any but `members`. Returns whether one of these is clear now."""
        ended = [member for member, setback in self._all.items() if time.monotonic() > setback.ends_at]
        self.clear([member for member in self._all if member in ended or member not in members])
        return bool(ended)
