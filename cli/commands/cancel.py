"""`layerline cancel`: ends running requests."""

from typing import Annotated

from typer import Argument, Option

from ...engine.errors import LayerlineError
from ..flags.client import AdminFlags
from ..flags.common import with_flag_groups
from ..output import note


@with_flag_groups
def cancel(
    admin: AdminFlags,
    request: Annotated[str | None, Argument(metavar="[ID]", help="As `layerline requests` shows it.")] = None,
    key: Annotated[str | None, Option(metavar="NAME", help="Cancel all the requests of that key.")] = None,
) -> None:
    """Cancel a request, or all those of a key. Their clients get an error."""
    if request is not None and key is None:
        admin.connect().cancel(request)
        note(f"Cancelled {request}")
    elif key is not None and request is None:
        count = admin.connect().cancel_all(key)
        note(f"Cancelled {count} request{'s' * (count != 1)} of {key}")
    else:
        raise LayerlineError("give either a request's ID or --key NAME: `layerline requests` shows both")
