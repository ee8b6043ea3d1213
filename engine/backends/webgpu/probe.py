"""Lists WebGPU devices."""

from collections.abc import Sequence

from ...errors import BackendError
from ..device import Device
from ..host import available_memory
from ..vulkan import loader
from ..vulkan.probe import probe as probe_vulkan
from .adapters import BACKEND_NAME, HAS_PACKED_DOT, NATIVE_API, find_adapters
from .tuning import settings

_ASSUMED_BYTES = 2 << 30
_RESERVED_BYTES = 512 << 20  # for scratch that programs do not name, staging and the driver
_SHARE_OF_HOST = 0.75  # macOS keeps a GPU from wiring all of the memory


def probe(names: Sequence[str]) -> list[Device]:
    try:
        given = settings()
        found = [adapter.info for adapter in find_adapters()]
    except BackendError as error:
        return [Device(BACKEND_NAME, 0, "", 0, str(error))]
    except (ImportError, OSError, RuntimeError) as error:
        return [Device(BACKEND_NAME, 0, "", 0, f"wgpu cannot be used: {error}")]
    # WebGPU does not tell how much memory a GPU has. Most discrete ones also have a Vulkan driver, which does.
    is_needed = loader.is_installed() and any(info["adapter_type"] == "DiscreteGPU" for info in found)
    twins, devices = probe_vulkan(["vulkan"]) if is_needed else [], []
    stated = given.get("memory_mib", 0) << 20
    timed = ("packed_dot",) * (HAS_PACKED_DOT and "packed_dot" not in given)  # a driver may only emulate it
    for index, info in enumerate(found):
        name, kind, uuid = str(info["device"]), info["adapter_type"], ""
        if kind != "DiscreteGPU":
            free = stated or int(available_memory() * _SHARE_OF_HOST)
        elif twin := next((twin for twin in twins if twin.name == name and twin.memory), None):
            twins.remove(twin)
            free, uuid = stated or twin.memory, twin.uuid
        else:
            free = stated or _ASSUMED_BYTES
        memory = free - min(_RESERVED_BYTES, free // 4)
        is_host, driver = kind != "DiscreteGPU", str(info.get("description", ""))
        devices.append(Device(BACKEND_NAME, index, name, memory, "", kind == "CPU", is_host, uuid, driver, timed))
    return devices or [Device(BACKEND_NAME, 0, "", 0, f"wgpu finds no {NATIVE_API} device")]
