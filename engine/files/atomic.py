"""Atomic writes: a file is written under a scratch name, and renamed once it is whole.

A writer holds a lock beside its scratch file. The system releases that when the writer dies, however it dies, which
is how a later writer tells an abandoned file from one that is still growing.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import ModelError

OWNER_ONLY = 0o600
_SCRATCH = re.compile(r"(?P<scratch>\.(?P<target>.+)\.\d+\.part)(?:\.lock)?")


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{secrets.randbits(32)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path.parent, path.name)
        with _owning(scratch, timeout=-1):
            scratch.touch(OWNER_ONLY if private else 0o666)
            yield scratch
            scratch.replace(path)
    except OSError as error:
        raise ModelError(f"cannot write {path} ({error.strerror}): make room, or choose another place") from None


def remove_abandoned(folder: Path, name: str = "") -> None:
    """Removes what killed writers of `name`, or of any GGUF file, have left in the folder."""
    for file in folder.glob(".*.part*"):
        match = _SCRATCH.fullmatch(file.name)
        if match and (match["target"] == name or match["target"].lower().endswith(".gguf")):
            with suppress(OSError), _owning(folder / match["scratch"], timeout=0):  # a time-out is an OSError
                pass


@contextmanager
def _owning(scratch: Path, timeout: float) -> Iterator[None]:
    """Afterwards, neither the scratch file nor its lock exists."""
    lock = FileLock(f"{scratch}.lock")
    lock.acquire(timeout)
    try:
        yield
    finally:
        try:
            scratch.unlink(missing_ok=True)
        finally:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()
