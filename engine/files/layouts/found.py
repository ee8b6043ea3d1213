"""A model that was found on this machine, and reading that a damaged or odd folder cannot upset."""

import json
import os
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

OLLAMA, LM_STUDIO, LLAMA_CPP, HUGGING_FACE, LAYERLINE = "ollama", "lm-studio", "llama.cpp", "huggingface", "layerline"

_LONGEST_NOTE = 1 << 20
_PEEK_BYTES = 4096  # writers put the general.* keys first


class FoundModel(NamedTuple):
    name: str  # works wherever a MODEL does
    path: Path  # the first part of a split file
    mmproj: Path | None  # only where the store names it. Opening `path` finds it too
    size: int  # of all its parts, without the mmproj file
    store: str
    is_ours: bool
    aliases: tuple[str, ...] = ()  # other names of the same file
    repo: str = ""  # on the Hub, if it came from there
    defaults: Mapping[str, Any] = MappingProxyType({})  # fields of `Sampling`, and `system`, from Ollama's manifest


def home() -> Path:
    return Path(os.path.expanduser("~"))  # Path.home raises for a user that has none


def folder_from(variable: str) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(value))) if (value := os.environ.get(variable)) else None


def user_cache() -> Path:
    return folder_from("XDG_CACHE_HOME") or home() / ".cache"


def names_in(folder: Path) -> list[str]:
    """Without hidden ones."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (OSError, ValueError):
        return []


def files_under(folder: Path, depth: int) -> Iterator[str]:
    """As relative paths of at most `depth` names. Links are followed, and the depth ends a loop of them."""
    for name in names_in(folder):
        if not os.path.isdir(folder / name):
            yield name
        elif depth > 1:
            yield from (f"{name}/{file}" for file in files_under(folder / name, depth - 1))


def file_status(path: Path) -> os.stat_result | None:
    """None unless it is a regular file: opening a pipe would block."""
    with suppress(OSError, ValueError):
        return status if stat.S_ISREG((status := path.stat()).st_mode) else None
    return None


def read_note(path: Path) -> str:
    """A small text file, or nothing."""
    with suppress(OSError, ValueError):
        if (status := file_status(path)) and status.st_size <= _LONGEST_NOTE:
            return path.read_text("utf-8-sig")
    return ""


def read_object(path: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(read_note(path)), dict) else {}
    return {}


def model_size(parts: Sequence[Path]) -> int:
    """0 unless all are there, and the first starts as a model's file does."""
    statuses = [status for part in parts if (status := file_status(part)) and status.st_size]
    with suppress(OSError):
        if parts and len(statuses) == len(parts):
            first = statuses[0]
            if _starts_as_model(parts[0], first.st_size, first.st_mtime_ns, first.st_ctime_ns):
                return sum(status.st_size for status in statuses)
    return 0


def _string_entry(key: str, value: str) -> bytes:
    return key.encode() + struct.pack("<IQ", 8, len(value)) + value.encode()


_NOT_A_MODEL = [
    _string_entry("general.architecture", "clip"),
    *(_string_entry("general.type", kind) for kind in ("adapter", "mmproj", "projector", "imatrix")),
]


@lru_cache(maxsize=4096)
def _starts_as_model(path: Path, *version: int) -> bool:
    """Parsing a whole header would mean walking its vocabulary."""
    with path.open("rb") as file:
        start = file.read(_PEEK_BYTES)
    return start.startswith(b"GGUF") and not any(entry in start for entry in _NOT_A_MODEL)
