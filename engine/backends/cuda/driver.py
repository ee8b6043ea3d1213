"""The NVIDIA driver, for what CuPy lacks or must not be needed for."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...arrays import Bytes
from ...errors import BackendError

_LINUX_SIGNS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/dev/nvhost-gpu")


def is_installed() -> bool:
    """Runs none of the driver's code, and needs no cuda-bindings, which macOS lacks."""
    if sys.platform == "win32":
        return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll").exists()
    return any(map(os.path.exists, _LINUX_SIGNS))


def checked(returned: Sequence[Any]) -> Any:
    """Takes what a function of `cuda.bindings.driver` returns: its status, and its result if it has one."""
    status, *results = returned
    if status:
        from cuda.bindings.driver import cuGetErrorString

        description = cuGetErrorString(status)[1] or b"error %d" % status
        raise BackendError(f"the NVIDIA driver reports: {description.decode()}")
    return results[0] if results else None


def yield_while_waiting(index: int) -> None:
    """A thread that waits for this GPU still spins, but lets others that are ready on its core run."""
    from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

    checked(
        driver.cuDevicePrimaryCtxSetFlags(checked(driver.cuDeviceGet(index)), driver.CUctx_flags.CU_CTX_SCHED_YIELD)
    )


def pin(memory: Bytes) -> int:
    """Lets the current GPU reach host memory by itself. Returns the address at which it does."""
    from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

    checked(driver.cuMemHostRegister(memory.ctypes.data, memory.nbytes, driver.CU_MEMHOSTREGISTER_DEVICEMAP))
    return int(checked(driver.cuMemHostGetDevicePointer(memory.ctypes.data, 0)))


def unpin(memory: Bytes) -> None:
    """It may fail, on a GPU that has been lost."""
    from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

    driver.cuMemHostUnregister(memory.ctypes.data)
