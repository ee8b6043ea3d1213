"""Finds the GGUF models on this machine, in our cache and in other tools' stores. It only reads."""

import os
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

from .gguf.offers import choose_quant
from .hub.cache import default_cache_dir
from .hub.cached_models import own_models
from .layouts.folders import hugging_face_models, llama_cpp_models, lm_studio_models
from .layouts.found import HUGGING_FACE, LLAMA_CPP, LM_STUDIO, OLLAMA, FoundModel, file_status
from .layouts.ollama import ollama_models

_OTHERS = {
    OLLAMA: ollama_models,
    HUGGING_FACE: hugging_face_models,
    LM_STUDIO: lm_studio_models,
    LLAMA_CPP: llama_cpp_models,
}


def is_searched(store: str) -> bool:
    """LAYERLINE_STORES may list the only ones, or say `none`."""
    chosen = os.environ.get("LAYERLINE_STORES", "").lower().replace(",", " ").split()
    return not chosen or store in chosen


def find_models(cache_dir: Path | None = None) -> list[FoundModel]:
    """Each file once, by name. No header is parsed, so a file may still prove damaged, or unable to run."""
    files: dict[object, FoundModel] = {}
    for model in _named(cache_dir):
        if status := file_status(model.path):
            key = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(model.path)
            first = files.get(key)
            files[key] = first._replace(aliases=(*first.aliases, model.name)) if first else model
    return sorted(files.values(), key=lambda model: model.name.lower())


def find_named(name: str, cache_dir: Path | None = None) -> FoundModel | None:
    """In any case of letters, and also without `:latest`."""
    models = {model.name.lower(): model for model in _named(cache_dir)}
    return models.get(name.lower()) or models.get(f"{name.lower()}:latest")


def find_copies(repo: str, quant: str | None, cache_dir: Path | None = None) -> Iterator[FoundModel]:
    """Other tools' downloads of a model on the Hub. With no `quant`, of the best one that they have."""
    offers: dict[str, list[FoundModel]] = {}
    for model in _named(cache_dir):
        if not model.is_ours and model.repo.lower() == repo.lower():
            offers.setdefault(model.name.rpartition(":")[2].partition("@")[0].upper(), []).append(model)
    files = {label: [f"{one.path.parent.name}/{one.path.name}" for one in models] for label, models in offers.items()}
    label = choose_quant(files, quant)
    return iter(offers.get(label or ("" if quant else "LATEST"), ()))


def stored_defaults(source: str, path: Path, cache_dir: Path | None = None) -> dict[str, Any]:
    """The sampling defaults and `system` in Ollama's manifest, if `source` is its name for the file at `path`."""
    found = find_named(source, cache_dir) if path.parent.name == "blobs" else None
    return dict(found.defaults) if found else {}


def _named(cache_dir: Path | None) -> Iterator[FoundModel]:
    """A file for each name. Where two files want one name, the later store's becomes NAME@STORE."""
    others = (find() for store, find in _OTHERS.items() if is_searched(store))
    taken: dict[str, Path] = {}
    for model in chain(own_models((cache_dir or default_cache_dir()).absolute()), *others):
        suffixes = chain(["", f"@{model.store}"], (f"@{model.store}-{number}" for number in count(2)))
        for name in (model.name + suffix for suffix in suffixes) if model.name.isprintable() else ():
            if name.lower() not in taken:
                taken[name.lower()] = model.path
                yield model._replace(name=name)
                break
            if os.path.realpath(taken[name.lower()]) == os.path.realpath(model.path):
                break
