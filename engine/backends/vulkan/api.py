"""The Vulkan binding, and its errors in words that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from typing import Any

from ...errors import BackendError
from .loader import MISSING_LOADER

try:
    vk: Any = import_module("vulkan")
except OSError:
    raise BackendError(MISSING_LOADER) from None

ffi = vk.ffi
lib = vk.lib  # the bare library: it is faster to call, and has the names that the wrapper lacks

OUT_OF_MEMORY = "the GPU is out of memory: lower the context, set --memory, or add a worker"
DEVICE_LOST = "the Vulkan device was lost, in a driver reset or crash: if it happens again, use --backend cpu"


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


def check(result: int) -> None:
    """For the results of `lib`'s functions."""
    if result:
        raise vk.exception_codes.get(result, vk.VkError)


def chained(structures: list[Any]) -> Any:
    """Links the structures by pNext, and returns the first. The caller keeps them alive."""
    for structure, following in pairwise(structures):
        structure.pNext = ffi.addressof(following)
    return structures[0]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory, vk.VkErrorTooManyObjects):
        raise BackendError(OUT_OF_MEMORY) from None
    except vk.VkErrorDeviceLost:
        raise BackendError(DEVICE_LOST) from None
    except (vk.VkError, vk.VkException) as error:
        raise BackendError(f"Vulkan failed ({type(error).__name__}): update the driver, or use --backend cpu") from None
