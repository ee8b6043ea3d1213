"""How long a request may take, and when it is sent again."""

import random
import time

from ..engine.errors import LayerlineError, OverloadedError, RequestError

_OVERLOAD_SECONDS = 60.0  # for which a request with no timeout tries to get into a full queue
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Patience:
    """Of one request."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not 0 < timeout < 1e9:
            raise RequestError(f"timeout is {timeout}: give seconds above 0, or None")
        self._timeout, self._started, self._pause = timeout, time.monotonic(), _FIRST_PAUSE

    @property
    def seconds_left(self) -> float | None:
        return None if self._timeout is None else self._started + self._timeout - time.monotonic()

    def pause_after(self, error: LayerlineError) -> float:
        """Seconds until the next try. Raises the error if there is to be none."""
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        left = self._started + (self._timeout or _OVERLOAD_SECONDS) - time.monotonic()
        if not isinstance(error, OverloadedError) or left < 2 * self._pause:
            raise error from None
        return self._pause * random.uniform(0.5, 1)  # so that clients which were refused together spread out
