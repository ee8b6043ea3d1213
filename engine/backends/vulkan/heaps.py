"""Which of a device's memory heaps hold a model, and how much they have room for."""

from collections.abc import Sequence
from typing import NamedTuple

from ..carve_out import CarveOut

_SHARE_OF_UNBUDGETED_HEAP = 0.8  # without the driver's word on what others use


class Heap(NamedTuple):
    number: int
    size: int
    is_device_local: bool
    budget: int | None = None  # the bytes that the driver would still give this process, if it says

    def has_room(self, size: int) -> bool:
        """Beyond its budget, some drivers would spill to the host's memory, and crawl."""
        return self.budget is None or size <= self.budget

    @property
    def free(self) -> int:
        return int(self.size * _SHARE_OF_UNBUDGETED_HEAP) if self.budget is None else min(self.budget, self.size)


def model_heaps(heaps: Sequence[Heap], is_unified: bool) -> list[Heap]:
    """In the order in which they are filled. A card's other heaps are host memory, or a window on its largest."""
    ranked = sorted(heaps, key=lambda heap: (not heap.is_device_local, -heap.size))
    return ranked if is_unified else ranked[:1]


def free_memory(heaps: Sequence[Heap], carve_out: CarveOut | None) -> int:
    """Only an integrated GPU has a `carve_out`. Its heaps may promise RAM that is taken, or that does not exist."""
    free = sum(heap.free for heap in heaps)
    return free if carve_out is None else min(free, carve_out.usable_memory())
