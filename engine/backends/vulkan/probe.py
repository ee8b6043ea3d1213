"""Lists Vulkan devices."""

from collections.abc import Sequence

from ...errors import BackendError
from ..device import Device
from .loader import BACKEND_NAME
from .tuning import Tuning, undecided_paths


def probe(names: Sequence[str]) -> list[Device]:
    try:
        from .api import explained
        from .gpu import supported
        from .hardware import find_hardware

        with explained():
            found = find_hardware(Tuning().overridden().validate)
    except BackendError as error:
        return [Device(BACKEND_NAME, 0, "", 0, str(error))]
    return [
        Device(
            BACKEND_NAME,
            index,
            hardware.name,
            0 if hardware.problem else hardware.free_memory(),
            hardware.problem,
            is_software=hardware.is_software,
            uses_host_memory=hardware.uses_host_memory,
            uuid=hardware.uuid.hex() if any(hardware.uuid) else "",
            driver=hardware.driver,
            fast_paths=() if hardware.problem else undecided_paths(supported(Tuning(), hardware)),
        )
        for index, hardware in enumerate(found)
    ] or [Device(BACKEND_NAME, 0, "", 0, "no Vulkan device found")]
