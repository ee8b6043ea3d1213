"""`layerline resume`: lets a drained worker take layers again."""

from ..flags.client import AdminFlags
from ..flags.common import WorkerArgument, with_flag_groups
from ..output import note


@with_flag_groups
def resume(name: WorkerArgument, admin: AdminFlags) -> None:
    """Let a drained worker take layers again."""
    admin.connect().resume(name)
    note(f"{name} may take layers again")
