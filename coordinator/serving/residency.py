"""Residency: whether a model has been given memory, and when it is to give it up."""

import math
from dataclasses import dataclass, field

from ..planning.packing import Usage

_LEAST_TURN_SECONDS, _MOST_TURN_SECONDS = 2.0, 60.0
_TURN_PER_LOAD = 2  # so that two busy models spend at most a third of their time on swaps


@dataclass
class Residency:
    wants_preload: bool  # it is loaded unasked, once there is room
    is_resident: bool = False  # it plans by itself, in the memory that the others leave
    reserved: Usage = field(default_factory=Usage)  # for a plan that it has yet to carry out
    is_yielding: bool = False  # to another model: it finishes its answers, and new requests wait for its next turn
    is_dismissed: bool = False  # likewise, but by hand
    askers: int = 0  # calls of `load` that wait for it
    waits_since: float = math.inf  # for memory
    last_used: float = 0.0
    turn_ends_at: float = math.inf  # until then it does not yield
    asked_keep_alive: float | None = None  # by an Ollama client
    _granted_at: float = 0.0

    @property
    def takes_requests(self) -> bool:
        return self.is_resident and not (self.is_yielding or self.is_dismissed)

    def grant(self, reserved: Usage, now: float) -> None:
        self.is_resident, self.is_yielding, self.reserved = True, False, reserved
        self._granted_at = self.last_used = now
        self.waits_since = self.turn_ends_at = math.inf

    def begin_turn(self, now: float) -> None:
        """When it is ready. A recovery begins no new turn."""
        if self.turn_ends_at == math.inf:
            seconds = _TURN_PER_LOAD * (now - self._granted_at)
            self.last_used, self.turn_ends_at = now, now + min(max(seconds, _LEAST_TURN_SECONDS), _MOST_TURN_SECONDS)

    def revoke(self) -> None:
        self.is_resident = self.is_yielding = self.is_dismissed = False
        self.reserved, self.asked_keep_alive = Usage(), None
