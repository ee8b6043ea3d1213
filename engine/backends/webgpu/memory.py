"""An executable's buffers. Whatever is larger than a binding is cut into slabs."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ...errors import BackendError
from ...graph.buffers import Buffer
from ...units import format_size, round_up
from .gpu import Gpu, Region
from .tiling import GROUP


def stride_of(buffer: Buffer) -> int:
    """The values in a row of activations. Its padding stays zero."""
    return round_up(buffer.width, GROUP)


class Slab(NamedTuple):
    """Some consecutive items of a pool."""

    region: Region
    first: int
    items: int


class Pool(NamedTuple):
    """Items of one size: tiles, experts, pages or slots."""

    slabs: list[Slab]
    item_bytes: int

    def item(self, number: int) -> Region:
        slab = self.slabs[number // self.slabs[0].items]
        return slab.region.part((number - slab.first) * self.item_bytes, self.item_bytes)


class Memory:
    def __init__(self, gpu: Gpu, binding_bytes: int) -> None:
        self.gpu, self._binding_bytes = gpu, binding_bytes
        self.owned: list[int] = []  # buffers and recordings
        self._scratch: dict[Hashable, Region] = {}

    def take(self, size: int) -> Region:
        if size > self._binding_bytes:
            raise BackendError(
                f"this model needs a buffer of {format_size(size)}, and the GPU binds at most "
                f"{format_size(self._binding_bytes)}: lower max_running or image_tokens, or use another backend"
            )
        self.owned.append(self.gpu.allocate(max(16, round_up(size, 16))))
        return Region(self.owned[-1], size)

    def scratch(self, name: Hashable, size: int) -> Region:
        if (name, size) not in self._scratch:
            self._scratch[name, size] = self.take(size)
        return self._scratch[name, size]

    def pool(self, count: int, item_bytes: int, most: int = 2**32) -> Pool:
        """No slab has more than `most` items."""
        step = max(1, min(most, self._binding_bytes // item_bytes))
        counts = {first: min(step, count - first) for first in range(0, max(1, count), step)}
        return Pool([Slab(self.take(items * item_bytes), first, items) for first, items in counts.items()], item_bytes)

    def upload(self, values: np.ndarray) -> Region:
        region = self.take(values.nbytes)
        self.gpu.load(region, np.ascontiguousarray(values).reshape(1, -1).view(np.uint8))
        return region

    def close(self) -> None:
        owned, self.owned = self.owned, []
        self.gpu.free(owned)
