"""Recent responses and their items, for `previous_response_id` and `item_reference`. They live in memory only."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....engine.errors import RequestError

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 300  # of its key and its place in the table
_IMAGE_DISCOUNT = 4  # so that a conversation with as many images as one request may have fits several times


class Entry(NamedTuple):
    source: str  # JSON, which is compact
    images: Sequence[str]  # kept out of the JSON, so that they are neither encoded nor copied

    @property
    def size(self) -> int:
        return len(self.source) + sum(map(len, self.images)) // _IMAGE_DISCOUNT + _ENTRY_BYTES


class ResponseStore:
    """When it is full, the API key that holds most loses its least recently used entry."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._entries: dict[str, OrderedDict[str, Entry]] = {}  # by tenant, then by id
        self._sizes = Counter[str]()

    def put(self, tenant: str, identifier: str, value: Any, images: Sequence[str] = ()) -> None:
        entry = Entry(json.dumps(value, separators=(",", ":")), images)
        with self._lock:
            self._entries.setdefault(tenant, OrderedDict())[identifier] = entry
            self._sizes[tenant] += entry.size
            while self._sizes.total() > self._max_bytes:
                ((largest, _),) = self._sizes.most_common(1)
                self._sizes[largest] -= self._entries[largest].popitem(last=False)[1].size

    def get(self, tenant: str, identifier: Any, prefix: str) -> Entry:
        """An entry whose id begins with `prefix`."""
        with self._lock:
            entries = self._entries.get(tenant, OrderedDict())
            if not (isinstance(identifier, str) and identifier.startswith(prefix) and identifier in entries):
                raise RequestError(f"{str(identifier)[:80]!r} is not stored, or no longer: send the whole conversation")
            entries.move_to_end(identifier)
            return entries[identifier]
