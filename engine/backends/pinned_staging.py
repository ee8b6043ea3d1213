"""Host memory that a GPU reads by itself. An expert cache fills it from many threads, which spares `reload` a copy."""

from typing import Protocol, runtime_checkable

from ..arrays import Bytes


@runtime_checkable
class HasDock(Protocol):
    def open_dock(self, size: int) -> Bytes:
        """Called once. `reload` has finished with what is in it when it returns."""
        ...


def offset_in(dock: Bytes, piece: Bytes) -> int | None:
    offset = piece.ctypes.data - dock.ctypes.data
    return offset if 0 <= offset < dock.size else None
