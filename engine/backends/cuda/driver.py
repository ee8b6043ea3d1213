"""The NVIDIA driver's own library, for what CuPy lacks or must not be needed for."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from ...errors import BackendError

_SCHEDULE_YIELD = 2  # CUctx_flags
_LINUX_SIGNS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/dev/nvhost-gpu")


@cache
def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def is_installed() -> bool:
    """Runs none of the driver's code."""
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll").exists()
    return any(map(os.path.exists, _LINUX_SIGNS))


def call(name: str, *arguments: Any) -> None:
    driver = load_driver()
    if driver is None:
        raise BackendError("no NVIDIA driver found")
    if status := getattr(driver, name)(*arguments):
        description = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(description))
        raise BackendError(f"the NVIDIA driver reports: {(description.value or b'error %d' % status).decode()}")


def query(name: str, *arguments: Any) -> int:
    """Calls a function whose first parameter receives an int."""
    result = ctypes.c_int()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def yield_while_waiting(index: int) -> None:
    """A thread that waits for this GPU still spins, but lets others that are ready on its core run."""
    call("cuDevicePrimaryCtxSetFlags_v2", query("cuDeviceGet", index), _SCHEDULE_YIELD)
