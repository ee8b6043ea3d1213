"""Ollama's store: a manifest for each name lists layers, which are blobs named by their SHA-256.

manifests-v2/HOST/NAMESPACE/MODEL/TAG   a manifest, or a list of them with one for each of Ollama's runners
manifests/HOST/NAMESPACE/MODEL/TAG      the older tree, which counts for names that the newer one lacks
blobs/sha256-DIGEST
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import RequestError
from ...sampling.params import WHOLE_CONTEXT, Sampling
from .found import OLLAMA, FoundModel, file_status, files_under, folder_from, home, model_size, read_note, read_object

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_TREES = ("manifests-v2", "manifests")
_OWN_HOSTS, _HUB_HOSTS = ("registry.ollama.ai", "ollama.com"), ("hf.co", "huggingface.co")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")} | {
    "repeat_last_n": "repeat_window"
}
_NO_LIMIT = {"top_k": 0, "repeat_window": WHOLE_CONTEXT}  # the whole numbers, and what -1 stands for in each


def ollama_models() -> Iterator[FoundModel]:
    chosen = folder_from("OLLAMA_MODELS")
    # A variable that leads to no store is set only in the user's shell, and the service has never seen it.
    is_moved = chosen and any(os.path.isdir(chosen / tree) for tree in _TREES)
    for root in dict.fromkeys([chosen, home() / ".ollama" / "models", None if is_moved else _SERVICE_STORE]):
        yield from models_in(root) if root else ()


def models_in(root: Path) -> list[FoundModel]:
    found: dict[str, FoundModel] = {}
    for tree in _TREES:
        for file in files_under(root / tree, depth=4):
            if len(place := file.split("/")) == 4 and not re.fullmatch(r"[0-9a-f]{64}", place[3]):  # Ollama's own
                name, repo = _name_of(*place)
                if name not in found and (model := _model_of(root, read_object(root / tree / file), name, repo)):
                    found[name] = model
    # Of the names of one blob, the first is listed: `qwen3:8b` says more than `qwen3:latest`, or a persona made of it.
    return sorted(found.values(), key=lambda one: ("system" in one.defaults, one.name.endswith(":latest"), one.name))


def blob_projector(blob: Path) -> Path | None:
    """The projector layer that goes with a model layer."""
    if blob.parent.name != "blobs" or not _DIGEST.fullmatch(blob.name):
        return None
    return next((one.mmproj for one in models_in(blob.parent.parent) if one.path == blob and one.mmproj), None)


def _name_of(host: str, namespace: str, model: str, tag: str) -> tuple[str, str]:
    """As `ollama list` shows it, and its repository on the Hub."""
    if host in _OWN_HOSTS:
        return (f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"), ""
    return f"{host.replace('%3A', ':')}/{namespace}/{model}:{tag}", f"{namespace}/{model}" * (host in _HUB_HOSTS)


def _model_of(root: Path, manifest: dict[str, Any], name: str, repo: str) -> FoundModel | None:
    children = sorted(_entries(manifest, "manifests"), key=lambda child: child.get("runner") != "llamacpp")
    for one in (manifest, *(read_object(blob) for child in children if (blob := _blob(root, child)))):
        layers: dict[str, list[Path | None]] = {}
        for layer in _entries(one, "layers"):
            kind = str(layer.get("mediaType")).removeprefix("application/vnd.ollama.image.")
            if kind in ("model", "projector", "adapter", "params", "system"):
                layers.setdefault(kind, []).append(_blob(root, layer))
        first = {kind: blobs[0] for kind, blobs in layers.items()}
        # Without its adapter it would be another model, and blobs are not named as the parts of a split file must be.
        is_plain = "adapter" not in layers and len(layers.get("model", ())) == 1
        if is_plain and (path := first["model"]) and (size := model_size([path])):
            defaults = _defaults(first.get("params"), first.get("system"))
            return FoundModel(name, path, first.get("projector"), size, OLLAMA, False, repo=repo, defaults=defaults)
    return None


def _entries(manifest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = manifest.get(key)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _blob(root: Path, layer: dict[str, Any]) -> Path | None:
    """If it is whole."""
    if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
        return None
    status = file_status(path := root / "blobs" / f"sha256-{digest[1]}")
    return path if status and layer.get("size", status.st_size) == status.st_size else None


def _defaults(params: Path | None, system: Path | None) -> dict[str, Any]:
    """A value that no request could set is left out."""
    defaults: dict[str, Any] = {}
    for key, value in (read_object(params) if params else {}).items():
        if (name := _SAMPLING.get(key)) and type(value) in ((int,) if name in _NO_LIMIT else (int, float)):
            value = _NO_LIMIT.get(name, value) if value == -1 else value
            with suppress(RequestError, OverflowError):
                Sampling.of(**{name: value})
                defaults[name] = value
    if system and (text := read_note(system)).strip():
        defaults["system"] = text
    return defaults
