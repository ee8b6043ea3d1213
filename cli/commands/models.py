"""`layerline models`: lists the models on this machine."""

from pathlib import Path
from typing import Any

from ...engine.units import format_size
from ..flags.common import CacheDirFlag, JsonFlag
from ..output import note, print_json, print_table

_NOTES = {"synthetic": "random weights", "leftovers": "unfinished or unused files", "tensors": "fetched by a worker"}


def models(cache_dir: CacheDirFlag = None, as_json: JsonFlag = False) -> None:
    """List the models that Layerline stores, and those found in Ollama's, LM Studio's and other stores."""
    from ...engine.files.hub.cache import default_cache_dir

    entries = _entries(cache_dir or default_cache_dir())
    if as_json:
        print_json({"models": entries})
    elif not entries:
        note("No models were found on this machine. `layerline pull owner/repo` downloads one.")
    else:
        rows = [(one["name"], format_size(one["size"]), one["store"], _note_on(one)) for one in entries]
        print_table([("NAME", "SIZE", "STORE", ""), *rows])


def _entries(cache_dir: Path) -> list[dict[str, Any]]:
    from ...engine.files.inventory import MODEL, stored
    from ...engine.files.layouts.found import LAYERLINE
    from ...engine.files.stores import find_models
    from ...worker.weights.cache import TensorCache

    def entry(
        name: str, kind: str, size: int, path: Path, store: str = LAYERLINE, aliases: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        whose = {"store": store, "is_ours": store == LAYERLINE}
        return {"name": name, "aliases": aliases, "kind": kind, "size": size, "path": str(path), **whose}

    tensors = TensorCache(cache_dir)
    return [
        *(entry(one.name, MODEL, one.size, one.path, one.store, one.aliases) for one in find_models(cache_dir)),
        *(entry(one.name, one.kind, one.size, one.paths[0]) for one in stored(cache_dir) if one.kind != MODEL),
        *(entry(one.model, "tensors", one.bytes, tensors.folder) for one in tensors.usage()),
    ]


def _note_on(entry: dict[str, Any]) -> str:
    return f"also {', '.join(entry['aliases'])}" if entry["aliases"] else _NOTES.get(entry["kind"], "")
