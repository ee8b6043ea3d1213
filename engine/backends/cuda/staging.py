"""Copies from the host that the caller need not wait for."""

from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import cupyx  # pyright: ignore[reportMissingImports]
import numpy as np

from ...arrays import Bytes
from ..pinned_staging import offset_in

_RING_BYTES = 16 << 20


class Staging:
    """A ring buffer of pinned memory. The GPU drains it while the host fills it; they meet only where it wraps."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._ring, self._used = stream, cupyx.empty_pinned(_RING_BYTES, np.uint8), 0
        self._pinned: Bytes = np.empty(0, np.uint8)

    def open_pinned_staging(self, size: int) -> Bytes:
        self._pinned = cupyx.empty_pinned(size, np.uint8)
        return self._pinned

    def upload(self, piece: Bytes) -> Any:
        """Unless it is in the pinned staging memory, `piece` may change as soon as this returns."""
        target, source = cupy.empty(piece.size, np.uint8), piece.reshape(-1)
        if offset_in(self._pinned, piece) is not None:
            target.data.copy_from_host_async(piece.ctypes.data, piece.size, self._stream)
            return target
        for start in range(0, piece.size, _RING_BYTES):
            size = min(_RING_BYTES, piece.size - start)
            if self._used + size > _RING_BYTES:
                self._stream.synchronize()
                self._used = 0
            place = self._ring[self._used : self._used + size]
            place[:] = source[start : start + size]
            (target.data + start).copy_from_host_async(place.ctypes.data, size, self._stream)
            self._used += size
        return target
