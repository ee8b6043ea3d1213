"""`layerline revoke`: shuts a worker out."""

import sys

from ...proto.auth.commands import worker_command
from ..flags.client import AdminFlags
from ..flags.common import WorkerArgument, with_flag_groups
from ..output import note, printable


@with_flag_groups
def revoke(name: WorkerArgument, admin: AdminFlags) -> None:
    """Shut a worker out for good."""
    address, token = admin.connect().revoke(name)
    note(f"{name} is revoked. It knew the join token, so there is a new one; workers that have joined need nothing.")
    if sys.stdout.isatty():
        print(printable(worker_command(address, token)))
    else:  # nobody asked for the token, and this may be a log
        note("`layerline token` prints the command that adds a worker.")
