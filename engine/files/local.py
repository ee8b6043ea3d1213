"""The GGUF file that a source names on this machine: by its path, its folder, or its name in a store."""

import os
from difflib import get_close_matches
from pathlib import Path

from ..errors import ModelError
from .gguf.file import GgufFile
from .gguf.names import may_be_model
from .gguf.parts import named_parts
from .hub.cache import RepoCache, default_cache_dir
from .hub.names import is_repo_name, parse_repo_name
from .layouts.found import files_under, names_in
from .stores import find_copies, find_models, find_named

_MOST_SHOWN = 8


def local_file(source: str, cache_dir: Path | None, to_convert: bool = False) -> Path | None:
    """None for a folder of safetensors, and for a name on the Hub that our cache is to answer.

    `to_convert` takes another tool's file for such a name only by its exact quant: the Hub may have a more precise one.
    """
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        return _only_model(path)
    if not is_repo_name(source):
        if found := find_named(source, cache_dir):
            return found.path
        raise ModelError(f"{source} does not exist: {_remedy(source, cache_dir)}")
    repo, quant = parse_repo_name(source)
    cache = RepoCache(cache_dir or default_cache_dir(), repo)
    is_cached = cache.current(quant) or cache.outdated(quant)
    if is_cached and source.startswith(repo):  # `hf.co/...` may be Ollama's name for a copy of its own
        return None
    if (found := find_named(source, cache_dir)) and not found.is_ours and (not found.repo or _opens(found.path)):
        return found.path
    if is_cached or (to_convert and not quant):
        return None
    return next((copy.path for copy in find_copies(repo, quant, cache_dir) if _opens(copy.path)), None)


def _only_model(folder: Path) -> Path | None:
    names = names_in(folder)
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        return None
    for depth in (1, 2):  # publishers give a split model a folder of its own
        files = (file for file in files_under(folder, depth) if may_be_model(file.rpartition("/")[2]))
        models = sorted({named_parts(file)[0] for file in files})
        if len(models) > 1:
            shown = ", ".join(models[:_MOST_SHOWN]) + ", ..." * (len(models) > _MOST_SHOWN)
            raise ModelError(f"{folder} holds {len(models)} models ({shown}): name one of the files")
        if models:
            return folder / models[0]
    return None


def _opens(path: Path) -> bool:
    """Another tool's broken download must not stand in the way of ours."""
    try:
        GgufFile(path)
    except ModelError:
        return False
    return True


def _remedy(source: str, cache_dir: Path | None) -> str:
    if "://" in source:
        return "only the Hugging Face Hub's URLs can be pulled, so download the file and give its path"
    names = [name for model in find_models(cache_dir) for name in (model.name, *model.aliases)]
    close = [name for name in names if name.partition(":")[0] == source.partition(":")[0]]
    if close := close or get_close_matches(source, names, n=1, cutoff=0.8):
        return f"did you mean {' or '.join(close[:_MOST_SHOWN])}?"
    return "give a .gguf file, a model's folder, owner/repo, or a name from `layerline models`"
