"""What our cache holds besides the models that `find_models` gives, and how any of it is removed."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .gguf.parts import common_stem, named_parts
from .hub.cache import CONVERSIONS, DOWNLOADS, OLD_CONVERSIONS, RepoCache, name_of_key
from .hub.cached_models import conversions, own_models
from .layouts.found import file_status, names_in

MODEL, SYNTHETIC, LEFTOVERS = "model", "synthetic", "leftovers"


class Stored(NamedTuple):
    name: str
    kind: str
    paths: list[Path]
    owner: str  # the name of its `RepoCache`

    @property
    def size(self) -> int:
        return sum(status.st_size for status in map(file_status, self.paths) if status)

    def remove(self, cache_dir: Path) -> int:
        """Gives the bytes that were freed."""
        return RepoCache(cache_dir, self.owner).remove(self.paths)


def stored(cache_dir: Path) -> list[Stored]:
    cache_dir = cache_dir.absolute()
    models = [
        Stored(one.name, MODEL, list(map(Path, named_parts(str(one.path)))), one.name.rpartition(":")[0])
        for one in own_models(cache_dir)
    ]
    for old in conversions(cache_dir / OLD_CONVERSIONS):  # or it would take the place of a model that is removed
        for model in models:
            if model.name == old.name and old.path not in model.paths:
                model.paths.append(old.path)
    return [*models, *_synthetic(cache_dir / "synthetic"), *_leftovers(cache_dir, models)]


def _synthetic(folder: Path) -> Iterator[Stored]:
    for name in (name for name in names_in(folder) if name.endswith(".gguf")):
        shapes, _, quant = common_stem(name).rpartition("-")
        yield Stored(f"synthetic:{shapes}:{quant}", SYNTHETIC, [folder / name], "synthetic")


def _leftovers(cache_dir: Path, models: list[Stored]) -> Iterator[Stored]:
    """Unfinished downloads and conversions, and files that are damaged or no longer used."""
    used = {path for model in models for path in model.paths}
    keys = {key for folder in (DOWNLOADS, CONVERSIONS, OLD_CONVERSIONS) for key in names_in(cache_dir / folder)}
    for owner in map(name_of_key, sorted(keys)):
        if paths := RepoCache(cache_dir, owner).unused(used):
            yield Stored(f"{owner}:{LEFTOVERS}", LEFTOVERS, paths, owner)
