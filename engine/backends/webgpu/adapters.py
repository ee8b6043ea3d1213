"""The GPUs that wgpu finds. Importing this loads no driver."""

import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wgpu import GPUAdapter

BACKEND_NAME = "metal" if sys.platform == "darwin" else "webgpu"
NATIVE_API = {"darwin": "Metal", "win32": "DX12"}.get(sys.platform, "Vulkan")  # so that each GPU is listed once
HAS_PACKED_DOT = NATIVE_API == "Vulkan"  # Metal only emulates it, and so does wgpu's compiler for Direct3D


@cache
def find_adapters() -> list["GPUAdapter"]:
    """Discrete GPUs first."""
    from wgpu.backends.wgpu_native import gpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    set_instance_extras([NATIVE_API])
    return sorted(gpu.enumerate_adapters_sync(), key=lambda adapter: adapter.info["adapter_type"] != "DiscreteGPU")
