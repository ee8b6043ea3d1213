"""How a worker finds the file that a coordinator on its machine has open, with no path on the wire.

The coordinator leaves a note in its user's state folder, named by the digest of the file's identity. So a peer cannot
name a file for a worker to read, and a worker on another machine, or in a container, finds no note and learns no path.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from .auth.private_files import default_state_dir, write_private

STORE = "coordinator"  # in LAYERLINE_STORES
_FOLDER = "served-v1"


def announce_file(identity: str, path: Path) -> None:
    """If that fails, workers fetch the weights."""
    with suppress(OSError, RuntimeError):
        note, target = _note(identity), os.fsencode(os.path.realpath(path.parent) + os.sep + path.name)
        write_private(note, target)
        for other in note.parent.glob("?" * len(note.name)):
            if other != note and ((named := other.read_bytes()) == target or not os.path.exists(named)):
                other.unlink()


def announced_file(identity: str) -> Path | None:
    """The caller must check that what it opens has that identity."""
    with suppress(OSError, RuntimeError, ValueError):
        path = Path(os.fsdecode(_note(identity).read_bytes()))
        return path if path.is_file() else None
    return None


def _note(identity: str) -> Path:
    return default_state_dir() / _FOLDER / hashlib.sha256(identity.encode()).hexdigest()[:32]
