"""A worker's tensors on disk: a file each, named by its digest, within a cap. Several workers may share the folder."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ...engine.arrays import Bytes
from ...engine.errors import ModelError
from ...engine.files.gguf.mapping import copied_rows, map_file, mapped_rows, mapped_table
from ...engine.graph.tensors import Table, Tensor, tensor_digest
from ...engine.progress import Progress, no_progress
from ...engine.units import format_size

DEFAULT_CAP = 100 << 30
UNNAMED = "(unnamed)"

_FOLDER = "tensors-v1"
_DIGEST = re.compile(r"[0-9a-f]{32}")


class TensorFiles:
    """A `TensorSource` over a file per tensor."""

    def __init__(self, paths: dict[Tensor, Path]) -> None:
        self._paths = paths

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        """A file is opened for each read, since there are hundreds. Its name is its digest, so it is never another."""
        try:
            with self._paths[tensor].open("rb") as file:
                yield from copied_rows(file, 0, tensor, rows) if rows else mapped_rows(map_file(file), 0, tensor)
        except OSError:
            raise ModelError(f"{tensor.name} was removed from the cache while in use: raise --cache-size") from None

    def map_table(self, tensor: Tensor) -> Table:
        with self._paths[tensor].open("rb") as file:
            return mapped_table(file, 0, tensor).__getitem__


@dataclass(frozen=True)
class Usage:
    model: str
    tensors: int
    bytes: int
    last_used: float


class TensorCache:
    def __init__(self, cache_dir: Path, cap: int = DEFAULT_CAP) -> None:
        self.folder, self.cap = cache_dir / _FOLDER, cap

    def fill(
        self,
        model: str,
        digests: dict[Tensor, str],
        fetch: Callable[[Tensor, int, int], Iterable[bytes]],
        progress: Progress = no_progress,
    ) -> TensorFiles:
        """`fetch(tensor, offset, bytes missing in all)` yields the rest of a tensor that is missing or damaged."""
        if not all(map(_DIGEST.fullmatch, digests.values())):
            raise ModelError("the coordinator sent a malformed digest: run the same release on both")
        needed = sum({digest: tensor.nbytes for tensor, digest in digests.items()}.values())
        if needed > self.cap:
            raise ModelError(f"these layers take {format_size(needed)}, more than the cache may: raise --cache-size")
        paths = {tensor: self.folder / digest for tensor, digest in digests.items()}
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(PermissionError):  # its owner has chosen to share it
                self.folder.chmod(0o700)
            self._remember(model, {tensor.name: digest for tensor, digest in digests.items()})
            missing, checked = [], 0
            for tensor, path in paths.items():
                progress("checking the cache", min(checked, needed), needed)
                missing += [tensor] * (not _is_intact(path, tensor, path.name))
                checked += tensor.nbytes
            self.prune(self.cap - needed, keep=set(digests.values()))
            total = sum(tensor.nbytes for tensor in missing)
            for tensor in missing:
                self._download(paths[tensor], tensor, lambda tensor, offset: fetch(tensor, offset, total))
        except OSError as error:
            raise ModelError(
                f"cannot store {format_size(needed)} of weights in {self.folder} ({error.strerror}): "
                "make room, or set --cache-dir"
            ) from None
        return TensorFiles(paths)

    def names(self, model: str) -> set[str]:
        """Of the model's tensors that are here."""
        return {name for name, digest in self._latest(model).items() if (self.folder / digest).is_file()}

    def usage(self) -> list[Usage]:
        files, named = self._files(), self._models()
        named[UNNAMED] = {path.stem for path in files} - set().union(*named.values())
        held = {
            model: [status for path, status in files.items() if path.stem in digests]
            for model, digests in named.items()
        }
        return [
            Usage(model, len(statuses), sum(s.st_size for s in statuses), max(s.st_mtime for s in statuses))
            for model, statuses in sorted(held.items())
            if statuses
        ]

    def prune(self, size: int, keep: Collection[str] = ()) -> int:
        """Removes the least recently used tensors until those outside `keep` take `size`. Returns the bytes freed."""
        files = {path: status for path, status in self._files().items() if path.stem not in keep}
        excess, freed = sum(status.st_size for status in files.values()) - size, 0
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            if freed >= excess:
                break
            path.unlink(missing_ok=True)
            freed += files[path].st_size
        return freed

    def remove(self, model: str) -> int:
        """Keeps the tensors that another model has too. Returns the bytes freed."""
        models = self._models()
        own = models.pop(model, None)
        files, kept = self._files(), set[str]().union(*models.values())
        doomed = [path for path in files if path.stem not in kept and (own is None or path.stem in own)]
        try:
            for path in (*doomed, self._note(model)):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise ModelError(f"cannot remove {error.filename} ({error.strerror}): check its permissions") from None
        return sum(files[path].st_size for path in doomed)

    def _download(self, path: Path, tensor: Tensor, fetch: Callable[[Tensor, int], Iterable[bytes]]) -> None:
        """What an earlier attempt left is continued. If the whole then proves damaged, it is fetched afresh."""
        partial = path.with_suffix(".part")
        with FileLock(self.folder / f"{path.name[0]}.lock"):
            if _is_intact(path, tensor, path.name):  # another worker was quicker
                return
            for mode in ("ab", "wb"):
                with open(partial, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.writelines(fetch(tensor, file.tell()))
                if _is_intact(partial, tensor, path.name):
                    partial.replace(path)
                    return
            partial.unlink()
        raise ModelError(f"{tensor.name} arrived damaged: check the network, and the coordinator's file")

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for path in self.folder.glob("*"):
            if _DIGEST.fullmatch(path.stem):
                with suppress(FileNotFoundError):
                    files[path] = path.stat()
        return files

    def _models(self) -> dict[str, set[str]]:
        """Only for the listing: a lost or damaged note costs nothing else."""
        models = {}
        for path in self.folder.glob("model-*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads(path.read_bytes())
                models[note["model"]] = set(note["digests"])
        return models

    def _latest(self, model: str) -> dict[str, str]:
        """Digests by tensor name."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            latest = json.loads(self._note(model).read_bytes())["tensors"]
            return {name: digest for name, digest in latest.items() if _DIGEST.fullmatch(digest)}
        return {}

    def _remember(self, model: str, tensors: dict[str, str]) -> None:
        with FileLock(self.folder / "models.lock"):
            digests = sorted({*tensors.values(), *self._models().get(model, ())})
            note = {"model": model, "digests": digests, "tensors": self._latest(model) | tensors}
            self._note(model).write_text(json.dumps(note))

    def _note(self, model: str) -> Path:
        return self.folder / f"model-{hashlib.sha256(model.encode()).hexdigest()[:16]}.json"


def _is_intact(path: Path, tensor: Tensor, digest: str) -> bool:
    """Also marks the file as used."""
    if not path.is_file() or path.stat().st_size != tensor.nbytes:
        return False
    os.utime(path)
    return tensor_digest(TensorFiles({tensor: path}), tensor) == digest
