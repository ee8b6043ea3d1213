"""Recent responses and their items, for `previous_response_id` and `item_reference`. They live in memory only."""

import json
import threading
from collections import Counter, OrderedDict
from typing import Any

from ....engine.errors import RequestError

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 300  # of its key and its place in the table


class ResponseStore:
    """When it is full, the API key that holds most loses its least recently used entry."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._entries: dict[str, OrderedDict[str, str]] = {}  # by tenant, then by id: JSON, which is compact
        self._sizes = Counter[str]()

    def put(self, tenant: str, identifier: str, value: Any) -> None:
        source = json.dumps(value, separators=(",", ":"))
        with self._lock:
            self._entries.setdefault(tenant, OrderedDict())[identifier] = source
            self._sizes[tenant] += len(source) + _ENTRY_BYTES
            while self._sizes.total() > self._max_bytes:
                ((largest, _),) = self._sizes.most_common(1)
                self._sizes[largest] -= len(self._entries[largest].popitem(last=False)[1]) + _ENTRY_BYTES

    def source_of(self, tenant: str, identifier: Any, prefix: str) -> str:
        """The JSON of an entry whose id begins with `prefix`."""
        with self._lock:
            entries = self._entries.get(tenant, OrderedDict())
            if not (isinstance(identifier, str) and identifier.startswith(prefix) and identifier in entries):
                raise RequestError(f"{str(identifier)[:80]!r} is not stored, or no longer: send the whole conversation")
            entries.move_to_end(identifier)
            return entries[identifier]
