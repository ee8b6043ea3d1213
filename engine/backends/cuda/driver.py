"""The NVIDIA driver's own library, for what CuPy lacks or must not be needed for."""

import ctypes
import sys
from functools import cache
from typing import Any

from ...errors import BackendError


@cache
def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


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
