"""`layerline devices`: lists this machine's devices."""

from dataclasses import asdict

from ...engine.units import format_size
from ..flags.common import JsonFlag
from ..output import print_json, print_table


def devices(json: JsonFlag = False) -> None:
    """List this machine's devices, best first."""
    from ...engine.backends.detect import list_devices

    found = list_devices(is_timed=True)
    chosen = next(device for device in found if device.usable)
    if json:
        print_json(
            {"devices": [asdict(device) | {"usable": device.usable, "chosen": device is chosen} for device in found]}
        )
        return
    rows = [("BACKEND", "DEVICE", "MEMORY", "STATE")]
    for device in found:
        state = device.problem or ("chosen" if device is chosen else "usable")
        if device.usable and device.left_out:
            state += f", without {' and '.join(device.left_out)}"
        rows.append((device.backend, device.name, format_size(device.memory) if device.memory else "", state))
    print_table(rows)
