"""Copies between cache pages, or between slots of recurrent state, in every layer at once."""

from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...tensors import Ints
from .compiler import kernel
from .launch import Launch


class Pools:
    def __init__(self, pools: list[tuple[Any, int]], on_device: int, on_host: int = 0) -> None:
        """`pools` has each layer's array, and the bytes of one page. Pages from `on_device` on are in host memory."""
        self._count, self._on_device = len(pools), on_device
        self._pinned = [cupy.cuda.PinnedMemory(on_host * size) for _, size in pools if on_host]
        addresses = [array.data.ptr for array, _ in pools], [memory.ptr for memory in self._pinned]
        self._device, self._host = (cupy.asarray(np.array(side, np.uint64)) for side in addresses)
        self._vectors = cupy.asarray(np.array([size // 16 for _, size in pools], np.int32))

    def copy(self, pairs: Ints, stream: int) -> None:
        for source, target in pairs.tolist() if self._count else ():
            arguments = *self._place(source), *self._place(target), self._vectors
            Launch(kernel("rowwise.cu", "copy_page"), (self._count, 8), 256, arguments)(stream)

    def _place(self, page: int) -> tuple[Any, int]:
        return (self._device, page) if page < self._on_device else (self._host, page - self._on_device)
