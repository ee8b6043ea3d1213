"""Finds the GGUF file for a model: a file, a folder, a name in a store or on the Hub, or a synthetic one's name."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ModelError
from ..features import Lora
from ..graph.tensors import Header
from ..progress import Progress, no_progress
from .gguf.file import GgufFile
from .gguf.names import may_be_projector
from .gguf.parts import common_stem
from .hub.cache import DEFAULT_QUANT, RepoCache, default_cache_dir
from .hub.names import is_repo_name, parse_repo_name, repo_part
from .local import local_file
from .projectors import find_projector, projector_path, refuse_projector
from .runnable import PlannedHeader, check_runnable

if TYPE_CHECKING:
    from .convert.hf_folder import Folder
    from .convert.quants import Quant
    from .hub.repo import Repo

# Converting and the Hub client are imported where they are needed: a cached model opens without them.
SYNTHETIC = "synthetic:"

log = logging.getLogger(__name__)

Check = Callable[[Header], None]


class _RemoteGguf(NamedTuple):
    repo: "Repo"
    files: list[str]


def model_name(source: str) -> str:
    """What a model is called if nobody names it."""
    return common_stem(Path(os.path.abspath(repo_part(source) if is_repo_name(source) else source)).name)


def resolve_model(
    source: str,
    cache_dir: Path | None = None,
    progress: Progress = no_progress,
    check: Check = check_runnable,
    with_projector: bool = True,
) -> Path:
    """Downloads and converts only what the cache lacks; a cached model needs no network.

    `check` may refuse a GGUF file by its header, before its weights are downloaded. `with_projector` downloads a GGUF
    repository's mmproj file along with the model.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if may_be_projector(path.name):
            refuse_projector(GgufFile(path).header, str(path))
        return path
    if source.startswith(SYNTHETIC):
        from .synthetic.model import cached_synthetic

        return cached_synthetic(source.removeprefix(SYNTHETIC), cache_dir or default_cache_dir(), progress)
    return local_file(source, cache_dir) or _own_file(source, cache_dir, progress, check, with_projector)


def _own_file(source: str, cache_dir: Path | None, progress: Progress, check: Check, with_projector: bool) -> Path:
    """The download or conversion in our cache, which is made if need be."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        key, quant = f"{model_name(source)}-{_folder_digest(path)}", None
    else:
        key, quant = parse_repo_name(source)
    cache = RepoCache(cache_dir or default_cache_dir(), key)
    if cached := cache.current(quant):
        return cached
    if outdated := cache.outdated(quant):
        from .hub.models import cached_safetensors

        # Its weights may be gone, or the cache read-only or full. The old file is then all that there is.
        if folder := path if os.path.isdir(path) else cached_safetensors(key):
            with suppress(ModelError):
                return _convert_into(cache, folder, quant, model_name(source), progress)
        return outdated
    if not os.path.isdir(path):
        path = _download(key, quant, cache, progress, check, with_projector)
    return path if path.is_file() else _convert_into(cache, path, quant, model_name(source), progress)


def pull_model(
    source: str,
    cache_dir: Path | None = None,
    progress: Progress = no_progress,
    refresh: bool = True,
    copy: bool = False,
) -> Path:
    """As `resolve_model`, but a cached model gets the Hub's newest revision, and any mmproj file that it lacks.

    With `copy`, a file in another tool's store does not spare the download.
    """
    if os.path.exists(os.path.expanduser(source)) or not is_repo_name(source):
        return resolve_model(source, cache_dir, progress)
    name, quant = parse_repo_name(source)
    cache = RepoCache(cache_dir or default_cache_dir(), name)
    if not (path := cache.current(quant)):
        if copy or not (path := local_file(source, cache_dir)):
            return _own_file(source, cache_dir, progress, check_runnable, True)
        log.info("%s is on this machine already. `layerline pull --copy` downloads a copy of our own", source)
        return path
    return _refreshed(name, quant, cache, path, progress) if refresh else path


def _refreshed(name: str, quant: str | None, cache: RepoCache, path: Path, progress: Progress) -> Path:
    from .hub.refresh import refresh_conversion, refresh_download
    from .hub.repo import Repo

    try:
        repo = Repo(name, waits=False)
    except ModelError as error:  # a cached model needs no network
        log.warning("The cached %s is kept, and may be out of date: %s", name, error)
        return path
    if cache.downloaded(quant):
        return refresh_download(repo, cache, quant, progress)
    refresh_conversion(
        repo, cache, path, lambda folder: _convert_into(cache, folder, quant, model_name(name), progress), progress
    )
    return path


def read_header(source: str, cache_dir: Path | None = None) -> Header:
    """The header of the file that `resolve_model` would give, without fetching or converting any weights.

    For a model that is still to be converted, the tokenizer's keys are left out.
    """
    if source.startswith(SYNTHETIC) and not os.path.isfile(source):
        from .synthetic.model import named_synthetic, synthetic_header

        return PlannedHeader.of(synthetic_header(*named_synthetic(source.removeprefix(SYNTHETIC))))
    if path := _file_at_hand(source, cache_dir):
        return GgufFile(path).header

    from .convert.from_hf import checked_header
    from .hub.models import gguf_header

    origin = _origin(source)
    if isinstance(origin, _RemoteGguf):
        return gguf_header(*origin)
    return PlannedHeader.of(checked_header(*origin, model_name(source)))


def read_projector_header(
    source: str, cache_dir: Path | None = None, skipped: list[str] | None = None
) -> Header | None:
    """The header of the mmproj file that would be found after `resolve_model`. It fetches no weights either."""
    if source.startswith(SYNTHETIC) and not os.path.isfile(source):
        return None
    if path := _file_at_hand(source, cache_dir):
        projector = find_projector(path, GgufFile(path).header, skipped)
        return projector and GgufFile(projector).header

    from .convert.from_hf import converted_projector_header
    from .hub.models import choose_remote_projector, gguf_header

    origin = _origin(source)
    if not isinstance(origin, _RemoteGguf):
        return converted_projector_header(*origin, model_name(source))
    if not any(map(may_be_projector, origin.repo.files)):
        return None
    chosen = choose_remote_projector(origin.repo, origin.files[0], gguf_header(*origin))
    return chosen and chosen[1]


def convert_model(
    source: str,
    out: Path,
    quant: str | None = None,
    progress: Progress = no_progress,
    threads: int | None = None,
    check_target: Callable[[Path], None] = lambda path: None,
    adapters: Sequence[Lora] = (),
) -> list[Path]:
    """Gives the files written: `out`, then any mmproj file, which `check_target` may refuse first.

    `quant` is the type to write. The QUANT of `owner/repo:QUANT` picks among GGUF files, or stands in for it.
    The `adapters` are merged into the weights.
    """
    from .convert.from_hf import convert_folder
    from .convert.hf_folder import HfFolder
    from .convert.hf_vision import has_vision
    from .convert.quants import writable_quant
    from .convert.requantize import requantize
    from .lora.merging import Merge

    merge = partial(Merge, adapters=adapters) if adapters else None
    if quant:
        writable_quant(quant)  # refused before any download
    path = Path(os.path.expanduser(source))
    if source.startswith(SYNTHETIC):
        path = resolve_model(source, progress=progress)
    elif local := local_file(source, None, to_convert=True):
        path = local
    elif not os.path.exists(path):
        name, named_quant = parse_repo_name(source)
        cache = RepoCache(default_cache_dir(), name)
        path = cache.downloaded(named_quant) or _download(name, named_quant, cache, progress, None, False)
        quant = quant or (named_quant if path.is_dir() else None)
    if path.is_dir():
        if has_vision(folder := HfFolder(path)):
            check_target(projector_path(out))
        return convert_folder(
            folder, out, _quant_for(folder, quant), model_name(source), progress, False, threads, merge
        )
    original = GgufFile(path)
    if os.path.exists(out) and any(map(out.samefile, original.paths)):
        raise ModelError(f"{out} is the model that is being converted: give the new file another name")
    requantize(original, out, writable_quant(quant or DEFAULT_QUANT), progress, threads, merge)
    return [out]


def _file_at_hand(source: str, cache_dir: Path | None) -> Path | None:
    """The GGUF file that is named, or a repository's in the cache."""
    if (path := local_file(source, cache_dir)) or os.path.isdir(os.path.expanduser(source)):
        return path
    name, quant = parse_repo_name(source)
    cache = RepoCache(cache_dir or default_cache_dir(), name)
    return cache.current(quant) or cache.outdated(quant)


def _origin(source: str) -> "_RemoteGguf | tuple[Folder, Quant]":
    """What a model would be downloaded or converted from."""
    from .convert.hf_folder import HfFolder
    from .hub.models import RemoteFolder, choose_gguf

    path = Path(os.path.expanduser(source))
    name, quant = (None, None) if os.path.isdir(path) else parse_repo_name(source)
    origin = _open_repo(name) if name else path
    if not isinstance(origin, Path) and (chosen := choose_gguf(origin, quant)):
        return _RemoteGguf(origin, chosen[1])
    folder = HfFolder(origin) if isinstance(origin, Path) else RemoteFolder(origin)
    return folder, _quant_for(folder, quant)


def _quant_for(folder: "Folder", named: str | None) -> "Quant":
    from .convert.from_hf import own_default_quant
    from .convert.quants import writable_quant

    return writable_quant(named or own_default_quant(folder) or DEFAULT_QUANT)


def _open_repo(name: str) -> "Repo | Path":
    """Or, with the Hub out of reach, the folder where its safetensors were downloaded before."""
    from .hub.models import cached_safetensors
    from .hub.repo import Repo
    from .hub.retries import HubUnreachableError

    folder = cached_safetensors(name)
    try:
        return Repo(name, waits=folder is None)
    except HubUnreachableError:
        if folder:
            return folder
        raise


def _download(
    name: str, quant: str | None, cache: RepoCache, progress: Progress, check: Check | None, with_projector: bool
) -> Path:
    """A GGUF file, or a folder of safetensors. A model that cannot be converted is refused before its weights come."""
    from .convert.from_hf import checked_header
    from .hub.models import RemoteFolder, choose_gguf, download_projector, download_safetensors, gguf_header

    repo = _open_repo(name)
    if isinstance(repo, Path):
        return repo
    chosen = choose_gguf(repo, quant)
    if chosen is None:
        folder = RemoteFolder(repo)
        checked_header(folder, _quant_for(folder, quant), name)
        return download_safetensors(repo, folder, progress)
    label, files = chosen
    if (path := cache.downloaded(label)) is None:
        header = gguf_header(repo, files)  # even `convert` needs all the parts, and weight types that it can read
        if check:
            check(header)
        repo.download(files, cache.commit_folder(repo.commit), progress)
        path = cache.commit_folder(repo.commit) / files[0]
        if with_projector:  # before the record, so that an interrupted download is taken up again
            download_projector(repo, path, header, progress)
        cache.record({label}, GgufFile(path).paths)
    paths = GgufFile(path).paths
    with suppress(ModelError):  # this only saves a request next time, and the cache may be read-only
        cache.record({quant}, paths)
    return path


def _convert_into(cache: RepoCache, path: Path, quant: str | None, name: str, progress: Progress) -> Path:
    from .convert.from_hf import convert_folder, own_default_quant
    from .convert.hf_folder import HfFolder

    folder = HfFolder(path)
    cache.remove_abandoned()
    if default := own_default_quant(folder):
        cache.record_default(default)
    out = cache.converted(quant)
    convert_folder(folder, out, _quant_for(folder, quant), name, progress, private=True)
    if path.parent.name == "snapshots":  # of the Hugging Face cache, where a folder is named by its commit
        cache.record_revision(out, path.name)
    return out


def _folder_digest(path: Path) -> str:
    """Changes when the folder's files do."""
    try:
        pooling = path.glob("*/config.json") if (path / "modules.json").exists() else ()
        listed = (file for file in (*path.iterdir(), *pooling) if file.is_file())
        files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in listed)
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}): check its permissions") from None
    return hashlib.sha256(repr((str(path.resolve()), files)).encode()).hexdigest()[:16]
