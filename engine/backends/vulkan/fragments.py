"""The shape of the cooperative matrices that the shaders use on a device."""

from collections.abc import Collection
from typing import NamedTuple

_AMD_OWN_DRIVERS = (1, 2)  # VkDriverId: AMD_PROPRIETARY and AMD_OPEN_SOURCE. Mesa's RADV is another


class Fragment(NamedTuple):
    """An m-by-k matrix times a k-by-n one."""

    m: int
    n: int
    k: int


def usable_fragments(offered: Collection[Fragment], driver_id: int, has_mixed_dot: bool) -> list[Fragment]:
    """The largest first.

    AMD's own drivers offer shapes on cards without matrix cores. Those came with RDNA 3, as did the dot product of
    signed with unsigned bytes, which the drivers report truthfully.
    """
    if driver_id in _AMD_OWN_DRIVERS and not has_mixed_dot:
        return []
    fitting = {shape for shape in offered if set(shape) <= {8, 16}}
    return sorted(fitting, key=lambda shape: (shape.m * shape.n * shape.k, shape), reverse=True)
