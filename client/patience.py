"""How long a request may take, and when it is sent again."""

import logging
import math
import random
import threading
import time

from ..engine.errors import STOPPING, LayerlineError, OverloadedError, RequestError, UnavailableError
from .connection import UnreachableError

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 120.0
_OVERLOAD_SECONDS = 60.0  # for which a request with no timeout tries to get into a full queue
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Contact:
    """Shared by a client's requests. Only a coordinator that has served is waited for, so a typo fails at once."""

    def __init__(self, seconds: float) -> None:
        if not seconds >= 0:
            raise RequestError(f"reconnect is {seconds}: give seconds, or 0 not to wait")
        self.seconds, self.has_served, self._is_lost = seconds, False, False
        self._lock = threading.Lock()

    def lose(self) -> None:
        with self._lock:
            was_lost, self._is_lost = self._is_lost, True
        if not was_lost:
            log.warning("Lost the coordinator; waiting up to %g s for it to come back", self.seconds)

    def regain(self) -> None:
        self.has_served, self._is_lost = True, False


class Patience:
    """Of one request."""

    def __init__(self, timeout: float | None, contact: Contact) -> None:
        if timeout is not None and not 0 < timeout < 1e9:
            raise RequestError(f"timeout is {timeout}: give seconds above 0, or None")
        self._timeout, self._started, self._pause = timeout, time.monotonic(), _FIRST_PAUSE
        self._contact = contact
        self._lost_at: float | None = None

    @property
    def seconds_left(self) -> float | None:
        return None if self._timeout is None else self._started + self._timeout - time.monotonic()

    def note_progress(self) -> None:
        """Being let in is not enough, or a request that crashes its coordinator would be sent for ever."""
        self._lost_at, self._pause = None, _FIRST_PAUSE
        self._contact.regain()

    def pause_after(self, error: LayerlineError, was_accepted: bool = False) -> float:
        """Seconds until the next try. Raises the error if there is to be none."""
        contact, now = self._contact, time.monotonic()
        contact.has_served |= was_accepted
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        is_gone = isinstance(error, UnreachableError) or (
            isinstance(error, UnavailableError) and STOPPING in str(error)
        )
        if is_gone and self._lost_at is None and contact.has_served and contact.seconds:
            self._lost_at = now
            contact.lose()
        if self._lost_at is not None and isinstance(error, UnavailableError):  # once back, it is not ready at first
            if now > self._lost_at + contact.seconds:
                contact.has_served = False
                raise UnavailableError(f"gave up {contact.seconds:g} s after losing the coordinator: {error}") from None
            limit = self._timeout or math.inf
        else:
            limit = (self._timeout or _OVERLOAD_SECONDS) if isinstance(error, OverloadedError) else 0
        if self._started + limit - now < 2 * self._pause:
            raise error from None
        return self._pause * random.uniform(0.5, 1)  # so that clients which were refused together spread out
