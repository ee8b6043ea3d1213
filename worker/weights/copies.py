"""The GGUF files on this machine that a worker may read instead of fetching weights.

They come from its flags, its user's stores and its user's coordinator. A peer never names one.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...engine.errors import ModelError
from ...engine.files.gguf.file import GgufFile
from ...engine.files.gguf.names import may_be_projector
from ...engine.files.gguf.parts import named_parts
from ...engine.files.layouts.found import file_status, files_under, names_in
from ...engine.files.stores import find_models, is_searched
from ...engine.graph.tensors import Tensor
from ...proto.served_files import STORE, announced_file

_FOLDER_DEPTH = 5  # as deep as the Hugging Face cache goes


class LocalCopies:
    def __init__(self, paths: Sequence[Path], maps_files: bool = True, cache_dir: Path | None = None) -> None:
        """A file among `paths` is opened now, so that a mistake shows. Folders are searched at each load."""
        self._folders = list(filter(os.path.isdir, paths))
        self._named = [GgufFile(path, maps_files) for path in paths if path not in self._folders]
        self._maps_files, self._cache_dir = maps_files, cache_dir

    def very_file(self, identity: str) -> GgufFile | None:
        """The one that the coordinator has open, which needs no digests."""
        if named := next((copy for copy in self._intact_named() if copy.identity == identity), None):
            return named
        path = announced_file(identity) if is_searched(STORE) else None
        return copy if path and (copy := self._open(path)) and copy.identity == identity else None

    def candidates(self, tensors: Sequence[Tensor]) -> Iterator[GgufFile]:
        """Those with such tensors. Only digests can tell whether they hold the same weights."""
        yield from (copy for copy in self._intact_named() if _has_all(copy.header.tensors, tensors))
        needed = sum(tensor.nbytes for tensor in tensors)
        for path in self._found():
            statuses = [status for part in named_parts(str(path)) if (status := file_status(Path(part)))]
            versions = tuple((status.st_size, status.st_mtime_ns) for status in statuses)
            is_large_enough = statuses and sum(size for size, _ in versions) >= needed
            if is_large_enough and _has_all(_tensors_of(path, versions), tensors) and (copy := self._open(path)):
                yield copy

    def named_tensors(self) -> set[Tensor]:
        return {tensor for copy in self._named for tensor in copy.header.tensors.values()}

    def _found(self) -> list[Path]:
        paths: list[Path] = []
        for folder in self._folders:
            files = (folder / named_parts(file)[0] for file in files_under(folder, _FOLDER_DEPTH))
            paths += (path for path in files if path.suffix.lower() == ".gguf" or path.name.startswith("sha256-"))
        for model in find_models(self._cache_dir):
            beside = (model.path.with_name(name) for name in names_in(model.path.parent) if may_be_projector(name))
            paths += filter(None, [model.path, model.mmproj, *beside])
        return list(dict.fromkeys(paths))

    def _open(self, path: Path) -> GgufFile | None:
        with suppress(ModelError):
            return GgufFile(path, self._maps_files)
        return None

    def _intact_named(self) -> list[GgufFile]:
        """One that has changed is opened again: its digests will tell whether it still holds the model."""
        for index, copy in enumerate(self._named):
            with suppress(ModelError):
                self._named[index] = copy.reopened() if copy.has_changed() else copy
        return [copy for copy in self._named if not copy.has_changed()]


def _has_all(held: Mapping[str, Tensor], tensors: Sequence[Tensor]) -> bool:
    return all(held.get(tensor.name) == tensor for tensor in tensors)


@lru_cache(maxsize=256)
def _tensors_of(path: Path, versions: tuple[tuple[int, int], ...]) -> Mapping[str, Tensor]:
    """The file is not kept open, so that deleting it frees its space."""
    with suppress(ModelError):
        return GgufFile(path).header.tensors
    return {}
