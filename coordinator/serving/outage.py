"""For how long a model's requests wait while it has no plan."""

import math


class Outage:
    def __init__(self) -> None:
        self.queues_requests = False  # the model has been served, and its outage has not yet lasted too long
        self.reason = ""  # why there is no plan, and no prospect of one
        self._since: float | None = None

    def set_reason(self, reason: str, now: float) -> None:
        """An empty one stops the count, but plans that then fail to load do not restart it."""
        self.reason = reason
        if reason and self._since is None and self.queues_requests:
            self._since = now

    def end(self) -> None:
        """The model is being served."""
        self.queues_requests, self._since, self.reason = True, None, ""

    def call_off(self) -> None:
        """The model only waits for its turn."""
        self._since, self.reason = None, ""

    def seconds_left(self, recovery_wait: float, now: float) -> float:
        """Infinite unless requests are waiting for an outage to end."""
        if not (self.reason and self.queues_requests) or self._since is None:
            return math.inf
        return self._since + recovery_wait - now
