"""Opens a device with as many of its fast paths as give right answers. Drivers differ most in these."""

import logging
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeVar

from ...errors import BackendError
from ..base import Backend
from ..self_test import self_test

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Backend)


def open_tested(
    open_with: Callable[[dict[str, bool]], B], offered: Sequence[str], fatal: tuple[type[BackendError], ...] = ()
) -> B:
    """`open_with` takes the switches to turn off. The last of `offered` goes first. A `fatal` error ends the search."""
    failures: list[BackendError] = []
    for dropped in (names for count in range(len(offered) + 1) for names in combinations(offered[::-1], count)):
        backend = open_with(dict.fromkeys(dropped, False))
        try:
            self_test(backend)
        except fatal:
            raise
        except BackendError as error:
            failures.append(error)
            continue
        if dropped:
            without = " and ".join(dropped)
            log.warning("%s runs without %s, which is slower. With it: %s", backend.device.name, without, failures[0])
        return backend
    raise failures[-1]
