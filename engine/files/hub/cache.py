"""Where one model's files lie in the cache. A change of layout needs a new version in the folder's name.

converted-v2/KEY/QUANT.gguf
converted-v2/KEY/mmproj-QUANT.gguf
                                 its vision encoder, if it has one
converted-v2/KEY/default.txt     the quant for when none is named, if that is not the usual one
converted-v1/KEY/QUANT.gguf      an older converter's, read only where it cannot be made again
hub-v1/KEY/commits/COMMIT/FILE   a GGUF file, under its name in the repository
hub-v1/KEY/quants/QUANT.txt      that quant's files, one a line; `default.txt` for when none is named
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..gguf.names import may_be_model

DEFAULT_QUANT = "Q8_0"  # of a conversion
DOWNLOADS, CONVERSIONS, OLD_CONVERSIONS = "hub-v1", "converted-v2", "converted-v1"


def default_cache_dir() -> Path:
    if chosen := os.environ.get("LAYERLINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerline"


def name_of_key(key: str) -> str:
    """A local folder's key ends in a digest. The Hub allows no `--` in a name."""
    return key if re.search(r"-[0-9a-f]{16}\Z", key) else key.replace("--", "/", 1)


class RepoCache:
    def __init__(self, cache_dir: Path, name: str) -> None:
        """`name` is `owner/repo`, or for a local folder anything that changes with its files."""
        self._root, self._key = cache_dir, name.replace("/", "--")
        self._downloads = cache_dir / DOWNLOADS / self._key
        self._conversions = cache_dir / CONVERSIONS / self._key

    def converted(self, quant: str | None) -> Path:
        return self._conversions / f"{(quant or self._default_quant()).upper()}.gguf"

    def record_default(self, quant: str) -> None:
        from ..atomic import replacing

        with replacing(self._conversions / "default.txt") as scratch:
            scratch.write_text(quant, "utf-8")

    def _default_quant(self) -> str:
        try:
            return (self._conversions / "default.txt").read_text("utf-8").strip() or DEFAULT_QUANT
        except (OSError, ValueError):
            return DEFAULT_QUANT

    def outdated(self, quant: str | None) -> Path | None:
        path = self._root / OLD_CONVERSIONS / self._key / f"{(quant or DEFAULT_QUANT).upper()}.gguf"
        return path if os.path.isfile(path) else None

    def remove_abandoned(self) -> None:
        """What killed conversions have left, of any model: that model may never be asked for again."""
        from ..atomic import remove_abandoned

        for folder in self._root.glob("converted-v*/*"):
            remove_abandoned(folder)

    def commit_folder(self, commit: str) -> Path:
        return self._downloads / "commits" / commit

    def downloaded(self, quant: str | None) -> Path | None:
        """The first part, if all are there."""
        return next(iter(self._parts(quant)), None)

    def records(self) -> dict[str | None, list[Path]]:
        """The parts of each download that is whole, by quant."""
        try:
            names = sorted(name[:-4] for name in os.listdir(self._downloads / "quants") if name.endswith(".txt"))
        except OSError:
            return {}
        quants = [None if name == "default" else name for name in names]
        return {quant: parts for quant in quants if (parts := self._parts(quant))}

    def _parts(self, quant: str | None) -> list[Path]:
        try:
            lines = self._list(quant).read_text("utf-8").splitlines() if self._list(quant).is_file() else []
            paths = [self._downloads / line for line in lines]
            return paths if all(path.is_file() and may_be_model(path.name) for path in paths) else []
        except (OSError, ValueError):
            return []

    def record(self, quants: Iterable[str | None], paths: Sequence[Path]) -> None:
        from ..atomic import replacing

        for quant in quants:
            with replacing(self._list(quant)) as scratch:
                scratch.write_text("\n".join(path.relative_to(self._downloads).as_posix() for path in paths), "utf-8")

    def _list(self, quant: str | None) -> Path:
        return self._downloads / "quants" / f"{quant.upper() if quant else 'default'}.txt"
