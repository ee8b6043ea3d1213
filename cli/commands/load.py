"""`layerline load`: loads a model now."""

from ..flags.client import AdminFlags
from ..flags.common import ServedModelArgument, with_flag_groups
from ..output import note


@with_flag_groups
def load(name: ServedModelArgument, admin: AdminFlags) -> None:
    """Load a model now. Idle ones make room for it."""
    admin.connect().load(name)
    note(f"{name} is ready")
