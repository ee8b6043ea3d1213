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
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..gguf.names import may_be_model

DEFAULT_QUANT = "Q8_0"  # of a conversion


class RepoCache:
    def __init__(self, cache_dir: Path, name: str) -> None:
        """`name` is `owner/repo`, or for a local folder anything that changes with its files."""
        self._root, self._key = cache_dir, name.replace("/", "--")
        self._downloads = cache_dir / "hub-v1" / self._key
        self._conversions = cache_dir / "converted-v2" / self._key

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
        path = self._root / "converted-v1" / self._key / f"{(quant or DEFAULT_QUANT).upper()}.gguf"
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
        try:
            paths = [self._downloads / line for line in self._list(quant).read_text("utf-8").splitlines()]
            return paths[0] if paths and all(path.is_file() and may_be_model(path.name) for path in paths) else None
        except (OSError, ValueError):
            return None

    def record(self, quants: Iterable[str | None], paths: Sequence[Path]) -> None:
        from ..atomic import replacing

        for quant in quants:
            with replacing(self._list(quant)) as scratch:
                scratch.write_text("\n".join(path.relative_to(self._downloads).as_posix() for path in paths), "utf-8")

    def _list(self, quant: str | None) -> Path:
        return self._downloads / "quants" / f"{quant.upper() if quant else 'default'}.txt"
