"""Backoff from the workers on which a model has failed. They stay out for as long as there is a plan without them."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

RETRY_SECONDS = 5.0

_STEP_MEMORY_SECONDS = 600.0  # a step may fail by chance; a load that has failed is likely to fail again


class Failure(NamedTuple):
    reason: str
    member: int  # the worker's number in the fleet: one that has enrolled again starts afresh
    retry_at: float  # if there is no plan without it
    ends_at: float


class WorkerBackoff:
    def __init__(self) -> None:
        self.failures: dict[str, Failure] = {}  # by worker

    def add(self, worker: str, member: int, reason: str, in_step: bool, now: float) -> None:
        times = (now, now + _STEP_MEMORY_SECONDS) if in_step else (now + RETRY_SECONDS, math.inf)
        self.failures[worker] = Failure(reason, member, *times)

    def clear(self, workers: Collection[str]) -> None:
        self.failures = {worker: failure for worker, failure in self.failures.items() if worker not in workers}

    def forget_failed_steps(self) -> None:
        """When a request has turned out to be their cause."""
        self.clear([worker for worker, failure in self.failures.items() if failure.ends_at < math.inf])

    def expire(self, members: Mapping[str, int], now: float) -> bool:
        """Forgets old failures, and those of any but `members`. Returns whether one has ended by its age."""
        ended = [worker for worker, failure in self.failures.items() if now > failure.ends_at]
        self.clear([*ended, *(worker for worker, one in self.failures.items() if members.get(worker) != one.member)])
        return bool(ended)
