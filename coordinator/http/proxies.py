"""What a request's headers tell of a reverse proxy before this server."""

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from ...proto.net.addresses import Address, host_of

_ADDED_BY_PROXIES = "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"


def is_forwarded(headers: Headers) -> bool:
    return any(name in headers for name in _ADDED_BY_PROXIES)


def is_private(request: HTTPConnection, uses_https: bool) -> bool:
    """Whether the response stays on this machine, or is encrypted all the way to its client."""
    headers, is_local = request.headers, request.client is not None and Address(*request.client).is_loopback
    if scheme := headers.get("x-forwarded-proto"):
        return scheme.lower() == "https" and (uses_https or is_local)
    is_direct = Address(host_of(headers.get("host", "localhost")), 0).is_loopback and not is_forwarded(headers)
    return uses_https or (is_local and is_direct)
