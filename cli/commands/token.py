"""`layerline token`: prints the command that adds a worker."""

from typing import Annotated

from typer import Option

from ...proto.auth.commands import worker_command
from ..flags.client import AdminFlags
from ..flags.common import with_flag_groups
from ..output import printable


@with_flag_groups
def token(
    admin: AdminFlags,
    rotate: Annotated[bool, Option("--rotate", help="Replace the token. Workers that have joined stay.")] = False,
) -> None:
    """Print the command that adds a worker."""
    print(printable(worker_command(*admin.connect().token(rotate))))
