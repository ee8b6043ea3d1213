"""Finds the request that makes a stage fail, so that it alone is failed. No clock is needed.

The requests that were in flight become suspects. After recovery, each suspect runs alone until it has a new token. If
the stage fails again meanwhile, that request is the cause.
"""

from collections.abc import Collection, Sequence
from typing import Generic, Protocol, TypeVar

# What an event adds to the suspicion of the requests in flight. Most deaths have nothing to do with them.
FAILURE, DEATH = 2, 1
_RUNS_ALONE = 2


class Suspect(Protocol):
    suspicion: int  # from the stages that have failed on it since its latest token

    @property
    def is_over(self) -> bool: ...


Request = TypeVar("Request", bound=Suspect)


class Blame(Generic[Request]):
    def __init__(self) -> None:
        self._alone: Request | None = None

    def culprit(self, in_flight: Collection[Request], weight: int) -> Request | None:
        """Takes note of a failure. Returns the request that has now been shown to cause it, if one has."""
        if (alone := self._alone) and alone in in_flight and alone.suspicion and not alone.is_over:
            return alone
        for request in in_flight:
            request.suspicion += weight
        return None

    def is_isolating(self, placed: Collection[Request]) -> bool:
        """Whether a suspect is still running alone, so that nothing else may start."""
        if (alone := self._alone) and not (alone in placed and alone.suspicion and not alone.is_over):
            self._alone = None
        return self._alone is not None

    def to_start(self, waiting: Sequence[Request]) -> Sequence[Request]:
        """A suspect, alone, or else all of them."""
        self._alone = next((request for request in waiting if request.suspicion >= _RUNS_ALONE), None)
        return [self._alone] if self._alone else waiting
