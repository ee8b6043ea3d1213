"""Keeps out callers with no key, and web pages that a user's browser happens to have open."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ...engine.errors import AccessError
from ...proto.net.addresses import Address, host_of
from ..security.access import Access
from ..security.gate import secret_in
from .callers import caller_of
from .proxies import is_forwarded
from .responses import refusal

_PROBES = {"/health", "/v1/health"}  # they learn only whether all is well
_DESKTOP_ORIGIN = re.compile(r"(app|tauri|vscode-webview|vscode-file)://[\w.:-]*")  # no web page can have one


def guarded(app: ASGIApp, access: Access, address: Address, public_paths: Collection[str] = ()) -> ASGIApp:
    """`public_paths` hold nothing of the cluster, and need no key."""
    origins = [origin.lower().rstrip("/") for origin in access.settings.allowed_origins]
    guard = _Guard(
        app, access, origins, {*_PROBES, *public_paths}, checks_host=address.is_loopback and not access.http_needs_key
    )
    return CORSMiddleware(
        guard, origins, ["*"], ["*"], allow_origin_regex=_DESKTOP_ORIGIN.pattern, allow_private_network=True
    )


def refusal_of_admin(request: Request) -> Response | None:
    """Where there are keys at all, changing what is served takes the admin key."""
    message = "this needs the admin key: `layerline keys --admin` prints it on the coordinator"
    return None if caller_of(request).is_admin else _forbidden(request.scope, message)


class _Guard:
    def __init__(
        self, app: ASGIApp, access: Access, origins: list[str], open_paths: set[str], checks_host: bool
    ) -> None:
        self._open_paths = open_paths
        self._app, self._access, self._origins, self._checks_host = app, access, origins, checks_host
        self._hosts = {host_of(host) for host in access.settings.allowed_hosts} - {""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        refused = self._check_browser(scope, headers) or self._check_key(scope, headers)
        await (refused or self._app)(scope, receive, send)

    def _check_browser(self, scope: Scope, headers: Headers) -> Response | None:
        """A page of another site says so in Origin; one whose name has been pointed at loopback, in Host."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        name = host_of(host)
        if self._checks_host and not (Address(name, 0).is_loopback or name == "0.0.0.0" or {name, "*"} & self._hosts):
            return _forbidden(scope, f"the host {host[:200]!r} is not allowed: add it with --allow-host")
        is_allowed = _DESKTOP_ORIGIN.fullmatch(origin) or {origin, "*"} & {*self._origins}
        if origin and origin.partition("://")[2] != host and not is_allowed:
            return _forbidden(scope, f"pages from {origin[:200]!r} are not allowed: add that with --allow-origin")
        return None

    def _check_key(self, scope: Scope, headers: Headers) -> Response | None:
        access, key = self._access, secret_in(headers.items())
        scope["caller"], scope["access"] = (caller := access.caller_of(key)), access
        try:
            if not caller.tenant and (access.http_needs_key or (access.has_keys and is_forwarded(headers))):
                access.check_client(key)
        except AccessError as error:
            scope["is_stranger"] = True
            if scope["path"] not in self._open_paths:
                return refusal(scope, str(error), 401, "invalid_api_key")
        return None


def _forbidden(scope: Scope, message: str) -> Response:
    return refusal(scope, message, 403, "forbidden")
