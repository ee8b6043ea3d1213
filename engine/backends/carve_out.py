"""The RAM that the firmware reserves for an integrated GPU. The host does not count it as its own."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from .host import available_memory

_CARDS = Path("/sys/class/drm")
_AMD = 0x1002  # other makers reserve too little to matter, and do not say how much
_SHARE_FREE_ON_WINDOWS = 0.9  # it does not tell how much the desktop takes


class CarveOut(NamedTuple):
    size: int = 0
    free: int = 0

    @property
    def is_own_pool(self) -> bool:
        """With at least half of the RAM, the GPU counts as a card, and leaves the host's memory to the CPU."""
        return self.size >= psutil.virtual_memory().total

    def usable_memory(self) -> int:
        return self.free if self.is_own_pool else self.free + available_memory()


def find_carve_out(vendor_id: int, device_id: int) -> CarveOut:
    """Vulkan's heaps do not show it: AMD's drivers add shared memory to it, and divide the sum as they like."""
    if vendor_id != _AMD:
        return CarveOut()
    if installed := _installed_memory():
        size = max(0, installed - psutil.virtual_memory().total)
        return CarveOut(size, int(size * _SHARE_FREE_ON_WINDOWS))
    for card in _CARDS.glob("card*/device"):
        with suppress(OSError, ValueError):
            names = "vendor", "device", "mem_info_vram_total", "mem_info_vram_used"
            *ids, size, used = (int((card / name).read_text(), 0) for name in names)
            if ids == [vendor_id, device_id]:
                return CarveOut(size, max(0, size - used))
    return CarveOut()


def _installed_memory() -> int:
    """All of the RAM, if the system is Windows and knows it."""
    kibibytes = ctypes.c_ulonglong()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
    return kibibytes.value << 10
