"""Finds the GGUF file for a model: a path, a Hugging Face folder, or `owner/repo[:QUANT]`."""

import hashlib
import os
import re
from pathlib import Path

from ..errors import ModelError
from ..formats import FORMATS, WeightFormat
from ..progress import Progress, no_progress

DEFAULT_QUANT = "Q8_0"
_CONVERTED = "converted-v1"  # holds OWNER--REPO/QUANT.gguf, and NAME-DIGEST/QUANT.gguf for local folders
_REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)


def default_cache_dir() -> Path:
    if chosen := os.environ.get("LAYERLINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layerline"


def is_repo_name(source: str) -> bool:
    return bool(_REPO.fullmatch(source)) and not source.lower().endswith(".gguf")


def model_name(source: str) -> str:
    """What a model is called if nobody names it."""
    path = Path(source.partition(":")[0] if is_repo_name(source) else source)
    return path.stem if path.suffix.lower() == ".gguf" else Path(os.path.abspath(path)).name


def resolve_model(source: str, cache_dir: Path | None = None, progress: Progress = no_progress) -> Path:
    """Downloads and converts only what the cache lacks; a cached model needs no network."""
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        key, fmt = f"{model_name(source)}-{_folder_digest(path)}", weight_format(DEFAULT_QUANT)
    else:
        repo, quant = _parse_repo(source)
        key, fmt = repo.replace("/", "--"), weight_format(quant or DEFAULT_QUANT)
    cached = (cache_dir or default_cache_dir()) / _CONVERTED / key / f"{fmt.name}.gguf"
    if not cached.is_file():
        convert_model(source, cached, fmt.name, progress)
    return cached


def convert_model(source: str, out: Path, quant: str | None = None, progress: Progress = no_progress) -> None:
    from .convert import convert_folder
    from .hub import download_safetensors

    path = Path(source).expanduser()
    if os.path.isfile(path):
        raise ModelError(f"{source} is a file: convert takes a Hugging Face model folder or owner/repo")
    if os.path.isdir(path):
        fmt = weight_format(quant or DEFAULT_QUANT)
    else:
        repo, named_quant = _parse_repo(source)
        fmt = weight_format(quant or named_quant or DEFAULT_QUANT)
        path = download_safetensors(repo)
    convert_folder(path, out, fmt, model_name(source), progress)


def weight_format(name: str) -> WeightFormat:
    if name.upper() not in FORMATS:
        raise ModelError(f"cannot convert to {name!r}: use one of {', '.join(FORMATS)}")
    return FORMATS[name.upper()]


def _parse_repo(source: str) -> tuple[str, str | None]:
    if not is_repo_name(source):
        raise ModelError(f"{source} does not exist: give a .gguf file, a Hugging Face model folder or owner/repo")
    repo, _, quant = source.partition(":")
    return repo, quant or None


def _folder_digest(path: Path) -> str:
    """Changes when the folder's files do."""
    files = sorted(
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in path.iterdir() if file.is_file()
    )
    return hashlib.sha256(repr((str(path.resolve()), files)).encode()).hexdigest()[:16]
