"""How long to wait before asking the Hub again: exponential backoff, or as long as the Hub says."""

import logging
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from time import sleep

from ...errors import ModelError

PAUSES = (0.5, 1, 2, 4, 8, 15, *[30] * 9)  # seconds, between requests that bring nothing: five minutes in all
_LONGEST_PAUSE = 600  # the Hub's rate limits start afresh every five minutes
_QUIET_PAUSE = 2  # a shorter wait needs no explanation

log = logging.getLogger(__name__)


class HubUnreachableError(ModelError):
    """The network or the Hub failed: trying again may help."""


class TransientHubError(HubUnreachableError):
    """Trying again soon may help."""

    def __init__(self, name: str, reason: str, status: int | None, retry_after: float) -> None:
        remedy = (
            "try again later, or set HF_TOKEN" if status == 429 else "check the name and the network, and try again"
        )
        self.problem = f"cannot get {name} from the Hub ({reason})"
        super().__init__(f"{self.problem}: {remedy}")
        self.status, self.retry_after = status, retry_after


class Backoff:
    """For one run of failures."""

    def __init__(self) -> None:
        self._pauses = iter(PAUSES)

    def wait(self, error: TransientHubError) -> None:
        """Raises the error once there has been enough waiting."""
        if error.retry_after > _LONGEST_PAUSE:
            raise HubUnreachableError(f"{error.problem}: try again in {error.retry_after / 60:.0f} minutes")
        if (pause := next(self._pauses, None)) is None:
            raise error
        pause = max(pause, error.retry_after)
        if pause >= _QUIET_PAUSE:
            log.warning("%s; trying again in %.0f s", error.problem, pause)
        sleep(pause)


def retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, from Retry-After (a number or a date), or from RateLimit once no requests remain."""
    given = headers.get("Retry-After", "").strip()
    if given.isdecimal():
        return float(given[:12])
    if date := parsedate_tz(given):
        return max(0, mktime_tz(date) - time.time())
    reset = re.search(r"\br=0;\s*t=(\d{1,12})", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0
