"""Finds the GGUF file for a model: a path, a Hugging Face folder, `owner/repo[:QUANT]` or a synthetic one's name."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ModelError
from ..graph.tensors import Header
from ..progress import Progress, no_progress
from .gguf.file import GgufFile
from .gguf.parts import common_stem
from .hub.cache import RepoCache
from .runnable import PlannedHeader, check_runnable

if TYPE_CHECKING:
    from .hub.repo import Repo

# Converting and the Hub client are imported where they are needed: a cached model opens without them.
DEFAULT_QUANT = "Q8_0"  # of a conversion
SYNTHETIC = "synthetic:"
_REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>\w[\w.-]*))?", re.ASCII)

Check = Callable[[Header], None]


def default_cache_dir() -> Path:
    if chosen := os.environ.get("LAYERLINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerline"


def is_repo_name(source: str) -> bool:
    return bool(_REPO.fullmatch(source)) and not source.lower().endswith(".gguf")


def model_name(source: str) -> str:
    """What a model is called if nobody names it."""
    return common_stem(Path(os.path.abspath(source.partition(":")[0] if is_repo_name(source) else source)).name)


def resolve_model(
    source: str, cache_dir: Path | None = None, progress: Progress = no_progress, check: Check = check_runnable
) -> Path:
    """Downloads and converts only what the cache lacks; a cached model needs no network.

    `check` may refuse a GGUF file by its header, before its weights are downloaded.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return path
    if source.startswith(SYNTHETIC):
        from .synthetic.model import cached_synthetic

        return cached_synthetic(source.removeprefix(SYNTHETIC), cache_dir or default_cache_dir(), progress)
    if os.path.isdir(path):
        key, quant = f"{model_name(source)}-{_folder_digest(path)}", None
    else:
        key, quant = _parse_repo(source)
    cache = RepoCache(cache_dir or default_cache_dir(), key)
    if cached := _find_cached(cache, quant):
        return cached
    if outdated := cache.outdated(quant or DEFAULT_QUANT):
        from .hub.models import cached_safetensors

        # Its weights may be gone, or the cache read-only or full. The old file is then all that there is.
        if folder := path if os.path.isdir(path) else cached_safetensors(key):
            with suppress(ModelError):
                return _convert_into(cache, folder, quant, model_name(source), progress)
        return outdated
    if not os.path.isdir(path):
        path = _download(key, quant, cache, progress, check)
    return path if path.is_file() else _convert_into(cache, path, quant, model_name(source), progress)


def read_header(source: str, cache_dir: Path | None = None) -> Header:
    """The header of the file that `resolve_model` would give, without fetching or converting any weights.

    For a model that is still to be converted, the tokenizer's keys are left out.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return GgufFile(path).header
    if source.startswith(SYNTHETIC):
        from .synthetic.model import named_synthetic, synthetic_header

        return PlannedHeader.of(synthetic_header(*named_synthetic(source.removeprefix(SYNTHETIC))))
    name, quant = (None, None) if os.path.isdir(path) else _parse_repo(source)
    cache = RepoCache(cache_dir or default_cache_dir(), name) if name else None
    if cache and (cached := _find_cached(cache, quant) or cache.outdated(quant or DEFAULT_QUANT)):
        return GgufFile(cached).header

    from .convert.from_hf import converted_header
    from .convert.hf_folder import HfFolder
    from .convert.hf_tokenizer import check_convertible
    from .convert.quants import writable_quant
    from .hub.models import RemoteFolder, choose_gguf, gguf_header, safetensors_description

    origin = _open_repo(name) if name else path
    if isinstance(origin, Path):
        folder = HfFolder(origin)
        config, shapes = folder.config, folder.shapes
    elif chosen := choose_gguf(origin, quant):
        return gguf_header(origin, chosen[1])
    else:
        config, shapes = safetensors_description(origin)
        folder = RemoteFolder(origin)
    header = converted_header(config, shapes, writable_quant(quant or DEFAULT_QUANT), model_name(source))
    check_convertible(folder)
    return PlannedHeader.of(header)


def convert_model(
    source: str, out: Path, quant: str | None = None, progress: Progress = no_progress, threads: int | None = None
) -> None:
    """`quant` is the type to write. The QUANT of `owner/repo:QUANT` picks among GGUF files, or stands in for it."""
    from .convert.quants import writable_quant

    if quant:
        writable_quant(quant)  # refused before any download
    path = Path(os.path.expanduser(source))
    if source.startswith(SYNTHETIC):
        path = resolve_model(source, progress=progress)
    elif not os.path.exists(path):
        name, named_quant = _parse_repo(source)
        cache = RepoCache(default_cache_dir(), name)
        path = cache.downloaded(named_quant) or _download(name, named_quant, cache, progress)
        quant = quant or (named_quant if path.is_dir() else None)
    _convert(path, out, quant or DEFAULT_QUANT, model_name(source), progress, threads)


def _find_cached(cache: RepoCache, quant: str | None) -> Path | None:
    converted = cache.converted(quant or DEFAULT_QUANT)
    return cache.downloaded(quant) or (converted if os.path.isfile(converted) else None)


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


def _download(name: str, quant: str | None, cache: RepoCache, progress: Progress, check: Check | None = None) -> Path:
    """A GGUF file, or a folder of safetensors. A model that cannot be converted is refused before its weights come."""
    from .convert.from_hf import converted_header
    from .convert.hf_tokenizer import check_convertible
    from .convert.quants import writable_quant
    from .hub.models import RemoteFolder, choose_gguf, download_safetensors, gguf_header, safetensors_description

    repo = _open_repo(name)
    if isinstance(repo, Path):
        return repo
    chosen = choose_gguf(repo, quant)
    if chosen is None:
        converted_header(*safetensors_description(repo), writable_quant(quant or DEFAULT_QUANT), name)
        check_convertible(RemoteFolder(repo))
        return download_safetensors(repo, progress)
    label, files = chosen
    if (path := cache.downloaded(label)) is None:
        header = gguf_header(repo, files)  # even `convert` needs all the parts, and weight types that it can read
        if check:
            check(header)
        repo.download(files, cache.commit_folder(repo.commit), progress)
        path = cache.commit_folder(repo.commit) / files[0]
        cache.record({label}, GgufFile(path).paths)
    paths = GgufFile(path).paths
    with suppress(ModelError):  # this only saves a request next time, and the cache may be read-only
        cache.record({quant}, paths)
    return path


def _convert_into(cache: RepoCache, folder: Path, quant: str | None, name: str, progress: Progress) -> Path:
    from .convert.from_hf import convert_folder
    from .convert.quants import writable_quant

    out = cache.converted(quant or DEFAULT_QUANT)
    cache.remove_abandoned()
    convert_folder(folder, out, writable_quant(quant or DEFAULT_QUANT), name, progress, private=True)
    return out


def _convert(path: Path, out: Path, quant: str, name: str, progress: Progress, threads: int | None) -> None:
    from .convert.from_hf import convert_folder
    from .convert.quants import writable_quant
    from .convert.requantize import requantize

    if path.is_dir():
        convert_folder(path, out, writable_quant(quant), name, progress, threads=threads)
        return
    source = GgufFile(path)
    if os.path.exists(out) and any(map(out.samefile, source.paths)):
        raise ModelError(f"{out} is the model that is being converted: give the new file another name")
    requantize(source, out, writable_quant(quant), progress, threads)


def _parse_repo(source: str) -> tuple[str, str | None]:
    if not is_repo_name(source):
        raise ModelError(f"{source} does not exist: give a .gguf file, a Hugging Face model folder or owner/repo")
    repo, _, quant = source.partition(":")
    return repo, quant or None


def _folder_digest(path: Path) -> str:
    """Changes when the folder's files do."""
    try:
        files = sorted(
            (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in path.iterdir() if file.is_file()
        )
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}): check its permissions") from None
    return hashlib.sha256(repr((str(path.resolve()), files)).encode()).hexdigest()[:16]
