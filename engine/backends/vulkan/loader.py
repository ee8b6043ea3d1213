"""Whether this host has Vulkan at all. Finding out loads no driver."""

import ctypes
import sys
from contextlib import suppress

BACKEND_NAME = "vulkan"
MISSING_LOADER = (
    "no Vulkan loader found: metal needs none. For MoltenVK, run `brew install molten-vk vulkan-loader`, "
    "and add Homebrew's lib folder to DYLD_FALLBACK_LIBRARY_PATH"
    if sys.platform == "darwin"
    else "no Vulkan loader found: for a GPU, install its Vulkan driver and the loader (libvulkan1 on Debian)"
)


def is_installed() -> bool:
    with suppress(OSError):
        ctypes.CDLL({"darwin": "libvulkan.dylib", "win32": "vulkan-1.dll"}.get(sys.platform, "libvulkan.so.1"))
        return True
    return False
