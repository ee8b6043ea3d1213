"""CPU affinity: keeps a GPU stage's core awake between decode steps, with gRPC's threads pinned to that core.

A hop passes through six threads. Left alone, each wakes on a core that has gone to sleep, and runs with cold caches:
in a virtual machine that takes over a millisecond. On one core that never sleeps, it takes a fraction of that.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...engine.backends.host import yield_core

_LEAST_CORES = 4  # fewer are all needed for other work
_MOST_ROWS = 64
_POLL_SECONDS = 0.05  # for the next step
_SENDING_SECONDS = 0.0005  # of those, for which the core is left to the step that has just ended
_WINDOW_SECONDS = 0.05
_LEAST_SHARE = 0.7  # of the core in a window. Less means that another process wants it
_MOST_TRIES = 4  # of other cores, before the machine counts as busy
_BUSY_SECONDS = 10.0
_COMPUTING = "stage", "survey"  # names of threads


class CpuAffinity:
    """For one stage's thread. It does nothing outside Linux, or while the process has another stage."""

    def __init__(self, is_wanted: bool) -> None:
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" and is_wanted else set[int]()
        self._core: int | None = None  # while they are pinned
        self._next_check = self._checked = self._used = 0.0
        self._tries = 0

    @property
    def is_pinned(self) -> bool:
        return self._core is not None

    @contextmanager
    def around(self, rows: int) -> Generator[None]:
        """A step. After a small one, another is likely to follow soon. A large one's transfers need more cores."""
        if rows > _MOST_ROWS:
            self.close()
        yield
        if rows <= _MOST_ROWS and len(self._cores) >= _LEAST_CORES and time.monotonic() >= self._next_check:
            self._settle()

    def poll(self, is_empty: Callable[[], bool], meanwhile: Callable[[], None] | None = None) -> None:
        """Returns once a step has come, or none is expected soon."""
        started = time.monotonic()
        while self._core is not None and is_empty():
            if meanwhile and time.monotonic() > started + _SENDING_SECONDS:
                meanwhile()
                meanwhile = None
            yield_core()
            if time.monotonic() > started + _POLL_SECONDS:
                self.close()

    def let_step_leave(self) -> None:
        if self._core is not None:
            yield_core()

    def close(self) -> None:
        """Gives every thread all cores again."""
        if self._core is not None:
            self._core, self._next_check = None, 0.0
            _move(self._cores)

    def _settle(self) -> None:
        now = time.monotonic()
        is_crowded = self._core is not None and time.process_time() - self._used < _LEAST_SHARE * (now - self._checked)
        self._tries = self._tries + 1 if is_crowded else 0
        if self._tries > _MOST_TRIES or sum(thread.name in _COMPUTING for thread in threading.enumerate()) > 1:
            self.close()
            self._next_check = now + (_BUSY_SECONDS if is_crowded else _WINDOW_SECONDS)
            return
        if is_crowded or self._core is None:
            yield_core()  # so that the step leaves first
            others = [core for core in self._cores if core != self._core]
            self._core = random.choice(others) if is_crowded else _own_core()
            _move({self._core})
        self._checked, self._used = time.monotonic(), time.process_time()
        self._next_check = self._checked + _WINDOW_SECONDS


def _own_core() -> int:
    return int(Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()[36])


def _move(cores: set[int]) -> None:
    if sys.platform == "linux":
        for thread in threading.get_native_id(), *_messengers():
            with suppress(OSError):  # the thread has ended, or the core has been taken away
                os.sched_setaffinity(thread, cores)


def _messengers() -> Iterator[int]:
    """gRPC's native threads, and Python's apart from `_COMPUTING` and the main one, whose core new stages inherit."""
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.main_thread() and thread.name not in _COMPUTING:
            yield thread.native_id
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_bytes().startswith(b"event_engine"):
                yield int(task.name)
