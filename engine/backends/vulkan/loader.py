"""Whether this host has Vulkan at all. Finding out loads no driver."""

import ctypes
import sys
from contextlib import suppress

IS_METAL = sys.platform == "darwin"
BACKEND_NAME = "metal" if IS_METAL else "vulkan"
METAL_NOTE = "the Vulkan backend over MoltenVK; it has not been run on Apple hardware"
MISSING_LOADER = (
    f"no Vulkan loader found ({METAL_NOTE}): run `brew install molten-vk vulkan-loader`, "
    "and add Homebrew's lib folder to DYLD_FALLBACK_LIBRARY_PATH"
    if IS_METAL
    else "no Vulkan loader found: for a GPU, install its Vulkan driver and the loader (libvulkan1 on Debian)"
)


def is_installed() -> bool:
    with suppress(OSError):
        ctypes.CDLL({"darwin": "libvulkan.dylib", "win32": "vulkan-1.dll"}.get(sys.platform, "libvulkan.so.1"))
        return True
    return False
