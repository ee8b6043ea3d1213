"""Lists NVIDIA GPUs by asking the driver, so that a host without CuPy can be told what to install."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from ...errors import BackendError
from ..device import Device
from ..host import available_memory
from .driver import checked

_OLDEST_CAPABILITY = {13: (7, 5), 12: (6, 1)}  # that each NVRTC compiles for


def probe(names: Sequence[str]) -> list[Device]:
    """Each GPU appears once: under the CUDA version whose CuPy is installed, or else the one to install."""
    try:
        checked(driver.cuInit(0))
        driver_version = checked(driver.cuDriverGetVersion())
        return [_describe(index, driver_version, names) for index in range(checked(driver.cuDeviceGetCount()))]
    except BackendError as error:
        return [Device(names[0], 0, "", 0, str(error))]
    except RuntimeError:  # the bindings found no library, or one from before CUDA 12
        return [Device(names[0], 0, "", 0, "the NVIDIA driver cannot be loaded, or is older than CUDA 12: update it")]


def _describe(index: int, driver_version: int, names: Sequence[str]) -> Device:
    handle, attributes = checked(driver.cuDeviceGet(index)), driver.CUdevice_attribute
    capability = (
        checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)),
        checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)),
    )
    allowed = [int(name.removeprefix("cuda")) for name in names]
    version, problem = choose_version(allowed, driver_version // 1000, capability, _installed_cupy())
    name = checked(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    memory, uuid = checked(driver.cuDeviceTotalMem(handle)), checked(driver.cuDeviceGetUuid(handle)).bytes.hex()
    is_integrated = bool(checked(driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_INTEGRATED, handle)))
    return Device(
        f"cuda{version}",
        index,
        name,
        available_memory() if is_integrated else memory,
        problem,
        uses_host_memory=is_integrated,
        uuid=uuid,
        driver=f"CUDA {driver_version // 1000}.{driver_version % 1000 // 10} {_release()}".strip(),
    )


def _release() -> str:
    """Such as 580.65.06. CUDA itself tells only its own version."""
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return ""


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
