"""What the user has typed in earlier chats, in a file that nobody else can read."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import History

from ...proto.auth.private_files import default_state_dir, write_private

_FILE = "chat-history-v1.jsonl"  # a JSON string a line, the oldest first
_MOST_ENTRIES, _LONGEST_ENTRY = 1000, 20_000


class StoredHistory(History):
    """A chat goes on without it if the file cannot be read or written."""

    def load_history_strings(self) -> Iterator[str]:
        lines = []
        with suppress(OSError, RuntimeError):
            lines = _path().read_bytes().splitlines(keepends=True)
            if len(lines) > 2 * _MOST_ENTRIES:
                write_private(_path(), b"".join(lines[-_MOST_ENTRIES:]))
        for line in reversed(lines[-_MOST_ENTRIES:]):
            with suppress(ValueError, RecursionError):
                if isinstance(entry := json.loads(line), str):
                    yield entry

    def store_string(self, string: str) -> None:
        if len(string) <= _LONGEST_ENTRY:
            with suppress(OSError, RuntimeError):
                _path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(_path(), "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(json.dumps(string) + "\n")


def _path() -> Path:
    return default_state_dir() / _FILE
