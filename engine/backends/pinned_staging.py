"""Pinned staging memory, which a GPU reads by itself. An expert cache fills it, which spares `reload` a copy."""

from typing import Protocol, runtime_checkable

from ..arrays import Bytes


@runtime_checkable
class HasPinnedStaging(Protocol):
    def open_pinned_staging(self, size: int) -> Bytes:
        """Called once. `reload` has finished with what is in it when it returns."""
        ...


def offset_in(pinned: Bytes, piece: Bytes) -> int | None:
    offset = piece.ctypes.data - pinned.ctypes.data
    return offset if 0 <= offset < pinned.size else None
