"""Brings a cached model up to the Hub's newest revision. The old one is served until the new one is whole."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import ModelError
from ...progress import Progress
from ..gguf.file import GgufFile
from ..gguf.offers import as_label, choose_quant, quants_on_offer
from ..gguf.parts import common_stem
from ..projectors import find_projector
from ..runnable import check_runnable
from .cache import RepoCache
from .models import (
    RemoteFolder,
    cached_safetensors,
    choose_gguf,
    choose_remote_projector,
    download_projector,
    download_safetensors,
    gguf_header,
)
from .repo import Repo

log = logging.getLogger(__name__)


def refresh_download(repo: Repo, cache: RepoCache, quant: str | None, progress: Progress) -> Path:
    records = cache.records()
    old = records[quant and quant.upper()]
    quants = [name for name, parts in records.items() if parts == old]
    projector = None
    try:
        header = GgufFile(old[0]).header
        projector = find_projector(old[0], header)
    except ModelError:
        header = None  # a damaged file is replaced
    if header and cache.revision(old[0]) == repo.commit:
        if not projector:
            download_projector(repo, old[0], header, progress)
        return old[0]

    offers = quants_on_offer(repo.files)
    # The same model, even if the repository has gained one that would now be the default.
    names = [as_label(common_stem(old[0].name)), *filter(None, quants)]
    label = next(filter(None, (choose_quant(offers, name) for name in names)), None)
    if not (chosen := (label, offers[label]) if label else choose_gguf(repo, quant)):
        raise ModelError(f"{repo.name} no longer has this GGUF file: keep yours, or `layerline rm` it and pull again")
    label, files = chosen
    check_runnable(new_header := gguf_header(repo, files))
    new_projector = choose_remote_projector(repo, files[0], new_header)
    held = dict(zip(files, old, strict=False))
    if new_projector and projector:
        held[new_projector[0]] = projector
    same = {file: path for file, path in held.items() if repo.is_same(file, path, progress)}
    if same.keys() == {*held, *files}:
        with suppress(ModelError):  # the cache may be read-only
            cache.record_revision(old[0], repo.commit)
        if not projector:
            download_projector(repo, old[0], new_header, progress)
        return old[0]

    folder = cache.commit_folder(repo.commit)
    paths = [folder / file for file in files]
    for file, path in zip(files, paths, strict=True):
        if path in old and file not in same:  # damaged where it lies
            with suppress(OSError):
                path.unlink()
    repo.download(files, folder, progress, same=same)
    if new_projector:
        repo.download([new_projector[0]], paths[0].parent, progress, flat=True, same=same)
    cache.record({label, *quants}, GgufFile(paths[0]).paths)
    with suppress(ModelError):  # Windows keeps a file that is being served. `layerline models` then shows it
        cache.remove([path for path in old if path not in paths])
    log.info("%s:%s has been updated", repo.name, label)
    return paths[0]


def refresh_conversion(
    repo: Repo, cache: RepoCache, converted: Path, convert: Callable[[Path], object], progress: Progress
) -> None:
    """`convert` replaces `converted` with what it makes of a folder."""
    old = cached_safetensors(repo.name)
    revision = cache.revision(converted) or (old and old.name)  # which earlier releases did not record
    if revision == repo.commit:
        return
    if revision:  # the download makes the new revision the cached one, and the conversion may yet fail
        cache.record_revision(converted, revision)
    new = download_safetensors(repo, RemoteFolder(repo), progress)
    files = [file.relative_to(new) for file in new.rglob("[!.]*") if file.is_file()]
    if old and old.name == revision and all((old / f).is_file() and (old / f).samefile(new / f) for f in files):
        cache.record_revision(converted, repo.commit)
    else:
        convert(new)
        log.info("%s has been updated", repo.name)
