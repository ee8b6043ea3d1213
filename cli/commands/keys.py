"""`layerline keys`: lists, adds and removes API keys."""

from typing import Annotated

from typer import Option

from ...engine.errors import LayerlineError
from ..flags.client import AdminFlags
from ..flags.common import with_flag_groups
from ..output import note, printable


@with_flag_groups
def keys(
    admin: AdminFlags,
    add: Annotated[str | None, Option(metavar="NAME", help="Make an API key, and print it.")] = None,
    remove: Annotated[str | None, Option(metavar="NAME", help="Refuse that key from now on.")] = None,
    show_admin: Annotated[bool, Option("--admin", help="Print this machine's admin key.")] = False,
    rotate_admin: Annotated[bool, Option("--rotate-admin", help="Replace the admin key, and print it.")] = False,
) -> None:
    """List, add or remove API keys."""
    if remove is not None:
        admin.connect().remove_key(remove)
    if add is not None:
        print(printable(admin.connect().add_key(add)))
    if rotate_admin:
        print(printable(admin.connect().rotate_admin_key()))
    elif show_admin:
        if not (key := admin.own_key()):
            raise LayerlineError(
                "there is no admin key here: run this where the coordinator runs, with its --state-dir"
            )
        print(key)
    elif add is None and remove is None:
        print(printable("\n".join(admin.connect().key_names())))
        note("The admin key also serves as an API key; --rotate-admin replaces it.")
