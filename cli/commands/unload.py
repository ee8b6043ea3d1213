"""`layerline unload`: frees a model's memory."""

from typing import Annotated

from typer import Option

from ..flags.client import AdminFlags
from ..flags.common import ServedModelArgument, with_flag_groups
from ..output import note


@with_flag_groups
def unload(
    name: ServedModelArgument,
    admin: AdminFlags,
    remove: Annotated[bool, Option("--remove", help="Also undo `layerline add`. Its file stays.")] = False,
) -> None:
    """Free a model's memory, once its open answers are complete."""
    if remove:
        admin.connect().remove_model(name)
        note(f"{name} is no longer among the added models")
    else:
        admin.connect().unload(name)
        note(f"{name} is unloaded; the next request for it loads it again")
