"""What the current GPU offers."""

import os
from functools import cache
from typing import NamedTuple

import cupy  # pyright: ignore[reportMissingImports]

# Without Hopper's own instructions and its overlapping launches, it runs what any other card does.
_USES_HOPPER = os.environ.get("LAYERLINE_HOPPER") != "0"


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most of one block

    @property
    def has_warpgroups(self) -> bool:
        """An H100 or H200. Later cards have other instructions in their place."""
        return self.capability == 90 and _USES_HOPPER

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90 and _USES_HOPPER


def current_card() -> Card:
    return _card(cupy.cuda.Device().id)


@cache
def _card(index: int) -> Card:
    gpu = cupy.cuda.Device(index)
    sizes = (gpu.attributes[name] for name in ("MultiProcessorCount", "MaxSharedMemoryPerBlockOptin"))
    return Card(int(gpu.compute_capability), *sizes)
