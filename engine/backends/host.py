"""What this machine's processor and memory have to offer."""

import ctypes
import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from . import cgroups

_SHARE_OF_FREE_MEMORY = 0.85  # the rest stays with the machine's owner
_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)


def processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def available_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()) * _SHARE_OF_FREE_MEMORY)


def default_threads() -> int:
    """One per physical core that this process may use: two threads on a core only fight for its vector units."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, cgroups.cpu_quota())))


def yield_core() -> None:
    """Lets other threads have this core and the GIL, which `os.sched_yield` keeps in some versions of Python."""
    if _LIBC:
        _LIBC.sched_yield()
    else:
        time.sleep(0)
