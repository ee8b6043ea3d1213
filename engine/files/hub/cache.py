"""Where one model's files lie in the cache. A change of layout needs a new version in the folder's name.

converted-v2/KEY/QUANT.gguf
converted-v2/KEY/mmproj-QUANT.gguf
                                 its vision encoder, if it has one
converted-v2/KEY/default.txt     the quant for when none is named, if that is not the usual one
converted-v1/KEY/QUANT.gguf      an older converter's, read only where it cannot be made again
hub-v1/KEY/commits/COMMIT/FILE   a GGUF file, under its name in the repository
hub-v1/KEY/quants/QUANT.txt      that quant's files, one a line; `default.txt` for when none is named
.FILE.commit                     beside a GGUF file, the newest commit that it is known to match
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ...errors import ModelError
from ..gguf.names import may_be_model, may_be_projector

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
        self._folders = self._downloads, self._conversions, cache_dir / OLD_CONVERSIONS / self._key

    def current(self, quant: str | None) -> Path | None:
        """A download, or this converter's file."""
        converted = self.converted(quant)
        return self.downloaded(quant) or (converted if os.path.isfile(converted) else None)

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
            if not all(line.startswith("commits/") and ".." not in Path(line).parts for line in lines):
                return []  # `remove` must never leave the cache
            return paths if all(path.is_file() and may_be_model(path.name) for path in paths) else []
        except (OSError, ValueError):
            return []

    def record(self, quants: Iterable[str | None], paths: Sequence[Path]) -> None:
        from ..atomic import replacing

        for quant in quants:
            with replacing(self._list(quant)) as scratch:
                scratch.write_text("\n".join(path.relative_to(self._downloads).as_posix() for path in paths), "utf-8")

    def revision(self, model: Path) -> str:
        """Empty if it is not known."""
        with suppress(OSError, ValueError):
            return _revision_note(model).read_text("utf-8")
        commits = self._downloads / "commits"
        return model.relative_to(commits).parts[0] if model.is_relative_to(commits) else ""

    def record_revision(self, model: Path, commit: str) -> None:
        from ..atomic import replacing

        with replacing(_revision_note(model)) as scratch:
            scratch.write_text(commit, "utf-8")

    def unused(self, models: Collection[Path]) -> list[Path]:
        """The weights that are no part of these models, nor an encoder of theirs."""

        def is_encoder_of(file: Path, model: Path) -> bool:
            if model.is_relative_to(self._downloads):
                return may_be_projector(file.name) and file.parent == model.parent
            return file == model.with_name(f"mmproj-{model.name}")

        weights = (file for file in self._files() if file.suffix.lower() in (".gguf", ".part") and file not in models)
        return [file for file in weights if not any(is_encoder_of(file, model) for model in models)]

    def remove(self, paths: Collection[Path]) -> int:
        """Also the encoders and records that nothing else needs. Gives the bytes that were freed."""
        from filelock import FileLock, Timeout

        models = {file for file in self._files() if may_be_model(file.name)}
        orphans = set(self.unused(models - set(paths))) - set(self.unused(models))
        freed = 0
        try:
            with ExitStack() as locks:
                for lock in (file for file in self._files() if file.suffix == ".lock"):
                    locks.enter_context(FileLock(lock, timeout=0))
                for quant, parts in self.records().items():
                    if parts[0] in paths:
                        self._list(quant).unlink()
                for path in {*paths, *orphans}:
                    with suppress(FileNotFoundError):
                        freed += path.lstat().st_size
                        path.unlink()
                    _revision_note(path).unlink(missing_ok=True)
        except Timeout:
            raise ModelError("that model is being downloaded or converted: let that end, and try again") from None
        except OSError as error:
            raise ModelError(
                f"cannot remove {error.filename} ({error.strerror}): stop what uses it, and check its permissions"
            ) from None
        self._remove_empty_folders()
        return freed

    def _files(self) -> list[Path]:
        return [Path(where, name) for top in self._folders for where, _, names in os.walk(top) for name in names]

    def _remove_empty_folders(self) -> None:
        """Those with no weights, whole or unfinished."""
        for top in (*(self._downloads / "commits").glob("*"), *self._folders):
            if not any(file.suffix.lower() in (".gguf", ".part") for file in top.rglob("*")):
                shutil.rmtree(top, ignore_errors=True)

    def _list(self, quant: str | None) -> Path:
        return self._downloads / "quants" / f"{quant.upper() if quant else 'default'}.txt"


def _revision_note(model: Path) -> Path:
    return model.with_name(f".{model.name}.commit")
