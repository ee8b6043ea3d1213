"""What each key has used. It is counted in memory, and added to a file now and then."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from ...proto.auth.private_files import write_private

log = logging.getLogger(__name__)

USAGE_FILE = "usage.json"
_SAVE_SECONDS = 30.0
_LOCK_SECONDS = 5.0

_Count = Annotated[int, Field(ge=0, lt=2**63)]


class KeyUsage(BaseModel):
    requests: _Count = 0
    prompt_tokens: _Count = 0
    generated_tokens: _Count = 0
    last_used: Annotated[float, Field(ge=0, lt=1e11)] = 0.0  # Unix time; 0 for never

    def add(self, more: "KeyUsage") -> None:
        self.requests += more.requests
        self.prompt_tokens += more.prompt_tokens
        self.generated_tokens += more.generated_tokens
        self.last_used = max(self.last_used, more.last_used)


class _UsageFile(BaseModel):
    version: Literal[1]
    keys: dict[str, KeyUsage]  # by the key's identity, so that a new key does not inherit the counts of its name


class UsageStore:
    """Trouble with the file is logged, and never stops a coordinator from serving."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._has_warned = path, False
        self._totals, self._unsaved = defaultdict[str, KeyUsage](KeyUsage), defaultdict[str, KeyUsage](KeyUsage)
        with suppress(OSError):  # the first save reports it
            self._totals |= _read(path) if path else {}

    def of(self, identity: str) -> KeyUsage:
        return self._totals.get(identity) or KeyUsage()

    def add(self, identity: str, more: KeyUsage) -> None:
        self._totals[identity].add(more)
        self._unsaved[identity].add(more)

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        is_over = asyncio.Event()

        async def keep_saving() -> None:
            while not is_over.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(is_over.wait(), _SAVE_SECONDS)
                await self.save()

        task = asyncio.create_task(keep_saving())
        try:
            yield
        finally:
            is_over.set()
            await asyncio.wait([task])
            await self.save()

    async def save(self) -> None:
        if not (self._path and self._unsaved):
            return
        pending, self._unsaved = self._unsaved, defaultdict(KeyUsage)
        try:
            await asyncio.to_thread(_add_to_file, self._path, pending)
            self._has_warned = False
        except OSError as error:
            for identity, more in pending.items():
                self._unsaved[identity].add(more)
            if not self._has_warned:
                log.warning("Cannot save the keys' usage in %s (%s): make it writable", self._path, error)
            self._has_warned = True


def _add_to_file(path: Path, pending: Mapping[str, KeyUsage]) -> None:
    """It adds, since coordinators may share a state folder."""
    from filelock import FileLock

    with FileLock(path.with_suffix(".lock"), _LOCK_SECONDS, mode=0o600):
        keys = _read(path)
        for identity, more in pending.items():
            keys.setdefault(identity, KeyUsage()).add(more)
        write_private(path, _UsageFile(version=1, keys=keys).model_dump_json(indent=1).encode())


def _read(path: Path) -> dict[str, KeyUsage]:
    try:
        return _UsageFile.model_validate_json(path.read_bytes()).keys
    except FileNotFoundError:
        return {}
    except ValidationError:
        aside = path.replace(path.with_suffix(".unreadable"))
        log.warning("%s is damaged, or from a later release. It is now %s, and usage starts from 0", path, aside.name)
        return {}
