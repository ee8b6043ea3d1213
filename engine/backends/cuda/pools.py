"""Copies between cache pages, or between slots of recurrent state, in every layer at once."""

from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...graph.program import PoolSize
from .compiler import kernel
from .launch import Launch


class Pools:
    """Those of one cache group."""

    def __init__(self, pools: list[tuple[Any, PoolSize]]) -> None:
        """`pools` has each layer's array on the device. The pages in host memory are allocated here."""
        self._count, self._on_device = len(pools), pools[0][1].on_device if pools else 0
        self._pinned = [cupy.cuda.PinnedMemory(pool.on_host * pool.item_bytes) for _, pool in pools if pool.on_host]
        addresses = [array.data.ptr for array, _ in pools], [memory.ptr for memory in self._pinned]
        self._device, self._host = (cupy.asarray(np.array(side, np.uint64)) for side in addresses)
        self._vectors = cupy.asarray(np.array([pool.item_bytes // 16 for _, pool in pools], np.int32))

    def copy(self, source: int, target: int, stream: int) -> None:
        if self._count:
            arguments = *self._place(source), *self._place(target), self._vectors
            Launch(kernel("rowwise.cu", "copy_page"), (self._count, 8), 256, arguments)(stream)

    def _place(self, page: int) -> tuple[Any, int]:
        return (self._device, page) if page < self._on_device else (self._host, page - self._on_device)
