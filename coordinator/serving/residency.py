"""Residency: whether a model has been given memory, and when it is to give it up."""

import math

from ..config.schema import ModelPolicy
from ..planning.packing import Usage
from .open_requests import OpenRequests

_LEAST_TURN_SECONDS, _MOST_TURN_SECONDS = 2.0, 60.0
_TURN_PER_LOAD = 2  # so that two busy models spend at most a third of their time on swaps
_LEAST_KEEP_ALIVE = 1.0  # seconds, in which a request that is being tokenized gets here


class Residency:
    def __init__(self, policy: ModelPolicy, requests: OpenRequests) -> None:
        self.wants_preload = _preloads(policy)  # it is loaded unasked, once there is room
        self.is_resident = False  # it plans by itself, in the memory that the others leave
        self.reserved = Usage()  # for a plan that it has yet to carry out
        self.is_yielding = False  # to another model: it finishes its answers, and new requests wait for its next turn
        self.is_dismissed = False  # likewise, but by hand, or to be loaded with a longer context
        self.askers = 0  # calls of `load` that wait for it
        self.waits_since = math.inf  # for memory
        self.last_used = self._granted_at = 0.0
        self.turn_ends_at = math.inf  # until then it does not yield
        self.asked_keep_alive: float | None = None  # by an Ollama client
        self._policy, self._requests, self._is_retired = policy, requests, False

    @property
    def is_pinned(self) -> bool:
        return self._policy.keep_alive == math.inf and not self._is_retired

    @property
    def has_askers(self) -> bool:
        return bool(self._requests.unfinished or self._requests.pooling or self.askers)

    @property
    def is_needed(self) -> bool:
        """Others are to make room for it."""
        return self.has_askers or (self.is_pinned and self.wants_preload)

    @property
    def expires_at(self) -> float:
        if self.is_pinned or self.has_askers:
            return math.inf
        seconds = next(one for one in (self.asked_keep_alive, self._policy.keep_alive, math.inf) if one is not None)
        return self.last_used + max(seconds, _LEAST_KEEP_ALIVE)

    @property
    def takes_requests(self) -> bool:
        return self.is_resident and not (self.is_yielding or self.is_dismissed)

    def set_policy(self, policy: ModelPolicy) -> None:
        if _preloads(policy) != _preloads(self._policy) or (policy.keep_alive == math.inf and not self.is_pinned):
            self.wants_preload = _preloads(policy)
        self._policy = policy

    def is_forgotten(self, now: float) -> bool:
        """Nobody has asked for it for a moment."""
        return not self.has_askers and now > self.last_used + 2 * _LEAST_KEEP_ALIVE

    def retire(self) -> None:
        """The model has left the policy, and only finishes its answers."""
        self._is_retired, self.wants_preload = True, False

    def grant(self, reserved: Usage, now: float) -> None:
        if not self.is_resident:
            self._granted_at = self.last_used = now
            self.turn_ends_at = math.inf
        self.is_resident, self.is_yielding, self.reserved, self.waits_since = True, False, reserved, math.inf
        self.wants_preload |= self.is_pinned

    def begin_turn(self, now: float) -> None:
        """When it is ready. A recovery begins no new turn."""
        if self.turn_ends_at == math.inf:
            seconds = _TURN_PER_LOAD * (now - self._granted_at)
            self.last_used, self.turn_ends_at = now, now + min(max(seconds, _LEAST_TURN_SECONDS), _MOST_TURN_SECONDS)

    def revoke(self) -> None:
        self.is_resident = self.is_yielding = self.is_dismissed = False
        self.reserved, self.asked_keep_alive = Usage(), None


def _preloads(policy: ModelPolicy) -> bool:
    return policy.keep_alive == math.inf or (policy.preload and policy.keep_alive != 0)
