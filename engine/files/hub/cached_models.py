"""The downloads and conversions in our own cache, which cache.py lays out."""

from collections.abc import Iterator
from pathlib import Path

from ..gguf.offers import quants_on_offer
from ..gguf.parts import common_stem
from ..layouts.folders import whole_models
from ..layouts.found import LAYERLINE, FoundModel, model_size, names_in
from .cache import CONVERSIONS, DOWNLOADS, OLD_CONVERSIONS, RepoCache, name_of_key


def own_models(cache_dir: Path) -> Iterator[FoundModel]:
    """Of a name, only the file that opening it would give."""
    found: dict[str, FoundModel] = {}
    for model in (
        *_downloads(cache_dir),
        *conversions(cache_dir / CONVERSIONS),
        *conversions(cache_dir / OLD_CONVERSIONS),
    ):
        found.setdefault(model.name, model)
    return iter(found.values())


def conversions(root: Path) -> Iterator[FoundModel]:
    for key in names_in(root):
        for file, size in whole_models(root / key, names_in(root / key)).items():
            yield _ours(name_of_key(key), common_stem(file), root / key / file, size)


def _downloads(cache_dir: Path) -> Iterator[FoundModel]:
    for repo in map(name_of_key, names_in(cache_dir / DOWNLOADS)):
        records = {quant: parts for quant, parts in RepoCache(cache_dir, repo).records().items() if quant}
        # A file is recorded under each name that it was asked for by. The one that its own name gives comes first.
        own = {label.upper() for parts in records.values() for label in quants_on_offer([parts[0].name])}
        for quant in sorted(records, key=lambda quant: quant not in own):
            if size := model_size(records[quant]):
                yield _ours(repo, quant, records[quant][0], size)


def _ours(name: str, quant: str, path: Path, size: int) -> FoundModel:
    return FoundModel(f"{name}:{quant}", path, None, size, LAYERLINE, True, repo=name if "/" in name else "")
