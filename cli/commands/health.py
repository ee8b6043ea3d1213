"""`layerline health`: for containers' health checks."""

from typing import Annotated

from typer import Argument, Option

from ...engine.errors import UnavailableError
from ...proto.net.addresses import DEFAULT_COORDINATOR, Address, unknown_host


def health(
    address: Annotated[
        str, Argument(metavar="HOST:PORT", help="A coordinator's --listen, or a worker's --health.")
    ] = DEFAULT_COORDINATOR,
    alive: Annotated[bool, Option("--alive", help="Succeed if it answers at all.")] = False,
) -> None:
    """Succeed if a coordinator or a worker is ready."""
    from ...proto.health import probe_health

    is_ready = probe_health(target := Address.parse(address))
    if is_ready is None:
        silence = f"nothing answers a health check at {target}: check the address, and that it runs"
        raise UnavailableError(unknown_host(target) or silence)
    if not (is_ready or alive):
        raise UnavailableError(f"{target} is not ready: see its log, or `layerline status`")
    print("ready" if is_ready else "alive, but not ready")
