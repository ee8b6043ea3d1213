"""Memory for the C kernels."""

import mmap
from contextlib import suppress

import numpy as np

from ...arrays import Bytes
from ...errors import BackendError
from ...units import format_size, round_up


def allocate(size: int, huge_pages: bool = False) -> Bytes:
    """Zeroed, page-aligned bytes that become resident only when touched."""
    options = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, max(size, 1), **options)
    except (OSError, OverflowError):
        raise BackendError(f"cannot allocate {format_size(size)}: lower the context, or add a worker") from None
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, size)


class Arena:
    """One mapping for all weights: huge pages then cover small matrices too, and decode reads it front to back."""

    ALIGNMENT = 64

    def __init__(self, size: int) -> None:
        self.bytes = allocate(size, huge_pages=True)
        self._used = 0

    def take(self, size: int) -> Bytes:
        start = round_up(self._used, self.ALIGNMENT)
        self._used = start + size
        if self._used > len(self.bytes):
            raise AssertionError("the weight arena was sized too small")
        return self.bytes[start : self._used]
