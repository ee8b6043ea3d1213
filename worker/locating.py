"""Finds the coordinator that a token belongs to, when no address is given."""

from collections.abc import Iterator

from ..proto.auth.trust import belongs_to
from ..proto.net.addresses import DEFAULT_COORDINATOR, DEFAULT_PORT, Address, own_hosts
from ..proto.net.discovery import MISSING_EXTRA, announced, can_discover

_BROWSE_SECONDS = 3.0


def locate(pin: str) -> Address | None:
    return next((address for address in _candidates(pin) if belongs_to(address, pin)), None)


def not_found() -> str:
    if can_discover():
        return (
            "the token's coordinator is not announced on this network: start it with --announce, or give --coordinator"
        )
    return f"the token's coordinator is not at {DEFAULT_COORDINATOR}, and {MISSING_EXTRA}, or give --coordinator"


def _candidates(pin: str) -> Iterator[Address]:
    """Loopback only after this machine's own address: a worker listens where it reaches its coordinator."""
    yield from (Address(host, DEFAULT_PORT) for host in [*own_hosts()[:1], "127.0.0.1"])
    if can_discover():
        yield from announced(pin, _BROWSE_SECONDS)
