"""`layerline rm`: removes a model from our cache, and never another tool's file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from ...engine.errors import ModelError
from ...engine.units import format_size
from ..flags.common import CacheDirFlag
from ..output import note

if TYPE_CHECKING:
    from ...engine.files.inventory import Stored

_OWNERS = {
    "ollama": "Ollama's: remove it with `ollama rm {name}`",
    "lm-studio": "LM Studio's: remove it under My Models there, or delete {path}",
    "llama.cpp": "llama.cpp's: to remove it, delete {target}",
    "huggingface": "in the Hugging Face cache: remove its repository with `hf cache rm model/{repo}`",
}


def rm(model: Annotated[str, Argument(help="As `layerline models` shows it.")], cache_dir: CacheDirFlag = None) -> None:
    """Remove a model that Layerline has stored. Other tools' files are left alone."""
    from ...engine.files.hub.cache import CONVERSIONS, default_cache_dir
    from ...worker.weights.cache import TensorCache

    cache_dir = (cache_dir or default_cache_dir()).absolute()
    own, foreign = _own(model, cache_dir), _whose(model, cache_dir)
    tensors = TensorCache(cache_dir)
    has_tensors = any(entry.model == model for entry in tensors.usage())
    if not own and not has_tensors:
        if os.path.exists(os.path.expanduser(model)):
            raise ModelError(foreign or f"{model} is no model in Layerline's cache: delete it yourself")
        raise ModelError(foreign or f"{model} is not stored here: see `layerline models`")
    if own:
        note(f"Removed {own.name}, which frees {format_size(own.remove(cache_dir))}")
        if "/" in own.owner and own.paths[0].is_relative_to(cache_dir / CONVERSIONS):
            note(f"Its safetensors may still be in the Hugging Face cache: see `hf cache rm model/{own.owner}`")
    if has_tensors:
        note(f"Removed what workers had fetched of {model}, which frees {format_size(tensors.remove(model))}")
    if foreign:
        note(foreign)


def _own(model: str, cache_dir: Path) -> "Stored | None":
    """The quant may be left out where that leaves no doubt."""
    from ...engine.files.hub.names import is_repo_name, parse_repo_name
    from ...engine.files.inventory import LEFTOVERS, stored

    entries, path = stored(cache_dir), os.path.expanduser(model)
    if os.path.exists(path):
        return next((one for one in entries if os.path.realpath(path) in map(os.path.realpath, one.paths)), None)
    if model.lower().startswith(("hf.co/", "huggingface.co/")) and _whose(model, cache_dir, by_name=True):
        return None  # that is Ollama's name for its copy
    name = (":".join(filter(None, parse_repo_name(model))) if is_repo_name(model) else model).lower()
    matching = [one for one in entries if one.name.lower() == name]
    matching = matching or [one for one in entries if one.name.lower().rpartition(":")[0] == name]
    matching = [one for one in matching if one.kind != LEFTOVERS] or matching
    if len(files := {one.paths[0]: one for one in reversed(matching)}) > 1:
        raise ModelError(f"{model} is stored several times: name one of {', '.join(one.name for one in matching)}")
    return next(iter(files.values()), None)


def _whose(model: str, cache_dir: Path, by_name: bool = False) -> str:
    """Empty unless another tool has it."""
    from ...engine.files.hub.names import is_repo_name, parse_repo_name
    from ...engine.files.stores import find_copies, find_models, find_named

    candidates = [find_named(model, cache_dir)]
    if os.path.exists(path := os.path.expanduser(model)):
        candidates = [one for one in find_models(cache_dir) if os.path.realpath(one.path) == os.path.realpath(path)]
    elif is_repo_name(model) and not by_name:
        candidates += find_copies(*parse_repo_name(model), cache_dir)
    if not (found := next((one for one in candidates if one and not one.is_ours), None)):
        return ""
    facts = {"name": found.name.partition("@")[0], "target": os.path.realpath(found.path)}
    return f"{found.name} is " + _OWNERS[found.store].format(path=found.path, repo=found.repo, **facts)
