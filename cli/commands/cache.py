"""`layerline cache`: lists and prunes the weights that workers have fetched."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

from typer import Option

from ...engine.units import format_size, parse_size
from ..flags.common import CacheDirFlag, JsonFlag, parsed
from ..output import note, print_json, print_table


def cache(
    prune: Annotated[
        str | None, Option(metavar="SIZE", help="Remove the least recently used down to this size; 0 empties it.")
    ] = None,
    cache_dir: CacheDirFlag = None,
    json: JsonFlag = False,
) -> None:
    """List or prune the weights that workers on this machine have fetched."""
    from ...engine.files.sources import default_cache_dir
    from ...worker.weights.cache import TensorCache

    tensors = TensorCache(cache_dir or default_cache_dir())
    if prune is not None:
        note(f"Removed {format_size(tensors.prune(0 if prune == '0' else parsed('--prune', parse_size, prune)))}")
    usage = tensors.usage()
    if json:
        print_json({"folder": str(tensors.folder), "models": list(map(asdict, usage))})
    elif not usage:
        print(f"{tensors.folder} holds no weights")
    else:
        rows = [
            (
                entry.model,
                str(entry.tensors),
                format_size(entry.bytes),
                f"{datetime.fromtimestamp(entry.last_used):%F %R}",
            )
            for entry in usage
        ]
        print_table([("MODEL", "TENSORS", "SIZE", "LAST USED"), *rows])
