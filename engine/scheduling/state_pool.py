"""The slots of recurrent state, and the snapshots kept in them. Every stage holds the same slots for its own layers.

A state cannot be cut back to an earlier token. So a cached prefix is of use only up to a point where a snapshot exists.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence


def _packed(tokens: Sequence[int], salt: bytes) -> bytes:
    return salt + array("q", tokens).tobytes()


class StatePool:
    """A slot is in use, a snapshot (findable by its tokens until it is needed) or free."""

    def __init__(self, size: int, keeps_prefixes: bool = True) -> None:
        self.size = size
        self._keeps_prefixes = keeps_prefixes
        self._free = list(reversed(range(size)))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # tokens -> slot; the least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def longest_prefix(self, tokens: Sequence[int], salt: bytes) -> tuple[int, int | None]:
        """(how many of `tokens` the best snapshot has seen, its slot)"""
        best = max(filter(_packed(tokens, salt).startswith, self._snapshots), key=len, default=None)
        if best is None:
            return 0, None
        self._snapshots.move_to_end(best)
        return (len(best) - len(salt)) // 8, self._snapshots[best]

    def take(self) -> int:
        """One must be available."""
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]

    def release(self, slot: int, seen: Sequence[int] = (), salt: bytes = b"") -> None:
        """Keeps the slot as a snapshot of the tokens that it has `seen`, if there are any."""
        if not (seen and self._keeps_prefixes and self._snapshots.setdefault(_packed(seen, salt), slot) == slot):
            self._free.append(slot)

    def snapshot(self, seen: Sequence[int], salt: bytes) -> int | None:
        """The slot to copy a state into, unless there is none to spare or no need."""
        if not self.available or _packed(seen, salt) in self._snapshots:
            return None
        self.release(slot := self.take(), seen, salt)
        return slot
