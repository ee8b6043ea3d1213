"""`layerline drain`: hands a worker's layers over."""

from typing import Annotated

from typer import Option

from ..flags.client import AdminFlags
from ..flags.common import WorkerArgument, with_flag_groups
from ..output import note


@with_flag_groups
def drain(
    name: WorkerArgument,
    admin: AdminFlags,
    force: Annotated[bool, Option("--force", help="Even if the others cannot hold a model.")] = False,
) -> None:
    """Hand a worker's layers over, and free its memory."""
    admin.connect().drain(name, force)
    note(f"{name} is drained; `layerline resume {name}` brings it back")
