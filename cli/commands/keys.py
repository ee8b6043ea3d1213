"""The commands that look after a running fleet: drain, resume, revoke, token and keys."""

import sys
from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ...proto.auth.commands import worker_command
from ..flags.client import AdminFlags
from ..flags.common import with_flag_groups
from ..output import note, printable

WorkerArgument = Annotated[str, Argument(help="As `layerline status` shows it.")]


@with_flag_groups
def drain(
    name: WorkerArgument,
    admin: AdminFlags,
    force: Annotated[bool, Option("--force", help="Even if the others cannot hold a model.")] = False,
) -> None:
    """Hand a worker's layers over, and free its memory."""
    admin.connect().drain(name, force)
    note(f"{name} is drained; `layerline resume {name}` brings it back")


@with_flag_groups
def resume(name: WorkerArgument, admin: AdminFlags) -> None:
    """Let a drained worker take layers again."""
    admin.connect().resume(name)
    note(f"{name} may take layers again")


@with_flag_groups
def revoke(name: WorkerArgument, admin: AdminFlags) -> None:
    """Shut a worker out for good."""
    address, token = admin.connect().revoke(name)
    note(f"{name} is revoked. It knew the join token, so there is a new one; workers that have joined need nothing.")
    if sys.stdout.isatty():
        print(printable(worker_command(address, token)))
    else:  # nobody asked for the token, and this may be a log
        note("`layerline token` prints the command that adds a worker.")


@with_flag_groups
def token(
    admin: AdminFlags,
    rotate: Annotated[bool, Option("--rotate", help="Replace the token. Workers that have joined stay.")] = False,
) -> None:
    """Print the command that adds a worker."""
    print(printable(worker_command(*admin.connect().token(rotate))))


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


COMMANDS = (drain, resume, revoke, token, keys)
