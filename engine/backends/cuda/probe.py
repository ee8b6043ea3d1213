"""Lists NVIDIA GPUs by asking the driver, so that a host without CuPy can be told what to install."""

import ctypes
import sys
from collections.abc import Sequence
from importlib import metadata

from ...errors import BackendError
from ..device import Device
from .driver import call, query

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_OLDEST_CAPABILITY = {13: (7, 5), 12: (6, 1)}  # that each NVRTC compiles for


def probe(names: Sequence[str]) -> list[Device]:
    """Each GPU appears once: under the CUDA version whose CuPy is installed, or else the one to install."""
    try:
        call("cuInit", 0)
        driver_version = query("cuDriverGetVersion") // 1000
        return [_describe(index, driver_version, names) for index in range(query("cuDeviceGetCount"))]
    except BackendError as error:
        return [Device(names[0], 0, "", 0, str(error))]


def _describe(index: int, driver_version: int, names: Sequence[str]) -> Device:
    handle = query("cuDeviceGet", index)
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    call("cuDeviceGetName", name, len(name), handle)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), handle)
    capability = tuple(query("cuDeviceGetAttribute", part, handle) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    allowed = [int(name.removeprefix("cuda")) for name in names]
    version, problem = choose_version(allowed, driver_version, capability, _installed_cupy())
    return Device(f"cuda{version}", index, name.value.decode(), memory.value, problem)


def choose_version(
    allowed: Sequence[int], driver_version: int, capability: tuple[int, ...], installed: Sequence[int]
) -> tuple[int, str]:
    """The CUDA version for a GPU, and what keeps it from working, if anything."""
    fitting = [
        version for version in allowed if version <= driver_version and capability >= _OLDEST_CAPABILITY[version]
    ]
    if not fitting:
        if driver_version < min(allowed):
            return min(allowed), f"the NVIDIA driver supports only CUDA {driver_version}: update it"
        return min(allowed), f"compute capability {capability[0]}.{capability[1]} is too old for CUDA {min(allowed)}"
    if len(installed) == 1 and installed[0] in fitting:
        return installed[0], ""
    pip = f"{sys.executable} -m pip"
    install = f'{pip} install "cupy-cuda{fitting[0]}x[ctk]>=14,<15"'
    found = f"an NVIDIA driver for CUDA {driver_version} was found"
    if not installed:
        return fitting[0], f"{found}, but CuPy is missing: run {install}"
    packages = " ".join(f"cupy-cuda{version}x" for version in installed)
    return fitting[0], f"{found}, but the wrong CuPy is installed: run {pip} uninstall -y {packages} && {install}"


def _installed_cupy() -> list[int]:
    return [version for version in _OLDEST_CAPABILITY if any(metadata.distributions(name=f"cupy-cuda{version}x"))]
